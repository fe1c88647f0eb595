"""Writes a JSON schema as Lark rules.

llguidance's own translation fixes the order of keys, so a key written early masks those before it;
it also lets digits run on, and masks some escapes half way. It still judges each schema first, and
translates the rare parts that these rules don't.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from functools import cached_property
from itertools import count
from typing import Any
from urllib.parse import unquote

from ropeway.text.grammar.json_keys import MAX_KEYS, members_rules
from ropeway.text.grammar.json_lenience import (
    BOUNDS,
    TYPES,
    enforceable,
    error_in,
    without_wide_bounds,
)
from ropeway.text.grammar.json_numbers import Bound, number_terminal
from ropeway.text.grammar.json_strings import pattern_terminal, spellings_terminal, string_terminal

# Spaced as templates write calls. Fixed white space is forced, and a model can't pad for ever.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_MAX_STEPS = 200_000  # combinators multiply, so a short schema can take any number
_MAX_RULE_CHARACTERS = 4_000_000
_MAX_REPEATS = 2**31 - 1  # that Lark can count, and more than any answer holds
_TIMES = {"date-time", "time", "duration"}  # formats whose digits could run on
_MAX_TIME_LENGTH = 48
_STRING = ("minLength", "maxLength", "pattern", "format")
_SCALAR_KEYWORDS = ("type", "enum", "const", "multipleOf", *BOUNDS, *_STRING)

_Node = Mapping[str, Any]
_Choices = Sequence[Sequence[Any]]


class _UntranslatedError(Exception):
    """The schema is left to llguidance."""


def json_rules(name: str, schema: _Node) -> str:
    """Rules that define `name`. `schema["x-guidance"]` has its options. Raises `ValueError`."""
    options = {**schema["x-guidance"], "json_allow_general_unicode_escapes": True}
    schema = judged = {**schema, "x-guidance": options}
    if error_in(schema):
        schema = enforceable(schema) if options.get("lenient") else schema
        judged = without_wide_bounds(schema)
        if error := error_in(judged):
            raise ValueError(error)
    whole = f"{name}: %json {_dumps(judged if options.get('lenient') else schema)}"
    if not JSON_STYLE.items() <= options.items() or options.get("whitespace_pattern"):
        return whole
    writer = _Writer(f"json_{name}", schema, options)
    try:
        start = writer.value([schema])
    except (_UntranslatedError, RecursionError):
        return whole
    return "\n".join([f"{name}: {start}", *writer.rules]) if start else whole


class _Writer:
    """Its methods take schemas that must all hold, and return a symbol, or None if nothing fits."""

    def __init__(self, prefix: str, root: _Node, options: Mapping[str, Any]) -> None:
        self._names = (f"{prefix}_{number}" for number in count())
        self._root = root
        self._options = options
        self._values: dict[tuple[frozenset[int], ...], str | None] = {}
        self._reused: set[str | None] = set()
        self._symbols: dict[str, str | None] = {}
        self._steps = self._characters = 0
        self.rules: list[str] = []

    def value(
        self, schemas: Sequence[Any], nodes: Sequence[_Node] = (), choices: _Choices = ()
    ) -> str | None:
        """`nodes` are already flattened, and one of each of `choices` must hold too."""
        nodes, choices, pending = [*nodes], [*choices], [*reversed(schemas)]
        seen = set(map(id, nodes))
        while pending:
            node = pending.pop()
            if node is False:
                return None
            if node is True or id(node) in seen:
                continue
            seen.add(id(node))
            nodes.append(node)
            pending += reversed(node.get("allOf", ()))
            pending += [self._resolve(node["$ref"])] if "$ref" in node else []
            choices += [node[word] for word in ("anyOf", "oneOf") if word in node]
        self._spend(1 + len(nodes))
        key = frozenset(seen), frozenset(map(id, choices))
        if key in self._values:
            self._reused.add(self._values[key])
            return self._values[key]
        self._values[key] = name = next(self._names)
        if choices:
            found = [self.value([option], nodes, choices[1:]) for option in choices[0]]
        else:
            found = self._by_type(nodes)
        symbols = list(dict.fromkeys(filter(None, found)))
        if name in self._reused and not symbols:
            raise _UntranslatedError
        if name in self._reused or len(symbols) > 1:
            self.rules.append(f"{name}: {' | '.join(symbols)}")
        else:
            self._values[key] = symbols[0] if symbols else None
        return self._values[key]

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS or self._characters > _MAX_RULE_CHARACTERS:
            raise _UntranslatedError

    def _resolve(self, reference: str) -> Any:
        start, mark, pointer = unquote(reference).partition("#/")
        start, path = start.removesuffix("#"), pointer.split("/") if mark else []
        node: Any = self._named.get(start) if start else self._root
        if node is None or (not start and self._has_inner_scope):
            raise _UntranslatedError
        for step in path:
            step = step.replace("~1", "/").replace("~0", "~")
            try:
                node = node[int(step) if isinstance(node, list) else step]
            except (LookupError, ValueError, TypeError):
                raise _UntranslatedError from None
        return node

    @cached_property
    def _has_inner_scope(self) -> bool:
        """Whether `#` may mean a subschema, as it does within one that has an `$id`."""
        inner = (node for name, node in self._named.items() if name[:1] != "#")
        return any(node is not self._root and '"$ref": "#' in _dumps(node) for node in inner)

    @cached_property
    def _named(self) -> dict[str, _Node]:
        """The subschemas that have an `$id` or an `$anchor`."""
        named: dict[str, _Node] = {}
        pending: list[Any] = [self._root]
        while pending:
            if isinstance(node := pending.pop(), list):
                pending += node
            elif isinstance(node, dict):
                pending += node.values()
                for word, prefix in (("$id", ""), ("$anchor", "#")):
                    if isinstance(node.get(word), str):
                        named[prefix + node[word]] = node
        return named

    def _by_type(self, nodes: Sequence[_Node]) -> list[str | None]:
        if listings := _all(nodes, "enum") + [[value] for value in _all(nodes, "const")]:
            if any(isinstance(value, dict | list) for value in listings[0]):
                if '"$ref"' in _dumps(nodes):
                    raise _UntranslatedError
                return [self._delegated(nodes)]
            return [self._delegated(_scalar_parts(nodes))]
        types = set(TYPES)
        for given in _all(nodes, "type"):
            allowed = {given} if isinstance(given, str) else set(given)
            types &= allowed | ({"integer"} if "number" in allowed else set())
        writers: dict[str, Callable[[], str | None]] = {
            "null": lambda: '"null"',
            "boolean": lambda: self._terminal('"true" | "false"'),
            "integer": lambda: None if "number" in types else self._number(nodes, "integer"),
            "number": lambda: self._number(nodes, "number"),
            "string": lambda: self._string(nodes),
            "array": lambda: self._array(nodes),
            "object": lambda: self._object(nodes),
        }
        return [writers[name]() for name in TYPES if name in types]

    def _number(self, nodes: Sequence[_Node], kind: str) -> str | None:
        lows, highs = _bounds(nodes, "minimum"), _bounds(nodes, "maximum")
        if _all(nodes, "multipleOf"):
            exact = 10**15 - 1  # llguidance reads bounds as doubles
            ends = ({} if lows else {"minimum": -exact}) | ({} if highs else {"maximum": exact})
            return self._delegated([*_scalar_parts(nodes), {"type": kind, **ends}])
        low = max(lows, default=None)
        high = min(highs, key=lambda bound: (bound.value, not bound.is_open), default=None)
        terminal = number_terminal(low, high, is_integer=kind == "integer")
        return terminal and self._terminal(terminal)

    def _string(self, nodes: Sequence[_Node]) -> str | None:
        least, most = _limits(nodes, "Length")
        if most is not None and least > most:
            return None
        patterns = [pattern_terminal(pattern) for pattern in _all(nodes, "pattern")]
        parts = [*_scalar_parts(nodes), {"type": "string"}]
        if most is None and least < _MAX_TIME_LENGTH and _TIMES & {*_all(nodes, "format")}:
            parts.append({"maxLength": _MAX_TIME_LENGTH})
        if _all(nodes, "format") or None in patterns:
            if patterns or self._knows_formats(nodes):
                return self._delegated(parts)
        elif patterns and self._is_unsatisfiable(parts):
            return None
        lengths = (
            [string_terminal(least, most)] if least or most is not None or not patterns else []
        )
        return self._terminal(" & ".join(filter(None, patterns + lengths)))

    def _knows_formats(self, nodes: Sequence[_Node]) -> bool:
        strings = [{"type": "string", "format": name} for name in _all(nodes, "format")]
        return not all(map(error_in, strings))

    def _array(self, nodes: Sequence[_Node]) -> str | None:
        least, most = _limits(nodes, "Items")
        shapes = [_array_shape(node) for node in nodes]
        items: list[str] = []
        prefix_length = max([len(prefix) for prefix, _ in shapes], default=0)
        for index in range(prefix_length + 1):
            item = self.value([p[index] if index < len(p) else rest for p, rest in shapes])
            if item is None or index == most:
                most = index if most is None else min(index, most)
                break
            items.append(item)
        if most is not None and least > most:
            return None
        tail = ""
        for index, item in reversed(list(enumerate(items))):
            body = f'", " {item}' if index else item
            if index == prefix_length:
                more = "" if most is None else most - index - 1
                repeat = f"{{{max(least - index - 1, 0)},{more}}}"
                tail = "" if more == 0 else f'(", " {item}){repeat}'
            tail = self._rule(f"{body} {tail}") + "?" * (index >= least)
        return self._rule(f'"[" {tail} "]"')

    def _object(self, nodes: Sequence[_Node]) -> str | None:
        required = dict.fromkeys(name for names in _all(nodes, "required") for name in names)
        listed = dict.fromkeys(name for names in _all(nodes, "properties") for name in names)
        names = required | listed
        if len(names) > MAX_KEYS:
            raise ValueError(f"an object lists {len(names)} keys, and the most is {MAX_KEYS}")
        patterns = sum(map(len, _all(nodes, "patternProperties")))
        self._spend(len(names) * (len(nodes) + 10 * patterns))
        members = []
        for name in names:
            if value := self.value([each for node in nodes for each in _schemas_of(node, name)]):
                members.append((json.dumps(_dumps(name), ensure_ascii="\x7f" in name), value))
            elif name in required:
                return None
        least, most = _limits(nodes, "Properties")
        is_closed = bool(listed) and least <= len(members)
        other = self._other_member(nodes, list(names), is_closed=is_closed)
        if not other and least > len(members):
            return None
        if most is not None and most < max(least, len(required)):
            return None
        if most == 0 or not (members or other):
            return self._rule('"{" "}"')
        if not members:
            repeat = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
            more = "" if most == 1 else f'(", " {other}){repeat}'
            return self._rule(f'"{{" ({other} {more}){"" if least else "?"} "}}"')
        name = next(self._names)
        self._add(*members_rules(name, members, len(required), other, least, most))
        return name

    def _other_member(
        self, nodes: Sequence[_Node], names: Sequence[str], *, is_closed: bool
    ) -> str | None:
        """A key that is not listed, with its value. Only the schema's own word allows one."""
        patterned = [node for node in nodes if node.get("patternProperties")]
        if len(patterned) > 1:
            raise _UntranslatedError
        additional = _all(nodes, "additionalProperties")
        is_open = False not in additional if additional else not is_closed
        if not (patterned or is_open):
            return None
        taken = [self._terminal(_either([*map(spellings_terminal, names)]))] if names else []
        keys = []
        for node in patterned:
            others = _all([each for each in nodes if each is not node], "additionalProperties")
            for pattern, schema in node["patternProperties"].items():
                if not (key := pattern_terminal(pattern)):
                    raise _UntranslatedError
                keys.append((key, [schema, *others], taken))
                taken = [self._terminal(_either([*taken, key]))]
        if is_open:
            keys.append((string_terminal(), additional, taken))
        members = [
            f'{self._terminal(" & ~".join([key, *excluded]))} ": " {value}'
            for key, schemas, excluded in keys
            if (value := self.value(schemas))
        ]
        return self._rule(_either(members)) if members else None

    def _delegated(self, parts: Sequence[_Node]) -> str | None:
        body = f"%json {_dumps(self._joined(parts))}"
        if body not in self._symbols and self._is_unsatisfiable(parts):
            self._symbols[body] = None
        return self._symbols[body] if body in self._symbols else self._rule(body)

    def _is_unsatisfiable(self, parts: Sequence[_Node]) -> bool:
        error = error_in(self._joined(parts))
        if error and "nsatisfiable" not in error:
            raise _UntranslatedError
        return bool(error)

    def _joined(self, parts: Sequence[_Node]) -> _Node:
        parts = [{word: part[word] for word in part if word != "x-guidance"} for part in parts]
        return {"x-guidance": self._options, "allOf": parts}

    def _terminal(self, body: str) -> str:
        return self._define(body, next(self._names).upper())

    def _rule(self, body: str) -> str:
        return self._define(body, next(self._names))

    def _define(self, body: str, name: str) -> str:
        if known := self._symbols.get(body):
            return known
        self._symbols[body] = name
        self._add(f"{name}: {body}")
        return name

    def _add(self, *rules: str) -> None:
        self.rules += rules
        self._characters += sum(map(len, rules))
        self._spend(1)


def _all(nodes: Sequence[_Node], keyword: str) -> list[Any]:
    return [node[keyword] for node in nodes if keyword in node]


def _scalar_parts(nodes: Sequence[_Node]) -> list[_Node]:
    return [{word: node[word] for word in _SCALAR_KEYWORDS if word in node} for node in nodes]


def _limits(nodes: Sequence[_Node], what: str) -> tuple[int, int | None]:
    least = max(map(int, _all(nodes, f"min{what}")), default=0)
    mosts = (int(most) for most in _all(nodes, f"max{what}") if most <= _MAX_REPEATS)
    return least, min(mosts, default=None)


def _bounds(nodes: Sequence[_Node], keyword: str) -> list[Bound]:
    bounds = []
    for node in nodes:
        exclusive = node.get(f"exclusive{keyword.title()}", False)  # a flag, in draft 4
        if keyword in node:
            bounds.append(Bound(Decimal(repr(node[keyword])), exclusive is True))
        if not isinstance(exclusive, bool):
            bounds.append(Bound(Decimal(repr(exclusive)), is_open=True))
    return bounds


def _array_shape(node: _Node) -> tuple[Sequence[Any], Any]:
    """The schemas of the first items, and that of the rest."""
    if isinstance(node.get("items"), list):  # before draft 2020-12
        return node["items"], node.get("additionalItems", True)
    return node.get("prefixItems", ()), node.get("items", True)


def _schemas_of(node: _Node, name: str) -> list[Any]:
    """What an object's schema asks of the value of one key."""
    schemas = [node["properties"][name]] if name in node.get("properties", ()) else []
    for pattern, schema in node.get("patternProperties", {}).items():
        # Not with `re`: a client's pattern could backtrack for ever, holding the GIL.
        found = {"type": "string", "const": name, "pattern": pattern}
        if not error_in(found):
            schemas.append(schema)
    return schemas or [node.get("additionalProperties", True)]


def _either(options: Sequence[str]) -> str:
    return " | ".join(options)


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
