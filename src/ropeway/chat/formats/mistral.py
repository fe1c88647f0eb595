"""Mistral's two formats."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any, ClassVar

from ropeway.chat.formats.grammar import Grammar, literal, series
from ropeway.chat.formats.json_calls import JsonCallFormat, read_arguments
from ropeway.chat.formats.reader import Reader, Reading
from ropeway.chat.formats.tool_prompt import Messages, Tools
from ropeway.chat.stamp import STAMP

_ID_LENGTH = 9
_START, _ARGUMENTS = "[TOOL_CALLS]", "[ARGS]"
_HEAD = re.compile(r"([^\s\[\]]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*(?=\{)")


class Mistral(JsonCallFormat):
    """The older: `[TOOL_CALLS][{"name": ..., "arguments": {...}}, ...]`."""

    name = "mistral"
    markers: ClassVar[tuple[str, ...]] = (_START,)
    thought = ("[THINK]", "[/THINK]")

    def detect(self, template: str) -> bool:
        return all(marker in template for marker in self.markers)

    def fit(self, template: str, messages: Messages, tools: Tools) -> tuple[Messages, Tools]:
        """Its templates take only ids of nine letters and digits, and a thought as content."""
        if self.thought[0] in template and "reasoning_content" not in template:
            messages = list(map(self._with_thought_in_content, messages))
        messages, tools = super().fit(template, messages, tools)
        return list(map(_with_short_ids, messages)), tools

    def calls_rule(self, grammar: Grammar, call: str, *, parallel: bool) -> str:
        calls = series(call, '", "', may_repeat=parallel)
        return f'" "? "[" {calls} "]"'

    def _with_thought_in_content(self, message: dict[str, Any]) -> dict[str, Any]:
        start, end = self.thought
        has_thought = message["role"] == "assistant" and message.get("reasoning_content")
        if not has_thought or start in message["content"]:
            return message
        thought = f"{STAMP}{start}{message['reasoning_content']}{STAMP}{end}"
        return {**message, "content": thought + message["content"]}


class MistralNamed(Mistral):
    """The newer: `[TOOL_CALLS]name[ARGS]{...}`, for each call."""

    name = "mistral_named"
    markers = (_START, _ARGUMENTS)

    def read_first_call(self, reader: Reader, is_marked: bool) -> Reading[bool]:
        while not (head := _HEAD.match(reader.unread)):
            if reader.has_ended or _START in reader.unread:
                return False
            yield
        reader.take(head.end())
        yield from read_arguments(reader, head[1], [_START])
        return True

    def calls_rule(self, grammar: Grammar, call: str, *, parallel: bool) -> str:
        return series(call, grammar.marker(_START), may_repeat=parallel)

    def call_rule(self, grammar: Grammar, function: Mapping[str, Any]) -> str:
        arguments = grammar.json_arguments(function)
        return f"{literal(function['name'])} {grammar.marker(_ARGUMENTS)} {arguments}"


def _with_short_ids(message: dict[str, Any]) -> dict[str, Any]:
    if calls := message.get("tool_calls"):
        return {**message, "tool_calls": [{**c, "id": _short_id(c.get("id"))} for c in calls]}
    if message["role"] == "tool":
        return {**message, "tool_call_id": _short_id(message.get("tool_call_id"))}
    return message


def _short_id(call_id: object) -> str:
    return hashlib.sha256(str(call_id).encode()).hexdigest()[:_ID_LENGTH]
