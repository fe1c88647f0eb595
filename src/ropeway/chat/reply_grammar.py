"""Writes the Lark grammar of a reply that may hold reasoning or tool calls."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ropeway.core.constraint import Constraint
from ropeway.core.reply_format import (
    ARGUMENTS_MARK,
    THINK_END,
    THINK_START,
    CallFormat,
    ReplyFormat,
    Thinking,
)


def reply_constraint(
    reply_format: ReplyFormat,
    added_token_ids: Mapping[str, int],
    functions: Sequence[Mapping[str, Any]],
    *,
    must_call: bool,
    answer: Constraint | None,
) -> Constraint | None:
    """Calls fit `functions`, and a reply that makes none fits `answer`. Reasoning stays free."""
    if not functions and reply_format.thinking is Thinking.NO:
        return answer
    if not (must_call or answer or any(function.get("strict") for function in functions)):
        return None
    grammar = _Grammar(added_token_ids)
    replies = []
    if calls := reply_format.calls:
        grammar.add_calls(calls, functions, parallel=reply_format.parallel_calls)
        is_bare = calls is CallFormat.LLAMA3
        replies.append("calls" if is_bare else f"{grammar.marker(calls.start)} calls")
        if not (must_call or answer):
            replies = grammar.text_or_calls(calls)
    if answer and not must_call:
        grammar.rules.append(_answer_rule(answer))
        replies.append("answer")
    start = f"start: {grammar.thinking(reply_format.thinking)} ({' | '.join(replies)})"
    return Constraint(grammar="\n".join([start, *grammar.rules]))


class _Grammar:
    """Collects rules. Its methods return expressions that refer to them."""

    def __init__(self, added_token_ids: Mapping[str, int]) -> None:
        self._added_token_ids = added_token_ids
        self.rules: list[str] = []

    def marker(self, text: str) -> str:
        token_id = self._added_token_ids.get(text)
        return _literal(text) if token_id is None else f"<[{token_id}]>"

    def thinking(self, thinking: Thinking) -> str:
        if thinking is Thinking.NO:
            return ""
        rest = self._text_through(THINK_END) + r" /\n{1,2}/?"
        return rest if thinking is Thinking.BEGUN else f"({self.marker(THINK_START)} {rest})?"

    def add_calls(
        self, calls: CallFormat, functions: Sequence[Mapping[str, Any]], *, parallel: bool
    ) -> None:
        """Defines `calls`: all that follows the first opening marker."""
        start, end = self.marker(calls.start), self.marker(calls.end)
        first, further, last = {
            CallFormat.HERMES: (
                rf'"\n" call "\n" {end}',
                rf'"\n" {start} "\n" call "\n" {end}',
                "",
            ),
            CallFormat.LLAMA3: ("call", '"; " call', ""),
            CallFormat.MISTRAL: ('" "? "[" call', '", " call', '"]"'),
            CallFormat.MISTRAL_NAMED: ("call", f"{start} call", ""),
        }[calls]
        self.rules.append(f"calls: {first} {f'({further})*' if parallel else ''} {last}")
        choices = [self._call(calls, function, i) for i, function in enumerate(functions)]
        self.rules.append(f"call: {' | '.join(choices)}")

    def text_or_calls(self, calls: CallFormat) -> list[str]:
        if calls is CallFormat.LLAMA3:
            return [f"{self.marker(calls.start)}? calls", r"/\s*[^\s{](?s:.*)/"]
        return [f"{self._text_through(calls.start)} calls", self._text_without(calls.start)]

    def _call(self, calls: CallFormat, function: Mapping[str, Any], index: int) -> str:
        self.rules.append(f"arguments_{index}: {_json_rule(_arguments_schema(function))}")
        name = function["name"]
        if calls is CallFormat.MISTRAL_NAMED:
            return f"{_literal(name)} {self.marker(ARGUMENTS_MARK)} arguments_{index}"
        key = "parameters" if calls is CallFormat.LLAMA3 else "arguments"
        head = f'{{"name": {_literal(name)}, "{key}": '
        return f'{_literal(head)} arguments_{index} "}}"'

    def _text_through(self, marker: str) -> str:
        if marker in self._added_token_ids:
            return f"{self._text_without(marker)}? {self.marker(marker)}"
        name = f"through_{len(self.rules)}"
        self.rules.append(f"{name}[lazy]: /(?s:.*){_escape(marker)}/")
        return name

    def _text_without(self, marker: str) -> str:
        name = f"TEXT_{len(self.rules)}"
        self.rules.append(f"{name}: /(?s:.+)/ & ~/(?s:.*){_escape(marker)}(?s:.*)/")
        return name


def _arguments_schema(function: Mapping[str, Any]) -> dict[str, Any]:
    """Unless the schema allows it in so many words, a call passes no argument that isn't listed."""
    schema = {**(function.get("parameters") or {"properties": {}}), "type": "object"}
    if schema.get("properties") == {} and not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
        schema.setdefault("additionalProperties", False)
    # Agents' tools use every keyword there is, and only `strict` promises that all are kept.
    return schema | {"x-guidance": {"lenient": not function.get("strict")}}


def _answer_rule(answer: Constraint) -> str:
    import llguidance.gbnf_to_lark

    if isinstance(answer.json_schema, Mapping):
        return f"answer: {_json_rule(answer.json_schema)}"
    if answer.regex is not None:
        return f"answer: /{llguidance.regex_to_lark(answer.regex)}/"
    if answer.choice is not None:
        return f"answer: CHOICE\nCHOICE: {' | '.join(map(_literal, answer.choice))}"
    return f"answer: %lark {{\n{llguidance.gbnf_to_lark.any_to_lark(answer.grammar or '')}\n}}"


def _json_rule(schema: Mapping[str, Any]) -> str:
    """With its options first, by which `compile_constraint` knows to translate it."""
    from ropeway.text.grammar.json_schema import JSON_STYLE

    options = {"x-guidance": JSON_STYLE | schema.get("x-guidance", {})}
    return f"%json {json.dumps({**options, **schema, **options}, ensure_ascii=False)}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _escape(marker: str) -> str:
    return re.escape(marker).replace("/", r"\/")
