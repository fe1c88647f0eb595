"""A function's schema, for formats that write arguments one by one and not as a JSON object."""

import ast
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

Option = dict[str, Any]
"""One alternative of a schema. Its `type` is a set, and `allOf` has what could not be merged in."""

_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
_TYPE_NAMES |= {dict: "object", type(None): "null"}
_ANY_TYPE = frozenset(_TYPE_NAMES.values())
_CHOICES = ("anyOf", "oneOf")
_NOT_COPIED = {"$ref", "allOf", *_CHOICES, "$defs", "definitions", "$schema", "$id", "$comment"}
_NOT_COPIED |= {"title", "description", "default", "examples", "deprecated"}
_MAX_STEPS = 200  # Choices multiply, and references may go round in a circle.


class Parameters:
    """The alternatives that a schema leaves to a value. Whatever is malformed allows any value."""

    def __init__(self, function: Mapping[str, Any]) -> None:
        self.function = function
        self._root = function.get("parameters") or {"properties": {}}
        self.objects = [option for option in self.options(self._root) if "object" in option["type"]]
        """The alternatives for the arguments as a whole."""

    def of(self, key: str) -> list[Option]:
        """The alternatives for one argument."""
        listed = [properties(each)[key] for each in self.objects if key in properties(each)]
        others = [each.get("additionalProperties") or True for each in self.objects[:1]]
        return self.options({"anyOf": listed or others})

    def options(self, schema: object) -> list[Option]:
        try:
            return self._options(schema, list(range(_MAX_STEPS)))
        except LookupError:
            return [{"type": _ANY_TYPE, "allOf": [schema]}]

    def as_schema(self, option: Option) -> dict[str, Any]:
        """A schema that stands alone: it has its own copy of each part that it refers to."""
        references: list[str] = []

        def relinked(node: dict[str, Any]) -> dict[str, Any]:
            if not isinstance(target := node.get("$ref"), str) or self._find(target) is None:
                return node
            if target not in references:
                references.append(target)
            return node | {"$ref": f"#/$defs/{references.index(target)}"}

        def copy(node: object) -> Any:
            return json.loads(json.dumps(node), object_hook=relinked)

        schema: dict[str, Any] = copy(option | {"type": sorted(option["type"])})
        for index, target in enumerate(references):  # The list grows as this goes.
            schema.setdefault("$defs", {})[str(index)] = copy(self._find(target))
        return schema

    def _options(self, schema: object, steps_left: list[int]) -> list[Option]:
        steps_left.pop()
        if not isinstance(schema, Mapping):
            return [] if schema is False else [{"type": _ANY_TYPE}]
        own = {word: schema[word] for word in schema if word not in _NOT_COPIED}
        options = [own | {"type": _types(schema)}]
        for group in self._groups(schema):
            others = [option for each in group for option in self._options(each, steps_left)]
            if len(options) * len(others) > _MAX_STEPS:
                raise LookupError
            options = [_merged(first, second) for first in options for second in others]
        return [option for option in options if option["type"]]

    def _groups(self, schema: Mapping[str, Any]) -> Iterator[Sequence[object]]:
        """One schema of each group must hold too."""
        yield from ([each] for each in _list(schema.get("allOf")))
        yield from filter(None, (_list(schema.get(word)) for word in _CHOICES))
        if "$ref" in schema:
            if (target := self._find(str(schema["$ref"]))) is None:
                raise LookupError
            yield [target]

    def _find(self, reference: str) -> object:
        start, *path = unquote(reference).split("/")
        node: Any = self._root if start == "#" else None
        try:
            for step in path:
                key = step.replace("~1", "/").replace("~0", "~")
                node = node[int(key) if isinstance(node, list) else key]
        except (LookupError, ValueError, TypeError):
            return None
        return node


def properties(option: Option) -> Mapping[str, Any]:
    return found if isinstance(found := option.get("properties"), Mapping) else {}


def required(option: Option) -> list[str]:
    return [key for key in _list(option.get("required")) if isinstance(key, str)]


def listed_values(option: Mapping[str, Any]) -> list[Any]:
    return [option["const"]] if "const" in option else _list(option.get("enum"))


def is_bare_string(option: Option) -> bool:
    """Whether a grammar can hold a string to this without JSON's quotes and escapes."""
    return "string" in option["type"] and not option.keys() & {"pattern", "format", "allOf", "not"}


def typed_json(text: str, options: Sequence[Option] = ()) -> str | None:
    """The JSON that bare text stands for, in JSON's spelling or Python's. None is the text itself.

    Text that can be read as a value of a type that `options` allow is that value.
    """
    try:
        try:
            value, spelled = json.loads(text), text.strip()
        except ValueError:
            spelled = json.dumps(ast.literal_eval(text.strip()), ensure_ascii=False)
            value = json.loads(spelled)
        json.dumps(value, allow_nan=False)
        spelled.encode()  # An escape can spell a lone surrogate, which is no text.
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None
    kind = _TYPE_NAMES[type(value)]
    if not any("string" in option["type"] for option in options):
        return spelled
    fits = (kind in o["type"] and not (kind == "string" and is_bare_string(o)) for o in options)
    return spelled if any(fits) else None


def _types(schema: Mapping[str, Any]) -> frozenset[str]:
    named = _list(schema.get("type")) or [schema.get("type")]
    types = frozenset(name for name in _ANY_TYPE if name in named) or _ANY_TYPE
    if "number" in types:
        types |= {"integer"}
    if schema.get("nullable") is True:  # OpenAPI's spelling
        types |= {"null"}
    # No value fits these. An agent lists an empty `enum` when it has nothing to choose from.
    if schema.get("enum") == []:
        return frozenset()
    match schema:
        case {"minimum": int() | float() as low, "maximum": int() | float() as high} if low > high:
            types -= {"integer", "number"}
    if values := listed_values(schema):
        return types.intersection(_TYPE_NAMES.get(type(value)) for value in values) or types
    return types


def _merged(first: Option, second: Option) -> Option:
    merged = second | first | {"type": first["type"] & second["type"]}
    for word in sorted(first.keys() & second.keys() - {"type"}):
        if word == "required":
            merged[word] = list(dict.fromkeys(required(first) + required(second)))
        elif word == "properties":
            ours, theirs = properties(first), properties(second)
            both = {key: {"allOf": [ours[key], theirs[key]]} for key in ours if key in theirs}
            merged[word] = {**ours, **theirs, **both}
        elif first[word] != second[word]:
            merged["allOf"] = [*merged.get("allOf", ()), {word: second[word]}]
    return merged


def _list(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []
