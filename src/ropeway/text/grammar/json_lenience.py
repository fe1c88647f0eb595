"""Weakens a JSON schema until llguidance takes it. What fitted the schema still fits.

Its `lenient` option passes over the keywords that it does not know. This does the same for values
that it can't translate, of keywords that it does know.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from llguidance import LLMatcher

_Node = dict[str, Any]

BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_DATA = ("const", "enum", "default", "examples")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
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
    """Without what no rules can keep."""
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
