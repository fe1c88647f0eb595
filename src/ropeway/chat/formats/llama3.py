"""Llama 3's format: `{"name": ..., "parameters": {...}}` as the whole reply, marker or not."""

from ropeway.chat.formats.grammar import Grammar, series
from ropeway.chat.formats.json_calls import JsonCallFormat
from ropeway.chat.formats.reader import Reader, Reading
from ropeway.chat.formats.tool_prompt import Messages, Tools


class Llama3(JsonCallFormat):
    name = "llama3"
    markers = ("<|python_tag|>",)
    end_markers = ("<|eom_id|>",)
    arguments_key = "parameters"

    def detect(self, template: str) -> bool:
        return "ipython" in template and '"parameters"' in template

    def fit(self, template: str, messages: Messages, tools: Tools) -> tuple[Messages, Tools]:
        """Its template refuses a message with several calls."""
        messages, tools = super().fit(template, messages, tools)
        singles: Messages = []
        for message in messages:
            calls = message.get("tool_calls") or ()
            singles += [{**message, "tool_calls": [call]} for call in calls] or [message]
        return singles, tools

    def read_answer(self, reader: Reader) -> Reading[None]:
        if (yield from reader.comes_next("{")):
            yield from self.read_calls(reader, "")
        yield from super().read_answer(reader)

    def answer_rule(self, grammar: Grammar, calls: str | None, text: str | None) -> str:
        return " | ".join(filter(None, [calls, text]))

    def free_answer_rule(self, grammar: Grammar, calls: str) -> str:
        return rf"{grammar.marker(self.markers[0])}? {calls} | /\s*[^\s{{](?s:.*)/"

    def calls_rule(self, grammar: Grammar, call: str, *, parallel: bool) -> str:
        return series(call, '"; "', may_repeat=parallel)
