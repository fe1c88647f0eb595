"""Mistral's newer format: `[TOOL_CALLS]name[ARGS]{...}`, for each call."""

import re
from collections.abc import Mapping
from typing import Any

from ropeway.chat.formats.grammar import Grammar, literal, series
from ropeway.chat.formats.json_calls import read_arguments
from ropeway.chat.formats.mistral import Mistral
from ropeway.chat.formats.reader import Reader, Reading

_START, _ARGUMENTS = "[TOOL_CALLS]", "[ARGS]"
_HEAD = re.compile(r"([^\s\[\]]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*(?=\{)")


class MistralNamed(Mistral):
    name = "mistral_named"
    markers = (_START, _ARGUMENTS)

    def read_first_call(self, reader: Reader, is_marked: bool) -> Reading[bool]:
        while not (head := _HEAD.match(reader.unread)):
            if reader.has_ended or _START in reader.unread:
                return False
            yield
        yield from read_arguments(reader, head)
        return True

    def calls_rule(self, grammar: Grammar, call: str, *, parallel: bool) -> str:
        return series(call, grammar.marker(_START), may_repeat=parallel)

    def call_rule(self, grammar: Grammar, function: Mapping[str, Any]) -> str:
        arguments = grammar.json_arguments(function)
        return f"{literal(function['name'])} {grammar.marker(_ARGUMENTS)} {arguments}"
