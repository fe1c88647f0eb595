"""LFM2's format, in Python's style: `<|tool_call_start|>[name(key="value")]<|tool_call_end|>`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ropeway.chat.formats.argument_rules import ArgumentRules, Syntax
from ropeway.chat.formats.base import CallFormat
from ropeway.chat.formats.grammar import Grammar, literal, series
from ropeway.chat.formats.literals import LiteralReader
from ropeway.chat.formats.parameters import Parameters, properties
from ropeway.chat.formats.reader import Reader, Reading
from ropeway.chat.formats.tool_prompt import Messages, Tools, with_calls_in_content
from ropeway.chat.stamp import STAMP

_START, _END = "<|tool_call_start|>", "<|tool_call_end|>"
_NAME = r"[\w.$@-]+"
_IN_SINGLE_QUOTES = r"""/'([^'\\]|\\['"\\nrt])*'/"""


class Pythonic(CallFormat):
    name = "pythonic"
    markers = (_START, _END)
    result_markers = ("<|tool_response_start|>", "<|tool_response_end|>")

    def detect(self, template: str) -> bool:
        """The earlier templates only list the tools, and leave calls to a message's content."""
        return any(sign in template for sign in (_START, "<|tool_list_start|>", "List of tools: ["))

    def fit(self, template: str, messages: Messages, tools: Tools) -> tuple[Messages, Tools]:
        if "tool_calls" in template:
            return messages, tools
        functions = [tool.get("function", tool) for tool in tools]
        return with_calls_in_content(messages, _calls_text), functions

    def read_calls(self, reader: Reader, opening: str) -> Reading[None]:
        opening += yield from reader.accept("[")
        opening += yield from reader.skip_space()
        if not (name := (yield from reader.accept_name("", "("))):
            reader.emit("text", opening)
            return
        next_calls = [f"), {function}(" for function in reader.functions]
        arguments = LiteralReader(reader, [_START, _END, *next_calls], (), _after_argument(reader))
        while name:
            yield from arguments.read_call(name, "=", ")")
            if reader.is_in_call:
                yield from reader.accept(")")
            if not (yield from reader.accept(",")):
                break
            yield from reader.skip_space()
            name = yield from reader.accept_name("", "(")
        yield from reader.accept("]")
        yield from reader.accept(_END, or_its_start=True)
        yield from reader.skip_space()

    def calls_rule(self, grammar: Grammar, call: str, *, parallel: bool) -> str:
        calls = series(call, '", "', may_repeat=parallel)
        return f'"[" {calls} "]" {grammar.marker(_END)}'

    def call_rule(self, grammar: Grammar, function: Mapping[str, Any]) -> str:
        parameters = Parameters(function)
        rules = ArgumentRules(grammar, parameters)

        def value(schema: object) -> str:
            choices = []
            for option in parameters.options(schema):
                choices += [rules.json(option), *rules.python_constants(option)]
                if "string" in option["type"] and len(option) == 1:
                    choices.append(grammar.define("STRING", _IN_SINGLE_QUOTES))
            return grammar.define("value", " | ".join(choices)) if choices else ""

        return rules.arguments(Syntax(f"{function['name']}(", "", "=", ", ", ")"), value)


def _after_argument(reader: Reader) -> re.Pattern[str]:
    """The next argument's key, or the end of the call and what may follow that."""
    objects = (each for f in reader.functions.values() for each in Parameters(f).objects)
    names = {*reader.functions, *(key for each in objects for key in properties(each))}
    odd_names = sorted(name for name in names if not re.fullmatch(_NAME, name))
    name = f"(?:{'|'.join([_NAME, *map(re.escape, odd_names)])})"
    return re.compile(rf"\s*(?:,\s*{name}\s*=|,?\s*\)\s*(?:\]|<\||,\s*{name}\())")


def _calls_text(calls: Sequence[Mapping[str, Any]]) -> str:
    return f"{STAMP}{_START}[{', '.join(map(_call_text, calls))}]{STAMP}{_END}"


def _call_text(call: Mapping[str, Any]) -> str:
    arguments = call["arguments"] or {}
    if isinstance(arguments, Mapping):
        arguments = ", ".join(f"{key}={_value_text(value)}" for key, value in arguments.items())
    return f"{call['name']}({arguments})"


def _value_text(value: object) -> str:
    return repr(value) if value is None or isinstance(value, bool) else literal(value)
