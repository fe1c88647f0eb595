"""Harmony, the format of gpt-oss. A reply is a series of messages, each on a channel.

A header names the channel and, for a call, the function, in either order:
`<|start|>assistant<|channel|>commentary to=functions.name <|constrain|>json<|message|>{...}`.
"""

import re
from collections.abc import Mapping
from typing import Any

from ropeway.chat.formats.base import CallFormat
from ropeway.chat.formats.grammar import Grammar, literal
from ropeway.chat.formats.json_calls import read_arguments
from ropeway.chat.formats.reader import BlockKind, Reader, Reading
from ropeway.chat.formats.tool_prompt import Messages, Tools, mended

_START, _CHANNEL, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_CALL, _RETURN, _CONSTRAIN = "<|call|>", "<|return|>", "<|constrain|>"
_FUNCTIONS = "to=functions."
_ENDS = (_END, _CALL, _RETURN)
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")


class Harmony(CallFormat):
    name = "harmony"
    markers = (_START, _CHANNEL, _MESSAGE, _CONSTRAIN, *_ENDS)
    end_markers = (_CALL, _RETURN)
    thought = (f"{_CHANNEL}analysis{_MESSAGE}", _END)
    frames_text = True

    def detect(self, template: str) -> bool:
        return all(marker in template for marker in (_START, _CHANNEL, _MESSAGE))

    def fit(self, template: str, messages: Messages, tools: Tools) -> tuple[Messages, Tools]:
        """Its template shows one call a message, and takes a result for that of the last call."""
        fitted: Messages = []
        waiting: Messages = []
        for message in messages:
            if message["role"] != "tool":
                fitted += waiting
                waiting = _one_call_each(message)
                continue
            ids = [
                each["tool_calls"][0].get("id") if "tool_calls" in each else 0 for each in waiting
            ]
            if waiting:
                call_id = message.get("tool_call_id")
                fitted.append(waiting.pop(ids.index(call_id) if call_id in ids else 0))
            fitted.append(message)
        return fitted + waiting, mended(tools, _with_default_as_text, description="")

    def read_answer(self, reader: Reader) -> Reading[None]:
        while reader.unread or not reader.has_ended:
            header = yield from _read_header(reader)
            if header is None:
                return
            yield from self.read_calls(reader, header)

    def read_calls(self, reader: Reader, opening: str) -> Reading[None]:
        """Reads the message that has this header, call or not."""
        recipient = _RECIPIENT.search(opening)
        kind: BlockKind = "reasoning" if recipient or f"{_CHANNEL}analysis" in opening else "text"
        if recipient and reader.functions:
            yield from reader.skip_space()
            if reader.unread.startswith("{"):
                yield from read_arguments(reader, recipient[1], (*_ENDS, _START))
                kind = "text"
                yield from reader.skip_space()
            else:
                reader.begin_call(recipient[1])
                kind = "call"
        elif opening and reader.blocks and reader.blocks[-1].kind == kind:
            reader.emit(kind, "\n\n")
        while end := (yield from reader.emit_until(kind, *_ENDS, _START + "assistant")):
            if not end.endswith(_ENDS):
                reader.unread = end + reader.unread
                return
            if (yield from reader.comes_next(_START, _CHANNEL, or_end=True)):
                return
            reader.emit(kind, end)  # The model only spelled it.

    def answer_rule(self, grammar: Grammar, calls: str | None, text: str | None) -> str:
        """A reply that continues a message has no header, and the first has no `<|start|>`."""
        final = f"{grammar.marker(f'{_CHANNEL}final')} {_content_type(grammar)}"
        answer = text and f"({final} {grammar.marker(_MESSAGE)})? {text}"
        choices = " | ".join(filter(None, [calls, answer]))
        return f"({grammar.marker(_START + 'assistant')})? ({choices})"

    def free_answer_rule(self, grammar: Grammar, calls: str) -> str:
        text = grammar.text_without(_MESSAGE)
        opening = grammar.marker(f"{_CHANNEL}commentary{_MESSAGE}")
        preamble = f"{opening} {text} {grammar.marker(f'{_END}{_START}assistant')}"
        return self.answer_rule(grammar, f"({preamble})? {calls}", text)

    def calls_rule(self, grammar: Grammar, call: str, *, parallel: bool) -> str:
        """A call ends the reply, so there is only one."""
        return call

    def call_rule(self, grammar: Grammar, function: Mapping[str, Any]) -> str:
        channel = grammar.marker(f"{_CHANNEL}commentary")
        recipient = literal(f" {_FUNCTIONS}{function['name']}")
        header = f"({channel} {recipient} | {recipient} {channel}) {_content_type(grammar)}"
        return f"{header} {grammar.marker(_MESSAGE)} {grammar.json_arguments(function)}"


def _content_type(grammar: Grammar) -> str:
    return f'(" json" | " "? {grammar.marker(_CONSTRAIN)} "json")?'


def _read_header(reader: Reader) -> Reading[str | None]:
    """Empty if there is none, and None if the reply ended in it."""
    if not (yield from reader.comes_next(_START, _CHANNEL, _FUNCTIONS)):
        return ""
    if (length := (yield from reader.find(_MESSAGE))) >= 0:
        return reader.take(length + len(_MESSAGE))
    if not reader.is_cut_off:
        reader.emit("text", reader.take(len(reader.unread)))
    return None


def _with_default_as_text(schema: dict[str, Any]) -> dict[str, Any]:
    """The template joins the default of a choice to a string."""
    default = schema.get("default", "")
    if isinstance(default, str | dict) or not schema.keys() & {"enum", "oneOf"}:
        return schema
    return schema | {"default": literal(default)}


def _one_call_each(message: dict[str, Any]) -> Messages:
    """The template takes either words or a thought before a call, and shows both as a thought."""
    fields = {key: value for key, value in message.items() if value is not None}
    if thought := fields.pop("reasoning_content", None):
        fields["thinking"] = thought
    if not (calls := fields.pop("tool_calls", None)):
        return [fields]
    thought = "\n\n".join(filter(None, [fields.pop("thinking", None), fields["content"]]))
    singles = [{**fields, "content": "", "tool_calls": [call]} for call in calls]
    return [singles[0] | ({"thinking": thought} if thought else {}), *singles[1:]]
