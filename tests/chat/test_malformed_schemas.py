"""A schema that is malformed in part still holds in the rest, unless it is strict."""

import pytest

from ropeway.core.constraint import Constraint
from ropeway.core.errors import InvalidRequestError
from ropeway.text.grammar.matcher import compile_constraint
from tests.chat.test_formats import each_format, encoder, grammar, rendered

PARTS = [
    {"$ref": "#/$defs/none"},
    {"$ref": "#none"},
    {"$ref": 1},
    {"type": "any"},
    {"type": ["integer", None]},
    {"type": "integer", "minimum": "1", "multipleOf": 0, "enum": "a"},
    {"minLength": -1, "maxItems": "2", "pattern": 1, "format": [], "items": "string"},
    {"required": True, "properties": [], "additionalProperties": "no", "anyOf": []},
    {"anyOf": ["integer"], "required": [1]},
    "integer",
]
ARGUMENTS = {f"p{index}": 1 for index in range(len(PARTS))} | {"count": 2}
LISTED = dict(zip(ARGUMENTS, [*PARTS, {"type": "integer", "minimum": 0}], strict=True))
SCHEMA = {"type": "object", "properties": LISTED, "required": ["count"]}


@each_format
def test_a_required_call_keeps_the_rest(name):
    fits = grammar(name, {"edit": {"name": "edit", "parameters": SCHEMA}})
    assert fits(rendered(name, [("edit", ARGUMENTS)]))
    assert not fits(rendered(name, [("edit", ARGUMENTS | {"count": -1})]))


def test_only_a_strict_answer_is_refused():
    tokenizer = encoder("harmony")[1]
    start = compile_constraint(Constraint(json_schema=SCHEMA), tokenizer, 400, [2]).start
    assert start.deep_copy().consume_tokens(tokenizer.encode('{"p0": [], "count": 2}'))
    assert not start.deep_copy().consume_tokens(tokenizer.encode('{"count": -1}'))
    with pytest.raises(InvalidRequestError):
        compile_constraint(Constraint(json_schema=SCHEMA, strict=True), tokenizer, 400, [2])
