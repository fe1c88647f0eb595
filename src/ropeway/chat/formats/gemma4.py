"""Gemma 4's format: `<|tool_call>call:name{key:<|"|>value<|"|>}<tool_call|>`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from ropeway.chat.formats.argument_rules import ArgumentRules, Syntax, is_plain_object
from ropeway.chat.formats.base import CallFormat
from ropeway.chat.formats.grammar import Grammar, literal, series
from ropeway.chat.formats.literals import LiteralReader
from ropeway.chat.formats.parameters import Option, Parameters, is_bare_string
from ropeway.chat.formats.reader import Reader, Reading
from ropeway.chat.formats.tool_prompt import Messages, Tools

_START, _END, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_OBJECT = Syntax("{", "", ":", ",", "}")
_OF_PLAIN_ARRAY = {"type", "items", "minItems", "maxItems"}
_MAX_DEPTH = 16


class Gemma4(CallFormat):
    name = "gemma4"
    markers = (_START, _END, _QUOTE)
    result_markers = ("<|tool_response>", "<tool_response|>")
    end_markers = ("<|tool_response>", "<turn|>")
    thought = ("<|channel>thought", "<channel|>")

    def detect(self, template: str) -> bool:
        return _START in template and _QUOTE in template

    def fit(self, template: str, messages: Messages, tools: Tools) -> tuple[Messages, Tools]:
        """Calls and their results are part of one turn, which goes on after them."""
        fitted: Messages = []
        for message in messages:
            calls = fitted[-1].get("tool_calls") if fitted else None
            if message.get("tool_calls") and message["content"].strip():
                # Its template would put the words after the results, and end the turn there.
                fitted.append({"role": message["role"], "content": message["content"]})
                fitted.append({**message, "content": ""})
            elif message["role"] == "tool" and calls and "tool_call_id" not in template:
                # The first templates know results only as a field beside the calls.
                own = (call for call in calls if call.get("id") == message.get("tool_call_id"))
                call = next(own, calls[0])
                result = {
                    "name": call.get("function", call)["name"],
                    "response": message["content"],
                }
                results = [*fitted[-1].get("tool_responses", ()), result]
                fitted[-1] = {**fitted[-1], "tool_responses": results}
            else:
                fitted.append(message)
        return fitted, tools

    def read_calls(self, reader: Reader, opening: str) -> Reading[None]:
        if not (name := (yield from reader.accept_name("call:", "{"))):
            reader.emit("text", opening)
            return
        yield from LiteralReader(reader, [_START, _END], [_QUOTE]).read_call(name, ":", "}")
        yield from reader.accept(_END, or_its_start=True)
        yield from reader.skip_space()

    def calls_rule(self, grammar: Grammar, call: str, *, parallel: bool) -> str:
        return series(f"{call} {grammar.marker(_END)}", grammar.marker(_START), may_repeat=parallel)

    def call_rule(self, grammar: Grammar, function: Mapping[str, Any]) -> str:
        return f"{literal('call:' + function['name'])} {_Rules(grammar, function).arguments()}"


class _Rules:
    """One function's rules. What only JSON's rules can enforce is written as JSON."""

    def __init__(self, grammar: Grammar, function: Mapping[str, Any]) -> None:
        self._grammar = grammar
        self._parameters = Parameters(function)
        self._rules = ArgumentRules(grammar, self._parameters)
        self._names: dict[int, tuple[str, object]] = {}
        """By a schema's `id`, so that one may hold itself. Kept, or the id could be reused."""

    def arguments(self) -> str:
        return self._rules.arguments(_OBJECT, partial(self._value, 0))

    def _value(self, depth: int, schema: object) -> str:
        if id(schema) in self._names:
            return self._names[id(schema)][0]
        if not (options := self._parameters.options(schema)):
            return ""
        name = self._grammar.declare("value")
        self._names[id(schema)] = name, schema
        choices = [choice for option in options for choice in self._choices(depth + 1, option)]
        self._grammar.rules.append(f"{name}: {' | '.join(choices)}")
        return name

    def _choices(self, depth: int, option: Option) -> list[str]:
        rules, value = self._rules, partial(self._value, depth)
        own = {}
        if is_bare_string(option):
            text = rules.bare_string(option, _QUOTE, _QUOTE)
            own["string"] = f"{self._grammar.marker(_QUOTE)} {text}"
        if is_plain_object(option) and depth < _MAX_DEPTH:
            own["object"] = rules.members(option, _OBJECT, value)
        item = option.get("items", True)
        is_plain_array = option.keys() <= _OF_PLAIN_ARRAY and not isinstance(item, list)
        if "array" in option["type"] and is_plain_array and depth < _MAX_DEPTH:
            own["array"] = rules.array(option, value(item), ",")
        others = [rules.json(option, frozenset(own)), *rules.python_constants(option)]
        return [*own.values(), *filter(None, others)]
