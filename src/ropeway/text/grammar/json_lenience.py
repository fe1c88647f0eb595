"""Weakens a JSON schema until llguidance takes it. What fitted the schema still fits.

Its `lenient` option passes over the keywords that it does not know. This does the same for values
that it can't translate, or that are malformed, of keywords that it does know.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher

_Node = dict[str, Any]

BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_DATA = ("const", "enum", "default", "examples")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_COUNTS = [end + what for end in ("min", "max") for what in ("Length", "Items", "Properties")]
_SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_VALUE_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("$ref", "$id", "$anchor", "$schema", "pattern", "format"), (str,)),
    **dict.fromkeys(("minimum", "maximum", "multipleOf", *_COUNTS), (int, float)),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), (int, float, bool)),
    **dict.fromkeys(("additionalProperties", "additionalItems"), (dict, bool)),
    **dict.fromkeys(("enum", "required", *_SCHEMA_LISTS), (list,)),
    **dict.fromkeys(_SCHEMAS_BY_NAME, (dict,)),
    "items": (dict, bool, list),
    "type": (str, list),
}
_PATTERN_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")


def error_in(schema: Mapping[str, Any]) -> str:
    """Why llguidance refuses a schema. Empty if it does not."""
    text = json.dumps(schema, ensure_ascii=False)
    return LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(text))


def without_wide_bounds(schema: Mapping[str, Any]) -> _Node:
    """Without limits such as an int64's, which our own rules can keep and llguidance's can't."""
    return dict(_edited(schema, _drop_wide_bounds))


def enforceable(schema: Mapping[str, Any]) -> _Node:
    """Without what no rules can keep, and what is malformed."""
    schema = _without_dangling_references(_edited(schema, _drop_malformed))
    if '"$id"' not in json.dumps(schema):
        schema = _edited(schema, _drop_outside_reference)
    return dict(_edited(schema, _drop_unenforceable))


def _edited(value: Any, edit: Callable[[_Node], None]) -> Any:
    """A copy with each subschema edited. A reference may lead under any key, so all are entered."""
    if isinstance(value, list):
        return [_edited(each, edit) for each in value]
    if not isinstance(value, Mapping):
        return value
    node = dict(value)
    for keyword, inner in value.items():
        if keyword in _SCHEMAS_BY_NAME and isinstance(inner, Mapping):
            node[keyword] = {name: _edited(each, edit) for name, each in inner.items()}
        elif keyword not in _DATA:
            node[keyword] = _edited(inner, edit)
    edit(node)
    return node


def _drop_wide_bounds(node: _Node) -> None:
    bounds = {word: node[word] for word in BOUNDS if isinstance(node.get(word), int | float)}
    errors = (error_in({"type": kind, **bounds}) for kind in ("integer", "number") if bounds)
    if any("regex" in error for error in errors):  # An empty range is another error.
        for word in bounds:
            del node[word]
    if isinstance(most := node.get("maxLength"), int) and most >= 2**31:
        del node["maxLength"]


def _drop_malformed(node: _Node) -> None:
    for word in node.keys() & _VALUE_TYPES.keys():
        value = node[word]
        if type(value) not in _VALUE_TYPES[word] or not _has_meaning(word, value):
            del node[word]
        elif word in _COUNTS:
            node[word] = int(value)
        elif word == "required":
            node[word] = [name for name in value if isinstance(name, str)]
        elif word in _SCHEMAS_BY_NAME:
            node[word] = {name: _schema_or_any(each) for name, each in value.items()}
        elif word in (*_SCHEMA_LISTS, "items") and isinstance(value, list):
            node[word] = [*map(_schema_or_any, value)]


def _has_meaning(word: str, value: Any) -> bool:
    if word == "type":
        names = value if isinstance(value, list) else [value]
        return bool(names) and all(name in TYPES for name in names)
    if word in _COUNTS:
        return bool(0 <= value < 2**63 and value == int(value))
    if word == "multipleOf":
        return bool(value > 0)
    return word not in _SCHEMA_LISTS or bool(value)


def _schema_or_any(value: object) -> object:
    return value if isinstance(value, dict | bool) else True


def _without_dangling_references(schema: Mapping[str, Any]) -> _Node:
    nodes: list[_Node] = []
    edited: _Node = _edited(schema, nodes.append)
    scopes = [edited, *(node for node in nodes if "$id" in node)]
    anchors = {f"#{node['$anchor']}" for node in nodes if "$anchor" in node}
    anchors |= {node["$id"] for node in nodes if "$id" in node}  # as older drafts write them
    for node in nodes:
        reference = node.get("$ref", "")
        is_inside = reference.startswith("#") and reference not in anchors
        if is_inside and not any(_leads_to_schema(reference, scope) for scope in scopes):
            del node["$ref"]
    return edited


def _leads_to_schema(reference: str, node: Any) -> bool:
    start, *path = unquote(reference).split("/")
    with suppress(LookupError, ValueError, TypeError):
        for step in path:
            key = step.replace("~1", "/").replace("~0", "~")
            node = node[int(key) if isinstance(node, list) else key]
        return start == "#" and isinstance(node, dict | bool)
    return False


def _drop_outside_reference(node: _Node) -> None:
    """Nothing is fetched. Without an `$id`, only a reference that starts with `#` leads inside."""
    if isinstance(reference := node.get("$ref"), str) and not reference.startswith("#"):
        del node["$ref"]


def _drop_unenforceable(node: _Node) -> None:
    if isinstance(pattern := node.get("pattern"), str) and _refuses_pattern(pattern):
        node["pattern"] = _without_assertions(pattern)
        if _refuses_pattern(node["pattern"]):
            del node["pattern"]
    step = node.get("multipleOf")
    if isinstance(step, int | float) and step > 0 and error_in({"multipleOf": step}):
        del node["multipleOf"]
    if isinstance(patterns := node.get("patternProperties"), Mapping) and error_in(
        {"patternProperties": dict.fromkeys(patterns, True)}
    ):
        del node["patternProperties"]
        node["additionalProperties"] = True  # or the keys that they allowed would be lost
    if isinstance(dialect := node.get("$schema"), str) and error_in({"$schema": dialect}):
        del node["$schema"]


def _refuses_pattern(pattern: str) -> bool:
    return bool(error_in({"type": "string", "pattern": pattern}))


def _without_assertions(pattern: str) -> str:
    """Lookarounds and word boundaries match no characters, so the rest matches what they did."""
    kept, depth = [], 0
    for piece in _PATTERN_PIECE.findall(pattern):
        if depth or piece in _LOOKAROUNDS:
            depth += piece.startswith("(") - (piece == ")")
        elif piece not in (r"\b", r"\B"):
            kept.append(piece)
    return "".join(kept)
