"""Phi-4-mini's format: `<|tool_call|>[{"name": ..., "arguments": {...}}, ...]<|/tool_call|>`."""

from ropeway.chat.formats.grammar import Grammar, literal, series
from ropeway.chat.formats.json_calls import JsonCallFormat
from ropeway.chat.formats.tool_prompt import Messages, Tools, with_calls_in_content
from ropeway.chat.stamp import STAMP

_START, _END = "<|tool_call|>", "<|/tool_call|>"


class Phi4Mini(JsonCallFormat):
    name = "phi4_mini"
    markers = (_START, _END)
    result_markers = ("<|tool_response|>",)
    end_markers = ("<|end|>",)
    closing = _END

    def detect(self, template: str) -> bool:
        return "<|tool|>" in template and "<|/tool|>" in template

    def fit(self, template: str, messages: Messages, tools: Tools) -> tuple[Messages, Tools]:
        """Its template shows no calls, and takes tools only as text in the system message."""
        if "tool_calls" in template:
            return messages, tools
        messages = with_calls_in_content(
            messages, lambda calls: f"{STAMP}{_START}{literal(calls)}{STAMP}{_END}"
        )
        if not tools:
            return messages, ()
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": "You can call these tools."})
        listing = literal([tool.get("function", tool) for tool in tools])
        return [{**messages[0], "tools": listing}, *messages[1:]], ()

    def calls_rule(self, grammar: Grammar, call: str, *, parallel: bool) -> str:
        calls = series(call, '", "', may_repeat=parallel)
        return f'"[" {calls} "]" {grammar.marker(_END)}'
