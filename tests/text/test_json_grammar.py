"""What a JSON schema's grammar lets a model write, as an answer and as a call's arguments."""

import gc
import json
import random
import re
import weakref
from decimal import Decimal
from itertools import permutations

import pytest

from ropeway import Constraint, InvalidRequestError
from ropeway.chat.reply_grammar import reply_constraint
from ropeway.core.reply_format import ReplyFormat, Thinking
from ropeway.text.grammar.matcher import compile_constraint, schema_of
from tests.support.tokenizers import byte_level_tokenizer

TOKENIZER = byte_level_tokenizer()
INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def grammar(constraint):
    """Returns a test for whether a text fits."""
    start = compile_constraint(constraint, TOKENIZER, 320, [2]).start

    def fits(text):
        matcher = start.deep_copy()
        return matcher.consume_tokens(TOKENIZER.encode(text)) and matcher.is_accepting()

    return fits


def as_answer(schema):
    return grammar(Constraint(json_schema=schema))


def after_a_thought(schema):
    reply, answer = (
        ReplyFormat(Thinking("<think>", "</think>", True)),
        Constraint(json_schema=schema_of(Constraint(json_schema=schema))),
    )
    fits = grammar(reply_constraint(reply, {}, must_call=False, answer=answer))
    return lambda text: fits(f"so</think>{text}")


def as_arguments(schema):
    reply = ReplyFormat(None, "llama3", {"f": {"name": "f", "parameters": schema}})
    fits = grammar(reply_constraint(reply, {}, must_call=True, answer=None))
    return lambda text: fits(f'{{"name": "f", "parameters": {text}}}')


def object_of(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


each_place = pytest.mark.parametrize("place", [as_answer, after_a_thought, as_arguments])


@each_place
def test_keys_come_in_any_order_once_each_and_only_if_listed(place):
    fits = place(object_of("c", a=INTEGER, b=INTEGER, c=INTEGER))
    for length in range(5):
        for keys in set(permutations("aabccx", length)):
            text = "{" + ", ".join(f'"{key}": 1' for key in keys) + "}"
            assert fits(text) == ("c" in keys and "x" not in keys and len(set(keys)) == length), (
                text
            )


TREE = object_of("n", n=INTEGER, kids={"type": "array", "items": {"$ref": "#/$defs/tree"}})
AB = object_of(a=INTEGER, b=INTEGER)
CASES = {
    "recursive": (
        {
            "$defs": {"tree": TREE},
            **object_of(t={"anyOf": [{"$ref": "#/$defs/tree"}, {"type": "null"}]}),
        },
        ['{"t": null}', '{"t": {"kids": [{"kids": [], "n": 2}, {"n": 3}], "n": 1}}'],
        ['{"t": {"kids": [{}], "n": 1}}', '{"t": {"n": 1, "x": 1}}'],
    ),
    "allOf": (
        {"allOf": [object_of("a", a=INTEGER), object_of(b=STRING, a={"maximum": 5})]},
        ['{"b": "", "a": 5}'],
        ['{"a": 6}', '{"b": ""}', '{"a": 1, "x": 1}'],
    ),
    "oneOf": (
        {
            "oneOf": [
                object_of("k", k={"const": "1"}, a=INTEGER),
                object_of("k", k={"const": "2"}, b=STRING),
            ]
        },
        ['{"a": 1, "k": "1"}', '{"b": "", "k": "2"}'],
        ['{"a": 1, "k": "2"}'],
    ),
    "open": (
        AB | {"additionalProperties": STRING},
        ['{"x": "", "b": 1, "y": "", "a": 2, "ab": ""}', "{}"],
        ['{"a": ""}', r'{"\u0061": ""}', '{"a": 1, "x": "", "a": 1}', '{"x": 1}'],
    ),
    "patterned keys": (
        AB | {"patternProperties": {"^x-|a": {"minimum": 5}}},
        ['{"x-y": 5, "b": 1, "a": 5}'],
        ['{"a": 4}', '{"y": 5}', '{"x-": 4}'],
    ),
    "counted keys": (
        AB | {"minProperties": 1, "maxProperties": 1, "additionalProperties": False},
        ['{"a": 1}', '{"b": 1}'],
        ["{}", '{"b": 1, "a": 1}'],
    ),
    "free objects": (
        object_of(m={"type": "object", "maxProperties": 2}, any=True, e=object_of(), no=False),
        ['{"e": {"z": 1}, "any": [{"p": [1.5, null]}, "q"], "m": {"x": 1, "y": true}}'],
        ['{"m": {"x": 1, "y": 1, "z": 1}}', '{"no": 1}', '{"any": ' + "1" * 30 + "}"],
    ),
    "anchor": (
        {"$defs": {"ab": AB | {"$anchor": "ab"}}, **object_of(o={"$ref": "#ab"})},
        ['{"o": {"b": 1, "a": 1}}'],
        ['{"o": {"x": 1}}'],
    ),
    "counted and open": (
        object_of("a", a=True)
        | {"additionalProperties": True, "minProperties": 2, "maxProperties": 3},
        ['{"x": 1, "a": 1}', '{"x": 1, "y": 1, "a": 1}'],
        ['{"a": 1}', '{"x": 1, "y": 1}', '{"x": 1, "a": 1, "y": 1, "z": 1}'],
    ),
    "arrays": (
        object_of(a={"prefixItems": [STRING, AB], "items": INTEGER, "minItems": 1, "maxItems": 4}),
        ['{"a": [""]}', '{"a": ["", {"b": 1, "a": 1}, 1, 2]}'],
        ['{"a": []}', '{"a": [1]}', '{"a": ["", {}, 1, 2, 3]}', '{"a": ["", {}, ""]}'],
    ),
    "mixed scalars": (
        object_of(
            a={
                "anyOf": [
                    {"enum": ["x", 10]},
                    STRING | {"format": "date"},
                    STRING | {"minLength": 11},
                    INTEGER | {"maximum": 3},
                ]
            },
            b=INTEGER | {"multipleOf": 5},
            c={"const": {"z": [1]}},
        ),
        [
            '{"c": {"z": [1]}, "b": 15, "a": "x"}',
            '{"a": "2020-01-01"}',
            '{"a": "xxxxxxxxxxx"}',
            '{"a": 10}',
            '{"a": 1}',
        ],
        ['{"a": "xx"}', '{"a": 11}', '{"b": 16}', '{"b": ' + "5" * 30 + "}"],
    ),
    "open bounds": (
        object_of(p={"type": "number", "exclusiveMinimum": -2, "exclusiveMaximum": 1}),
        ['{"p": 0.9999999999999999}', '{"p": -1.9999999999999998}', '{"p": 0}'],
        ['{"p": 0.99999999999999999}', '{"p": -1.99999999999999999}', '{"p": 1}'],
    ),
    "a bundled schema's own references": (
        {"$defs": {"a": INTEGER}}
        | object_of(x={"$id": "urn:x", "$defs": {"a": STRING}, "items": {"$ref": "#/$defs/a"}}),
        ['{"x": [""]}'],
        ['{"x": [1]}'],
    ),
    "a long chain of references": (
        {"$defs": {str(n): object_of(n={"$ref": f"#/$defs/{(n + 1) % 200}"}) for n in range(200)}}
        | object_of(n={"$ref": "#/$defs/0"}),
        ['{"n": {"n": {}}}'],
        ['{"n": {"n": 1}}'],
    ),
    "odd keys and counts": (
        object_of(**{"\x7f🦩": {"type": "array", "maxItems": 2**32 - 1}}),
        ['{"\x7f🦩": [1, 2]}'],
        ['{"\x7f🦩": 1}'],
    ),
    "times": (
        object_of(t=STRING | {"format": "date-time"}, d=STRING | {"format": "duration"}),
        ['{"t": "2020-01-01T00:00:00.123456789+01:00", "d": "P1DT12H"}'],
        ['{"t": "2020-01-01T00:00:00.' + "0" * 40 + 'Z"}', '{"d": "P' + "1" * 50 + 'D"}'],
    ),
    "mixed classes": (
        object_of(s=STRING | {"pattern": r"^[^\s\d][\w\s]$"}),
        ['{"s": "٣\xa0"}', '{"s": "a_"}'],
        ['{"s": "\xa0a"}', '{"s": "3a"}', '{"s": "aé"}'],
    ),
    "escapes": (
        object_of(s=STRING, four=STRING | {"maxLength": 4}, p=STRING | {"pattern": r"^[^<>]+\d?$"}),
        [
            r'{"s": "caf\u00e9 \u00E9\/\"\\\b\f\n\r\t\u0000\ud83e\udda9é"}',
            r'{"four": "caf\ud83e\udda9"}',
            r'{"p": "caf\u00e9\/\ud83e\udda9🦩\n"}',
        ],
        [
            r'{"s": "\ud83e"}',
            r'{"s": "\x"}',
            r'{"four": "caf\u00e9s"}',
            r'{"p": "\u003c"}',
            '{"p": ""}',
        ],
    ),
}


@each_place
@pytest.mark.parametrize(("schema", "good", "bad"), CASES.values(), ids=CASES)
def test_what_fits(place, schema, good, bad):
    fits = place(schema)
    assert [text for text in good + bad if fits(text)] == good


@pytest.mark.parametrize(
    "pattern",
    [
        "b",
        "^a|é$",
        r"^(?:a|\d){2,3}?$",
        r'^[a-é"/]*$',
        r"^\w+\.\S$",
        r"^\W[^\D]?[\\d]?$",
        "^.$",
        r"\\",
        "^🦩+$",
        "^(a$|b)",
    ],
)
def test_a_pattern_is_matched_however_the_string_is_spelled(pattern):
    fits, rng = as_answer(STRING | {"pattern": pattern}), random.Random(0)
    for _ in range(150):
        text = "".join(rng.choices('aab1.é"/\\ 🦩', k=rng.randrange(4)))
        is_ascii = rng.random() < 0.5 and pattern != "^(a$|b)"
        found = re.search(pattern, text, re.ASCII)
        assert fits(json.dumps(text, ensure_ascii=is_ascii)) == bool(found), text


def test_digits_end_where_a_double_or_the_range_does():
    integer, number = as_answer(INTEGER), as_answer({"type": "number"})
    assert integer(str(-(2**63)))
    assert not integer("1" * 20)
    assert as_answer(INTEGER | {"minimum": 0, "maximum": 10**30})("9" * 30)
    for text in ["1.33e50", "133E+48", "-1e-07", "5e-324", "1.7976931348623157e308", "0.1", "-0.0"]:
        assert number(text), text
    for text in ["1" * 20, "0." + "3" * 23, "1e309", "2e308", "1e-1000", "01", "1."]:
        assert not number(text), text
    assert not as_answer({"type": "number", "minimum": 0, "maximum": 1})("0." + "3" * 23)
    assert as_answer({"type": "number", "minimum": 0})("1.5e-7")


@pytest.mark.parametrize("seed", range(30))
def test_a_range_is_kept_exactly(seed):
    rng = random.Random(seed)
    points = [0, 1, 9, 10, 100, 109, 1900, 0.5, 0.005, 0.0901, 1.05, 99.99]
    points += [-point for point in points[1:]]
    low, high = sorted(rng.sample(points, 2))
    is_integer = high - low > 2 and rng.random() < 0.4
    low_word = rng.choice(["minimum", "exclusiveMinimum", "title"])
    high_word = rng.choice(["maximum", "exclusiveMaximum", "default"])
    schema = {"type": "integer" if is_integer else "number", low_word: low, high_word: high}
    fits, low, high = as_answer(schema), Decimal(str(low)), Decimal(str(high))
    near = [
        Decimal(str(p)) + Decimal(d)
        for p in points
        for d in ["0", "1", "-1", ".0001", "-.0001", ".00"]
    ]
    powers = [f"{mantissa}e{power}" for mantissa in (1, 9.9, -1, -5) for power in range(-4, 5)]
    for text in [*map(str, near), *powers]:
        value = Decimal(text)
        is_in = {"minimum": value >= low, "exclusiveMinimum": value > low}.get(low_word, True)
        is_in &= {"maximum": value <= high, "exclusiveMaximum": value < high}.get(high_word, True)
        if "e" in text:
            assert is_in or not fits(text), (schema, text)
        else:
            assert fits(text) == (is_in and not (is_integer and "." in text)), (schema, text)


@pytest.mark.parametrize(("required_count", "count"), [(0, 64), (64, 64), (3, 500), (100, 150)])
def test_objects_of_many_keys(required_count, count):
    keys = [f"k{index}" for index in range(count)]
    required, optional = keys[:required_count], keys[required_count:]
    fits = as_answer(object_of(required, **dict.fromkeys(keys, INTEGER)))

    def fit(keys):
        return fits("{" + ", ".join(f'"{key}": 1' for key in keys) + "}")

    assert fit(optional[::-1] + (required if required_count > 64 else required[::-1]))
    assert fit(keys[1:]) == (not required)
    assert not fit([*keys, keys[0]])
    assert not fit([*keys, "x"])


def test_too_many_keys_are_refused_with_the_limit():
    with pytest.raises(InvalidRequestError, match="the most is 4096"):
        as_answer(object_of(**{f"k{index}": True for index in range(4097)}))


def test_the_cache_of_vocabularies_frees_a_tokenizer():
    tokenizer = byte_level_tokenizer()
    compile_constraint(Constraint(choice=["one"]), tokenizer, 320, [2])
    reference = weakref.ref(tokenizer)
    del tokenizer
    gc.collect()
    assert reference() is None


def string_like(pattern):
    return STRING | {"pattern": pattern}


INT64 = INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}
# A schema that can't be enforced whole, a value that fits it, and one that the rest rules out.
UNENFORCEABLE = [
    (string_like(r"^(?=.*(\d|[)]))(?!x)[a-z0-9]{3}$"), '"ab1"', '"AB1"'),
    (string_like(r"\bred\b"), '"a red b"', '"blue"'),
    (string_like(r"^(a)\1$") | {"maxLength": 2}, '"aa"', '"aaa"'),
    ({"propertyNames": string_like("a"), "additionalProperties": INTEGER}, '{"a": 1}', '{"a": ""}'),
    (
        {"type": "object", "patternProperties": {"^(?!b)": INTEGER}, "additionalProperties": False},
        '{"a": 1}',
        "[]",
    ),
    ({"type": "array", "items": INTEGER, "uniqueItems": True}, "[1, 2]", '[""]'),
    (STRING | {"$ref": "other.json"}, '"a"', "1"),
    (STRING | {"format": "path", "minLength": 1}, '"/a"', '""'),
    (INTEGER | {"multipleOf": 2**40, "minimum": 0}, str(2**41), "-1"),
]


@each_place
@pytest.mark.parametrize(("schema", "good", "bad"), UNENFORCEABLE)
def test_what_cannot_be_enforced_is_passed_over_unless_strict(place, schema, good, bad):
    schema = object_of(pattern=schema, enum=string_like("^(?!b)a$"))
    fits = place(schema)
    assert fits(f'{{"enum": "a", "pattern": {good}}}')
    assert not fits(f'{{"pattern": {bad}}}')
    assert not fits('{"enum": "c"}')
    with pytest.raises(InvalidRequestError):
        grammar(Constraint(json_schema=object_of(a=schema["properties"]["pattern"]), strict=True))


@pytest.mark.parametrize("strict", [False, True])
def test_the_range_of_an_int64_or_a_double_is_enforced(strict):
    double = {"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1e300}
    schema = object_of(n=INT64, x=double, s=STRING | {"maxLength": 2**53})
    fits = grammar(Constraint(json_schema=schema, strict=strict))
    for number in (-(2**63) - 1, -(2**63), 0, 2**63 - 1, 2**63):
        assert fits(f'{{"n": {number}}}') == (-(2**63) <= number < 2**63)
    assert fits('{"x": -1.5e10, "s": ""}')
    assert not fits('{"x": 2e301}')
