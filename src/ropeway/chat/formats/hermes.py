"""Hermes' format, which Qwen shares: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""

from ropeway.chat.formats.grammar import Grammar, series
from ropeway.chat.formats.json_calls import JsonCallFormat


class Hermes(JsonCallFormat):
    name = "hermes"
    markers = ("<tool_call>", "</tool_call>")
    result_markers = ("<tool_response>", "</tool_response>")
    closing = "</tool_call>"

    def detect(self, template: str) -> bool:
        holds_xml = "<function=" in template or "<arg_key>" in template
        return "<tool_call>" in template and not holds_xml

    def calls_rule(self, grammar: Grammar, call: str, *, parallel: bool) -> str:
        start, end = map(grammar.marker, self.markers)
        return series(rf'"\n" {call} "\n" {end}', rf'"\n" {start}', may_repeat=parallel)
