"""Structured output and the sampling controls, on the real model."""

import json
import re
from dataclasses import replace

import pytest

from ropeway import Constraint, GenerationRequest, InferenceEngine, InvalidRequestError
from ropeway.models.loading.loader import load_executor
from ropeway.text.grammar.matcher import GrammarCursor, compile_constraint
from tests.support.tokenizers import sentencepiece_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 12}, "is_alive": {"type": "boolean"}},
    "required": ["name", "is_alive"],
    "additionalProperties": False,
}
PATTERNS = [
    (Constraint(json_schema=PERSON), r'\{(("name": ".*"|"is_alive": (true|false))(, )?){2}\}'),
    (Constraint(json_schema=json.dumps({"enum": [1, "雨"]})), '1|"雨"'),
    (Constraint(regex=r"[0-9]{3}-[0-9]{2}"), r"\d{3}-\d{2}"),
    (Constraint(choice=['a "b"', "🦩"]), 'a "b"|🦩'),
    (Constraint(grammar='start: "x=" /[0-9]/ ("+" | "-")'), r"x=\d[+-]"),
    (Constraint(grammar='root ::= "yes" | "no" [!.]'), "yes|no[!.]"),
    (Constraint(grammar='start: "so it goes" a\na[max_tokens=2]: /[a-e]+/'), "so it goes.*"),
    (Constraint(grammar='start: <[1]> %json {"const": 7}'), r"<\|im_start\|>7"),
]


@pytest.fixture(scope="module")
def engine():
    executor = load_executor(MODEL, threads=2, kv_cache_tokens=2048)
    with InferenceEngine(executor) as engine:
        yield engine
    executor.close()


def ask(text="Who was Ada Lovelace?", **fields):
    fields = {"max_tokens": 40, "temperature": 0} | fields
    return GenerationRequest(messages=[{"role": "user", "content": text}], **fields)


def test_answers_fit_and_are_the_same_alone_and_batched(engine):
    fields = {"temperature": 0.8, "seed": 3, "logprobs": 1, "skip_special_tokens": False}
    requests = [ask(constraint=constraint, **fields) for constraint, _ in PATTERNS]
    batched = engine.generate(requests, progress=False)
    for request, result, (_, pattern) in zip(requests, batched, PATTERNS, strict=True):
        assert re.fullmatch(pattern, result.text), result.text
        assert result.finish_reason == "stop"
        assert engine.submit(replace(request, speculative=False)).result().choices == result.choices


def test_forced_tokens_take_no_tick_and_a_cut_answer_says_length(engine):
    text = "The quick brown fox jumps over the lazy dog"
    request = ask(constraint=Constraint(choice=[text]), speculative=False)
    engine.submit(ask(max_tokens=0)).result()
    ticks = engine.stats.ticks
    whole = engine.submit(request).result()
    assert (whole.text, whole.finish_reason, engine.stats.ticks - ticks) == (text, "stop", 1)
    cut = engine.submit(replace(request, max_tokens=4)).result()
    assert (cut.token_ids, cut.finish_reason) == (whole.token_ids[:4], "length")


@pytest.mark.parametrize(
    "constraint",
    [
        Constraint(),
        Constraint(regex="a", choice=["a"]),
        Constraint(choice=[]),
        Constraint(regex="(a"),
        Constraint(regex="a" * 300_000),
        Constraint(grammar="start: missing"),
        Constraint(grammar="root ::= ("),
        Constraint(grammar='start: a "."\na[stop="e"]: /.*/'),
        Constraint(json_schema="{"),
        Constraint(json_schema={"type": "colour"}, strict=True),
        Constraint(json_schema={"const": {1, 2}}),
        Constraint(json_schema={"type": "integer", "minimum": 3, "maximum": 2}),
    ],
)
def test_a_bad_constraint_is_refused(engine, constraint):
    with pytest.raises(InvalidRequestError) as refusal:
        engine.submit(ask(constraint=constraint))
    assert refusal.value.field == "constraint"


def test_a_number_ends(engine):
    schema = {"properties": {"atoms": {"type": "integer"}}, "required": ["atoms"], "type": "object"}
    [zero] = engine.model.tokenizer.encode("0")
    [one] = engine.model.tokenizer.encode("1")
    request = ask(constraint=Constraint(json_schema=schema), logit_bias={one: 100, zero: -100})
    assert json.loads(engine.submit(request).result().text) == {"atoms": int("1" * 19)}


def test_an_object_of_500_optional_keys_is_followed(engine):
    properties = {f"key_{index}": {"type": "boolean"} for index in range(500)}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    request = ask("Fill in key_0. Answer in JSON.", constraint=Constraint(json_schema=schema))
    assert engine.submit(replace(request, max_tokens=16)).result().text.startswith('{"key_')


def test_forced_text_gains_no_space_from_a_sentencepiece_tokenizer():
    tokenizer = sentencepiece_tokenizer()
    constraint = compile_constraint(Constraint(choice=["one two</s>"]), tokenizer, 320, [2])
    forced = GrammarCursor(constraint, 0).advance([], room=16).token_ids
    assert b"".join(map(tokenizer.visible_bytes, forced)) == b"one two</s>"


def test_bias_penalties_and_min_tokens(engine):
    [word] = engine.model.tokenizer.encode(" rope")
    [eos] = engine.model.generation_defaults.eos_token_ids
    requests = [
        ask(logit_bias={word: 100}, max_tokens=3),
        ask(logit_bias={eos: 100}, min_tokens=5),
        ask(logit_bias={word: 100}, min_tokens=2, stop=["pe", "x"]),
        ask(ignore_eos=True),
        ask(ignore_eos=True, frequency_penalty=-2),
        ask(ignore_eos=True, presence_penalty=-2),
    ]
    biased, held, stopped, plain, *repetitive = engine.generate(requests, progress=False)
    assert biased.text == " rope rope rope"
    assert held.token_ids.index(eos) == 5
    assert (stopped.text, stopped.choices[0].stop_string) == (" rope rope ro", "pe")
    assert all(len(set(each.token_ids)) < len(set(plain.token_ids)) for each in repetitive)


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 0},
        {"n": None},
        {"min_tokens": 41},
        {"min_tokens": 1, "constraint": Constraint(regex="a")},
        {"presence_penalty": float("nan")},
        {"logit_bias": {-1: 1}},
        {"logit_bias": {"7": 1}},
        {"logit_bias": {7: 101}},
        {"add_generation_prompt": True, "continue_final_message": True},
    ],
)
def test_a_bad_control_is_refused_by_name(engine, fields):
    with pytest.raises(InvalidRequestError) as refusal:
        engine.submit(ask(**fields))
    assert refusal.value.field == next(iter(fields))
