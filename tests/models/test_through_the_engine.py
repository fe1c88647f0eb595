"""Same request, same bits, for the models whose caches are windowed, recurrent or both."""

import random
from dataclasses import replace

import pytest

from ropeway import GenerationRequest, InferenceEngine, Priority
from ropeway.engine.speculation.speculator import Speculator
from ropeway.models.loading.loader import load_executor

TEXT = random.Random(0).choices(range(5, 256), k=200)
COMMON = {"max_tokens": 40, "logprobs": 2, "temperature": 1}
REQUESTS = [
    GenerationRequest(prompt_token_ids=TEXT, seed=1, **COMMON),
    GenerationRequest(prompt_token_ids=TEXT[:90] + TEXT[:30], seed=2, n=3, **COMMON),
    GenerationRequest(prompt_token_ids=TEXT[:70], seed=3, prompt_logprobs=1, **COMMON),
    GenerationRequest(prompt_token_ids=[7, 8, 9] * 9, seed=4, top_k=2, **COMMON),
]
CASES = ["gemma3_text", "phi3", "qwen3_5_text", "lfm2-no-attention", "granitemoehybrid"]


def bits(results):
    return [(result.choices, result.prompt_logprobs) for result in results]


def run(engine, requests=REQUESTS):
    return engine.generate(requests, progress=False)


@pytest.fixture(scope="module", params=[*CASES, "gemma3_text+int8"])
def case(request):
    return request.param.partition("+")


@pytest.fixture(scope="module")
def folder(case, saved_model):
    return saved_model(case[0])[0]


@pytest.fixture(scope="module")
def cache(case):
    return {"kv_cache_dtype": case[2] or None}


@pytest.fixture(scope="module")
def executor(folder, cache):
    return load_executor(folder, kv_cache_tokens=1024, **cache)


@pytest.fixture(scope="module")
def alone(executor):
    options = {"speculate": "off", "prefill_token_budget": 0, "prefix_cache": False}
    with InferenceEngine(executor, 1, **options) as engine:
        return bits(run(engine))


@pytest.mark.parametrize("budget", [None, 7])
def test_batched_chunked_cold_and_cached(executor, alone, budget):
    with InferenceEngine(executor, prefill_token_budget=budget) as engine:
        assert bits(run(engine)) == alone
        cached = run(engine)
    assert bits(cached) == alone
    assert cached[0].usage.cached_tokens >= 176


def test_the_next_turn_does_not_compute_the_conversation_again(executor, alone):
    tokens = TEXT + alone[0][0][0].token_ids + TEXT[:9]
    turn = replace(REQUESTS[0], prompt_token_ids=tokens)
    with InferenceEngine(executor, prefix_cache=False) as engine:
        cold = run(engine, [turn])
    with InferenceEngine(executor) as engine:
        run(engine, REQUESTS[:1])
        warm = run(engine, [turn])
    assert (bits(warm), warm[0].usage.cached_tokens) == (bits(cold), 224)


def test_in_a_pool_too_small_for_all(folder, cache, alone):
    with InferenceEngine.from_pretrained(folder, threads=1, kv_cache_tokens=256, **cache) as engine:
        assert bits(run(engine)) == alone


def test_preempted_and_after_failed_steps(executor, alone, monkeypatch):
    urgent = GenerationRequest(prompt_token_ids=[5], max_tokens=1, priority=Priority.CRITICAL)
    failures = []
    with InferenceEngine(executor, 2) as engine:

        def troubled_step(batch, step=executor.step):
            result = step(batch)
            if batch.segments and engine.stats.ticks % 9 == 0:
                engine.submit(urgent)
            if len(batch.segments) > 1 and engine.stats.ticks % 13 == 0:
                failures.append(MemoryError())
                raise failures[-1]
            return result

        monkeypatch.setattr(executor, "step", troubled_step)
        assert bits(run(engine)) == alone
        assert engine.stats.preemptions > len(failures) > 0


def test_resumed_from_disk_by_another_executor(folder, cache, executor, alone, tmp_path):
    with InferenceEngine(executor, state_dir=tmp_path / "state") as engine:
        run(engine)
    with InferenceEngine.from_pretrained(folder, state_dir=tmp_path / "state", **cache) as engine:
        resumed = run(engine, REQUESTS[:1])
    assert bits(resumed) == alone[:1]
    assert resumed[0].usage.cached_tokens >= 176


def test_pages_on_disk_serve_no_other_cache_format(saved_model, tmp_path):
    folder, _ = saved_model("llama")
    results = []
    for name in ("int8", "bfloat16"):
        options = {"kv_cache_dtype": name, "kv_cache_tokens": 256, "state_dir": tmp_path}
        with InferenceEngine.from_pretrained(folder, **options) as engine:
            results += run(engine, REQUESTS[:1])
    assert results[1].usage.cached_tokens == 0
    assert bits(results[:1]) != bits(results[1:])


def test_with_a_draft_model(folder, cache, executor, alone, saved_model):
    draft = saved_model("llama")[0] if executor.state_slot_count else folder
    with InferenceEngine.from_pretrained(
        folder, speculate=draft, max_in_flight=1, **cache
    ) as engine:
        assert bits(run(engine, REQUESTS[3:])) == alone[3:]


def assert_wrong_guesses_change_nothing(executor, alone, monkeypatch):
    answer = TEXT + alone[0][0][0].token_ids

    def fill(self, openings, *counts):
        for req, draft in openings:
            known = len(req.work.token_ids)
            guesses = enumerate(answer[known : known + draft.room], known)
            draft.token_ids = [each if at % 7 else each ^ 1 for at, each in guesses]
            draft.chances = [1] * len(draft.token_ids)

    monkeypatch.setattr(Speculator, "fill", fill)
    with InferenceEngine(executor) as engine:
        for _ in range(2):
            assert bits(run(engine, REQUESTS[:1])) == alone[:1]
        assert engine.stats.drafted_tokens > engine.stats.accepted_tokens > 50


def test_with_guesses_that_go_wrong_midway(executor, alone, monkeypatch):
    assert_wrong_guesses_change_nothing(executor, alone, monkeypatch)


@pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss", "lfm2_moe", "qwen3_5_moe_text"])
def test_wrong_guesses_in_the_other_families(saved_model, family, monkeypatch):
    executor = load_executor(saved_model(family)[0], kv_cache_tokens=512)
    with InferenceEngine(executor, 1, speculate="off", prefix_cache=False) as engine:
        alone = bits(run(engine, REQUESTS[:1]))
    assert_wrong_guesses_change_nothing(executor, alone, monkeypatch)
