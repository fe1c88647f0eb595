"""LongRoPE: a text takes the short factors until it outgrows the original context, of 100 here."""

import random
from dataclasses import replace

import numpy as np
import pytest

from ropeway import Constraint, GenerationRequest, InferenceEngine
from ropeway.engine.pipeline import RequestPipeline
from ropeway.models.loading.loader import load_executor
from ropeway.verify.replay import Expected, Replayer
from tests.support.random_families import reference_logprobs, save_random_model

TEXT = random.Random(0).choices(range(5, 256), k=140)
COMMON = {"logprobs": 0, "prompt_logprobs": 0, "seed": 1, "ignore_eos": True, "max_tokens": 12}
REQUESTS = [
    *(GenerationRequest(prompt_token_ids=TEXT[:n], **COMMON) for n in (94, 130, 10, 100, 101, 88)),
    GenerationRequest(prompt_token_ids=TEXT[:96], n=3, **COMMON),
    GenerationRequest(
        prompt_token_ids=TEXT[:97], constraint=Constraint(regex="a[bc]d{9}"), **COMMON
    ),
]
ALONE = {"max_in_flight": 1, "speculate": "off", "prefix_cache": False}


@pytest.fixture(scope="module")
def phi3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phi3")
    return folder, save_random_model("phi3", folder, sliding_window=None, eos_token_id=2)


def open_engine(phi3, **options):
    return InferenceEngine.from_pretrained(phi3[0], dtype="float32", threads=1, **options)


def bits(engine, requests=REQUESTS):
    results = engine.generate(requests, progress=False)
    return [(result.choices, result.prompt_logprobs) for result in results]


@pytest.fixture(scope="module")
def alone(phi3):
    with open_engine(phi3, **ALONE) as engine:
        return bits(engine)


def test_each_token_is_as_transformers_gives_it_for_the_text_so_far(phi3, alone):
    for request, (choices, scores) in zip(REQUESTS, alone, strict=True):
        prompt, answer = request.prompt_token_ids, choices[-1].token_ids
        expected = list(reference_logprobs(phi3[1], prompt)[range(len(prompt) - 1), prompt[1:]])
        for index, token_id in enumerate(answer):
            expected.append(reference_logprobs(phi3[1], prompt + answer[:index])[-1, token_id])
        found = [token.logprob for token in scores[1:] + choices[-1].logprobs]
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3)


def test_an_answer_starts_alike_whatever_its_limit(phi3, alone):
    with open_engine(phi3, max_model_len=120) as engine:
        [([choice], _)] = bits(engine, [replace(REQUESTS[2], max_tokens=None)])
    assert (choice.logprobs[:12], len(choice.token_ids)) == (alone[2][0][0].logprobs, 110)


@pytest.mark.parametrize(
    "options",
    [{}, {"max_in_flight": 1}, {"kv_cache_tokens": 224, "prefill_token_budget": 7}],
    ids=str,
)
def test_short_and_long_texts_share_no_pages(phi3, alone, options):
    with open_engine(phi3, **options) as engine:
        assert bits(engine) == alone
        assert bits(engine) == alone


def test_with_a_draft_model(phi3, alone):
    with open_engine(phi3, speculate=phi3[0], max_in_flight=1) as engine:
        assert bits(engine) == alone


def test_nor_do_they_on_disk(phi3, alone, tmp_path):
    unscored = [replace(request, prompt_logprobs=None) for request in REQUESTS]
    for index, cached_tokens in [(1, 0), (5, 0), (1, 128), (5, 80)]:
        with open_engine(phi3, state_dir=tmp_path / "state") as engine:
            [result] = engine.generate([unscored[index]], progress=False)
        assert (result.choices, result.usage.cached_tokens) == (alone[index][0], cached_tokens)


def test_a_sequence_that_grows_long(phi3, alone):
    with open_engine(phi3) as engine, engine.open_sequence() as sequence:
        sequence.submit(GenerationRequest(prompt_token_ids=TEXT[:80], max_tokens=0))
        turn = sequence.submit(replace(REQUESTS[1], prompt_token_ids=TEXT[80:130]))
        assert turn.future.result().choices == alone[1][0]


@pytest.mark.parametrize("done", [3, 6, 7, 9])
def test_an_answer_that_another_replica_began(phi3, alone, done):
    [expected] = alone[0][0]
    with open_engine(phi3) as engine:
        handle = engine.backend.adopt(REQUESTS[0], "id", 0, expected.token_ids[:done])
        assert handle.future.result().logprobs[done:] == expected.logprobs[done:]


def test_private_pages_of_both_kinds_are_forgotten(phi3):
    with open_engine(phi3, prefix_cache=False) as engine:
        bits(engine, REQUESTS[6:7])
        assert engine.kv_cache_pool.cached_pages == 0


def test_a_replay_crosses_over_where_generating_does(phi3, alone):
    executor = load_executor(phi3[0], dtype="float32", threads=1)
    pipeline, replayer = RequestPipeline(executor.model), Replayer(executor)
    for request, (choices, scores) in zip(REQUESTS, alone, strict=True):
        expected = [Expected(choice.text, choice.token_ids, 100) for choice in choices]
        result = replayer.replay(pipeline.prepare(request), expected)
        assert (result.choices, result.prompt_logprobs) == (choices, scores)
