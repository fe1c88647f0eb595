"""The format of Qwen 3.5 and Qwen3-Coder: `<function=name>`, with a tag for each argument."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from ropeway.chat.formats.argument_rules import ArgumentRules, Syntax
from ropeway.chat.formats.base import CallFormat
from ropeway.chat.formats.grammar import Grammar, literal, series
from ropeway.chat.formats.parameters import Parameters, is_bare_string, properties, typed_json
from ropeway.chat.formats.reader import Reader, Reading
from ropeway.chat.formats.tool_prompt import Messages, Tools, mended

_START, _END = "<tool_call>", "</tool_call>"
_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"
# Values have no escapes, and may be XML themselves. So a tag ends one only before one of these.
_FOLLOWERS = {
    _PARAMETER_END: (_PARAMETER, _FUNCTION_END, _END),
    _FUNCTION_END: (_END,),
    _END: (_START,),
}
_VALUE_ENDS = (*_FOLLOWERS, *(f"\n{tag}" for tag in _FOLLOWERS))


class QwenXml(CallFormat):
    name = "qwen_xml"
    markers = (_START, _END)
    result_markers = ("<tool_response>", "</tool_response>")

    @property
    def openings(self) -> tuple[str, ...]:
        """The models often leave out the outer tag."""
        return _START, _FUNCTION

    def detect(self, template: str) -> bool:
        return all(tag in template for tag in (_START, _FUNCTION, _PARAMETER))

    def fit(self, template: str, messages: Messages, tools: Tools) -> tuple[Messages, Tools]:
        """Some of its templates need `parameters`, and an object as each one's schema."""
        empty = {"type": "object", "properties": {}}
        if "tool_calls" in template:
            messages = list(map(_with_json_values, messages))
        return super().fit(template, messages, mended(tools, _without_true, parameters=empty))

    def read_calls(self, reader: Reader, opening: str) -> Reading[None]:
        if opening.endswith(_START):
            name = yield from reader.accept_name(_FUNCTION, ">")
        else:
            name = yield from reader.accept_name("", ">", among=reader.functions)
        if not name:
            reader.emit("text", opening)
            return
        reader.begin_call(name)
        reader.emit("call", "{")
        parameters, separator = Parameters(reader.functions.get(name, {})), ""
        while key := (yield from reader.accept_name(_PARAMETER, ">")):
            reader.emit("call", f"{separator}{literal(key)}: ")
            if not (yield from _read_value(reader, parameters, key)):
                return
            separator = ", "
        if (yield from reader.accept(_FUNCTION_END)) or (yield from reader.comes_next(_END)):
            reader.emit("call", "}")
            reader.is_in_call = False
        yield from reader.accept(_FUNCTION_END, _END, or_its_start=True)
        yield from reader.skip_space()

    def free_answer_rule(self, grammar: Grammar, calls: str) -> str:
        through = grammar.shaped_text_through("/(?s:.*)/", _START, self.openings)
        return f"{through} {calls} | {grammar.text_without(*self.openings)}"

    def calls_rule(self, grammar: Grammar, call: str, *, parallel: bool) -> str:
        start, end = map(grammar.marker, self.markers)
        return series(rf'"\n" {call} "\n" {end}', rf'"\n" {start}', may_repeat=parallel) + r' "\n"?'

    def call_rule(self, grammar: Grammar, function: Mapping[str, Any]) -> str:
        parameters = Parameters(function)
        rules, closing = ArgumentRules(grammar, parameters), f"\n{_PARAMETER_END}\n"

        def value(schema: object) -> str:
            choices = []
            for option in parameters.options(schema):
                if is_bare := is_bare_string(option):
                    barred = _PARAMETER_END, f"\n{_PARAMETER}", _END
                    choices.append(rules.bare_string(option, closing, *barred))
                as_json = rules.json(option, frozenset(["string"] * is_bare))
                if others := list(filter(None, [as_json, *rules.python_constants(option)])):
                    choices.append(f"({' | '.join(others)}) {literal(closing)}")
            return grammar.define("value", " | ".join(choices)) if choices else ""

        opening = f"{_FUNCTION}{function['name']}>\n"
        return rules.arguments(Syntax(opening, _PARAMETER, ">\n", "", _FUNCTION_END), value)


def _with_json_values(message: dict[str, Any]) -> dict[str, Any]:
    """One template would show lists and objects in Python's spelling, which the grammar bars."""
    if not (calls := message.get("tool_calls")):
        return message
    return {**message, "tool_calls": list(map(_call_with_json_values, calls))}


def _call_with_json_values(call: Mapping[str, Any]) -> Mapping[str, Any]:
    function = call.get("function", call)
    if not isinstance(arguments := function.get("arguments"), Mapping):
        return call
    with suppress(TypeError, ValueError, RecursionError):  # The template reports what is no JSON.
        nested = {k: literal(v) for k, v in arguments.items() if isinstance(v, dict | list)}
        function = {**function, "arguments": {**arguments, **nested}}
    return {**call, "function": function} if "function" in call else function


def _without_true(schema: dict[str, Any]) -> dict[str, Any]:
    listed: dict[str, object] = {k: {} if v is True else v for k, v in properties(schema).items()}
    return schema | {"properties": listed} if listed else schema


def _read_value(reader: Reader, parameters: Parameters, key: str) -> Reading[bool]:
    """A string is streamed, and anything else is typed once whole. Returns whether it ended."""
    options, emit = parameters.of(key), partial(reader.emit, "call")
    # A model that forgets to close a value goes on to the next one's tag.
    next_tags = [f"\n{_PARAMETER}{k}>" for each in parameters.objects for k in properties(each)]
    if all(option["type"] == {"string"} and is_bare_string(option) for option in options):
        emit('"')
        has_end = yield from _read_text(reader, lambda text: emit(literal(text)[1:-1]), next_tags)
        emit('"' * has_end)
        return has_end
    parts: list[str] = []
    has_end = yield from _read_text(reader, parts.append, next_tags)
    emit(typed_json(text := "".join(parts), options) or literal(text))
    return has_end


def _read_text(reader: Reader, write: Callable[[str], None], next_tags: list[str]) -> Reading[bool]:
    """All but the line break on each side is the value's."""
    while not (reader.unread or reader.has_ended):
        yield
    reader.take(reader.unread.startswith("\n"))
    while tag := (yield from reader.pass_until(write, *_VALUE_ENDS, *next_tags)):
        followers = _FOLLOWERS.get(tag.strip(), ())
        if not followers or (yield from reader.comes_next(*followers, start=len(tag), or_end=True)):
            reader.take(len(tag) if tag.endswith(_PARAMETER_END) else 0)
            return True
        write(reader.take(len(tag)))
    return False
