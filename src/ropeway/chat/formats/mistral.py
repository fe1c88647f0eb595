"""Mistral's older format: `[TOOL_CALLS][{"name": ..., "arguments": {...}}, ...]`."""

import hashlib
from typing import Any, ClassVar

from ropeway.chat.formats.grammar import Grammar, series
from ropeway.chat.formats.json_calls import JsonCallFormat
from ropeway.chat.formats.tool_prompt import Messages, Tools

_ID_LENGTH = 9


class Mistral(JsonCallFormat):
    name = "mistral"
    markers: ClassVar[tuple[str, ...]] = ("[TOOL_CALLS]",)

    def detect(self, template: str) -> bool:
        return all(marker in template for marker in self.markers)

    def fit(self, template: str, messages: Messages, tools: Tools) -> tuple[Messages, Tools]:
        """Its templates take only ids of nine letters and digits."""
        messages, tools = super().fit(template, messages, tools)
        return list(map(_with_short_ids, messages)), tools

    def calls_rule(self, grammar: Grammar, call: str, *, parallel: bool) -> str:
        calls = series(call, '", "', may_repeat=parallel)
        return f'" "? "[" {calls} "]"'


def _with_short_ids(message: dict[str, Any]) -> dict[str, Any]:
    if calls := message.get("tool_calls"):
        return {**message, "tool_calls": [{**c, "id": _short_id(c.get("id"))} for c in calls]}
    if message["role"] == "tool":
        return {**message, "tool_call_id": _short_id(message.get("tool_call_id"))}
    return message


def _short_id(call_id: object) -> str:
    return hashlib.sha256(str(call_id).encode()).hexdigest()[:_ID_LENGTH]
