"""The pieces from which a format builds its Lark grammar."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any


class Grammar:
    """A grammar's rules so far. Its methods return expressions that refer to them."""

    def __init__(self, added_token_ids: Mapping[str, int]) -> None:
        self._added_token_ids = added_token_ids
        self.rules: list[str] = []
        self._names: dict[tuple[str, str, str], str] = {}
        self._numbers = itertools.count()

    def define(self, stem: str, expression: str, options: str = "") -> str:
        """Adds a rule, or a terminal if `stem` is in capitals, and returns its name."""
        if (key := (stem, expression, options)) not in self._names:
            self._names[key] = self.declare(stem)
            self.rules.append(f"{self._names[key]}{options}: {expression}")
        return self._names[key]

    def declare(self, stem: str) -> str:
        """A name for a rule that the caller adds, and that may refer to itself."""
        return f"{stem}_{next(self._numbers)}"

    def marker(self, text: str) -> str:
        ids = self._added_token_ids
        return " ".join(f"<[{ids[p]}]>" if p in ids else literal(p) for p in marker_parts(text))

    def text_through(self, marker: str) -> str:
        if marker in self._added_token_ids:
            return f"{self.text_without(marker)}? {self.marker(marker)}"
        return self.define("through", f"/(?s:.*){_escape(marker)}/", "[lazy]")

    def shaped_text_through(self, shape: str, marker: str, barred: Sequence[str]) -> str:
        """Text that matches the terminal `shape` and holds none of `barred`, then the marker."""
        text = f"{shape} & ~{_holding(barred)}"
        if marker in self._added_token_ids:
            return f"{self.define('TEXT', text)} {self.marker(marker)}"
        # One terminal, or the lexer would take the start of the marker for more of the text.
        return self.define("TEXT", f"({text}) {literal(marker)}")

    def text_without(self, *markers: str) -> str:
        return self.define("TEXT", f"/(?s:.+)/ & ~{_holding(markers)}")

    def json(self, schema: Mapping[str, Any]) -> str:
        from ropeway.text.grammar.json_schema import JSON_STYLE

        # The options come first, by which `compile_constraint` knows to translate the rule.
        options = {"x-guidance": JSON_STYLE | schema.get("x-guidance", {})}
        return self.define("json", f"%json {literal({**options, **schema, **options})}")

    def json_arguments(self, function: Mapping[str, Any]) -> str:
        """A call's arguments. It has no unlisted one, unless the schema says that it may."""
        schema = {**(function.get("parameters") or {"properties": {}}), "type": "object"}
        is_composed = schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
        if schema.get("properties") == {} and not is_composed:
            schema.setdefault("additionalProperties", False)
        # Agents' tools use every keyword there is, and only `strict` promises that all are kept.
        return self.json(schema | {"x-guidance": {"lenient": not function.get("strict")}})


def marker_parts(marker: str) -> list[str]:
    """The pieces that may be tokens. Some markers have several, as `<|channel>thought` does."""
    return list(filter(None, re.split(r"(<[^<>]+>)", marker)))


def literal(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def series(item: str, separator: str, *, may_repeat: bool) -> str:
    return f"{item} ({separator} {item})*" if may_repeat else item


def _holding(markers: Sequence[str]) -> str:
    return f"/(?s:.*)({'|'.join(map(_escape, markers))})(?s:.*)/"


def _escape(marker: str) -> str:
    return re.escape(marker).replace("/", r"\/").replace("\\\n", r"\n")
