"""What a request may say, and how its output ends."""

import math

import numpy as np
import pytest

from ropeway import ContextLengthError, GenerationRequest, InferenceEngine, InvalidRequestError
from ropeway.models.language_model import GenerationDefaults
from tests.support.fake_executor import (
    EOS,
    TOKENIZER,
    VOCAB_SIZE,
    FakeExecutor,
    ScriptedExecutor,
    run_alone,
)
from tests.support.scheduler_rig import prompt
from tests.support.tokenizers import encode_chat, sentencepiece_tokenizer


@pytest.fixture
def engine():
    with InferenceEngine(FakeExecutor(max_model_len=128)) as engine:
        yield engine


def run_script(script, tokenizer=TOKENIZER, prompt="hello", **fields):
    with InferenceEngine(ScriptedExecutor(script, tokenizer)) as engine:
        handle = engine.submit(GenerationRequest(prompt, **fields))
        chunks, result = list(handle), handle.result()
    assert "".join(chunk.text for chunk in chunks) == result.text
    assert [chunk.finish_reason for chunk in chunks if chunk.finish_reason] == [
        result.finish_reason
    ]
    return result


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("prompt_token_ids", []),
        ("prompt_token_ids", [-1]),
        ("prompt_token_ids", [VOCAB_SIZE]),
        ("prompt_token_ids", [1.0]),
        ("prompt_token_ids", [True]),
        ("prompt_token_ids", "12"),
        ("stop_token_ids", [-1]),
        ("stop_token_ids", [VOCAB_SIZE]),
        ("stop_token_ids", 3),
        ("max_tokens", -1),
        ("max_tokens", 1.5),
        ("temperature", -0.1),
        ("temperature", math.nan),
        ("temperature", 1e300),
        ("temperature", "1"),
        ("top_p", 1.5),
        ("top_k", 0.5),
        ("min_p", -1),
        ("repetition_penalty", 0),
        ("seed", 2**70),
        ("stop", ""),
        ("stop", ["a", 1]),
        ("stop", 7),
        ("logprobs", 21),
        ("logprobs", True),
        ("prompt_logprobs", -1),
        ("priority", "high"),
        ("ignore_eos", "no"),
        ("cache_salt", "\ud800"),
        ("messages", [{"role": "user", "content": "and token ids too"}]),
    ],
)
def test_a_bad_field_is_refused_by_name(engine, field, value):
    with pytest.raises(InvalidRequestError, match=field) as caught:
        engine.submit(GenerationRequest(**{"prompt_token_ids": [5], field: value}))
    assert caught.value.field == field


@pytest.mark.parametrize(
    ("field", "value"),
    [("prompt", None), ("prompt", ""), ("prompt", [1]), ("messages", []), ("messages", ["hi"])],
)
def test_an_empty_or_mistyped_input_is_refused_by_name(engine, field, value):
    with pytest.raises(InvalidRequestError) as caught:
        engine.submit(GenerationRequest(**{field: value}))
    assert caught.value.field == field


def test_numpy_numbers_are_numbers(engine):
    request = GenerationRequest(
        prompt_token_ids=list(np.array([5, 6])), max_tokens=np.int64(3), seed=np.int32(0)
    )
    assert engine.submit(request).result().token_ids == run_alone([5, 6], 3)


@pytest.mark.parametrize("max_tokens", [None, 10**6])
def test_the_context_limit_clamps_the_output_and_never_the_prompt(engine, max_tokens):
    def run(length):
        request = GenerationRequest(
            prompt_token_ids=prompt(length), max_tokens=max_tokens, ignore_eos=True
        )
        return engine.submit(request).result()

    assert (len(run(127).token_ids), run(127).finish_reason) == (1, "length")
    for length in (128, 129):
        with pytest.raises(ContextLengthError, match=f"128 tokens.*{length} tokens"):
            run(length)


def test_unset_fields_take_the_models_defaults_and_every_request_gets_a_seed():
    sampling = {"temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1}
    defaults = GenerationDefaults(sampling=sampling, max_tokens=7)
    executor = ScriptedExecutor([5] * 9, generation_defaults=defaults)
    segments = []
    executor.before_step = lambda batch: segments.extend(batch.segments)
    with InferenceEngine(executor) as engine:
        request = GenerationRequest(messages=[{"role": "user", "content": "hello"}], temperature=0)
        prepared = engine.prepare(request)
        assert engine.prepare(prepared) == prepared
        assert engine.prepare(request).seed != prepared.seed
        assert engine.submit(prepared).result().token_ids == [5] * 7
    assert prepared.prompt_token_ids == encode_chat(TOKENIZER, request.messages)
    sampling = segments[-1].sampling
    assert (sampling.temperature, sampling.top_p, sampling.seed) == (0, 0.9, prepared.seed)
    assert segments[-1].history == prepared.prompt_token_ids + [5] * 6


def test_prompt_logprobs_cover_every_token_cold_and_cached(engine):
    request = GenerationRequest(prompt_token_ids=prompt(128), max_tokens=0, prompt_logprobs=2)
    cold = engine.submit(request).result()
    [chunk] = engine.submit(request)
    assert chunk.prompt_logprobs == cold.prompt_logprobs
    assert cold.prompt_logprobs[0] is None
    assert [entry.token_id for entry in cold.prompt_logprobs[1:]] == prompt(128)[1:]
    assert (cold.text, cold.token_ids, cold.finish_reason) == ("", [], "length")


def test_prompt_and_output_get_their_own_number_of_top_logprobs():
    result = run_script([5], prompt="one two", logprobs=1, prompt_logprobs=3)
    assert [len(entry.top) for entry in result.logprobs] == [1, 1]
    assert [len(entry.top) for entry in result.prompt_logprobs[1:]] == [3]


def test_characters_split_over_tokens():
    script = TOKENIZER.encode("a🦩뷁b")
    assert run_script(script).text == "a🦩뷁b"
    assert run_script(script, max_tokens=3).text == "a\ufffd"


def test_the_first_space_is_kept():
    tokenizer = sentencepiece_tokenizer()
    script = tokenizer.encode("blue pink")[1:]
    assert run_script(script, tokenizer, prompt="red green").text == " blue pink"


@pytest.mark.parametrize(
    ("fields", "text", "reason", "token_count"),
    [
        ({}, "one two three four", "stop", 5),
        ({"stop": "wo thr"}, "one t", "stop", 3),
        ({"stop": ["four five"]}, "one two three four", "stop", 5),
        ({"stop": "four five", "max_tokens": 4}, "one two three four", "length", 4),
        ({"stop": "three", "max_tokens": 3}, "one two ", "stop", 3),
        ({"stop_token_ids": TOKENIZER.encode(" three")}, "one two", "stop", 3),
        ({"ignore_eos": True, "max_tokens": 7}, "one two three four", "length", 7),
    ],
)
def test_how_output_ends(fields, text, reason, token_count):
    script = TOKENIZER.encode("one two three four")
    result = run_script(script, **fields)
    assert (result.text, result.finish_reason) == (text, reason)
    assert result.token_ids == [*script, EOS, EOS, EOS][:token_count]
    assert result.usage.total_tokens == 1 + token_count


def test_a_huge_prompt_is_refused_without_counting_all_its_tokens(engine):
    with pytest.raises(ContextLengthError, match="at least"):
        engine.submit(GenerationRequest("hello " * 1_000_000))
