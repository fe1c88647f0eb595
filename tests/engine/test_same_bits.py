"""Same request, same bits: the real model's tokens and logprobs, compared exactly."""

from dataclasses import replace
from pathlib import Path

import pytest

from ropeway import Constraint, GenerationRequest, InferenceEngine, Priority
from ropeway.models.loading.loader import load_executor

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = (Path(__file__).parents[1] / "data" / "prose.txt").read_text(encoding="utf-8")
COMMON = {"max_tokens": 20, "ignore_eos": True, "logprobs": 3}
REQUESTS = [
    GenerationRequest(PROSE[:400], temperature=0, **COMMON),
    GenerationRequest(PROSE[:250], temperature=1, seed=7, **COMMON),
    GenerationRequest(PROSE[500:700], temperature=0.8, top_p=0.9, top_k=40, seed=0, **COMMON),
    GenerationRequest(PROSE[:200], min_p=0.05, seed=7, prompt_logprobs=2, **COMMON),
    GenerationRequest(
        messages=[{"role": "user", "content": "Name a fruit."}],
        temperature=0,
        repetition_penalty=1.3,
        **COMMON,
    ),
]


@pytest.fixture(scope="module")
def executor():
    executor = load_executor(MODEL, threads=2, kv_cache_tokens=1024)
    yield executor
    executor.close()


@pytest.fixture(scope="module")
def alone(executor):
    with InferenceEngine(
        executor, 1, speculate="off", prefill_token_budget=0, prefix_cache=False
    ) as engine:
        return bits(engine.generate(REQUESTS, progress=False))


def bits(results):
    return [(r.token_ids, r.text, r.logprobs, r.prompt_logprobs) for r in results]


@pytest.mark.parametrize("budget", [0, 3, 17, 64])
def test_batched_at_any_chunk_size(executor, alone, budget):
    with InferenceEngine(executor, prefill_token_budget=budget, prefix_cache=False) as engine:
        assert bits(engine.generate(REQUESTS, progress=False)) == alone


def test_cold_and_cached(executor, alone):
    with InferenceEngine(executor) as engine:
        assert bits(engine.generate(REQUESTS, progress=False)) == alone
        cached = engine.generate(REQUESTS, progress=False)
    assert bits(cached) == alone
    assert cached[0].usage.cached_tokens >= 64


def test_on_one_thread_in_a_pool_too_small_for_all(alone):
    with InferenceEngine.from_pretrained(MODEL, threads=1, kv_cache_tokens=160) as engine:
        assert bits(engine.generate(REQUESTS, progress=False)) == alone


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_preempted(executor, alone, prefix_cache, monkeypatch):
    urgent = GenerationRequest("Now", max_tokens=1, priority=Priority.CRITICAL)
    # A budget that follows the machine's speed might never get a prompt through in time.
    options = {"prefix_cache": prefix_cache, "prefill_token_budget": 32}
    with InferenceEngine(executor, 1, **options) as engine:

        def interrupting_step(batch, step=executor.step):
            if engine.stats.ticks % 24 in (0, 3):  # Mostly while decoding, and then in mid-prompt.
                engine.submit(urgent)
            return step(batch)

        monkeypatch.setattr(executor, "step", interrupting_step)
        assert bits(engine.generate(REQUESTS, progress=False)) == alone
        assert engine.stats.preemptions >= len(REQUESTS)


def test_odd_numbers_give_valid_answers_and_leave_others_unchanged(executor, alone):
    odd_fields = [{"temperature": 1e-40}, {"top_p": 1e-12}, {"top_p": 0}, {"min_p": 1}]
    odd = [replace(REQUESTS[0], **{"temperature": 1} | fields) for fields in odd_fields]
    wild = replace(REQUESTS[0], temperature=1e38, top_k=10**30, seed=-1)
    with InferenceEngine(executor) as engine:
        healthy, *as_greedy, hot = engine.generate([REQUESTS[1], *odd, wild], progress=False)
    assert bits([healthy]) == [alone[1]]
    assert bits(as_greedy) == [alone[0]] * len(odd)
    assert len(hot.token_ids) == 20


@pytest.mark.parametrize("drafter", ["ngram", MODEL])
def test_with_speculation(executor, drafter):
    repeat = GenerationRequest("red green blue, " * 6, temperature=0, **COMMON)
    requests = [
        repeat,
        replace(repeat, temperature=0.9, seed=5, frequency_penalty=0.2, repetition_penalty=1.05),
        replace(repeat, prompt=repeat.prompt + "red", stop="blue, red green blue, red"),
        replace(repeat, constraint=Constraint(regex="(red|green|blue,| ){6}and that is all")),
    ]
    with InferenceEngine(executor, speculate="off") as engine:
        plain = bits(engine.generate(requests, progress=False))
    speculate = drafter if drafter == "ngram" else load_executor(drafter, kv_cache_tokens=1024)
    with InferenceEngine(executor, 2, speculate=speculate) as engine:
        assert bits(engine.generate(requests, progress=False)) == plain
        assert engine.stats.accepted_tokens > 0


def test_seeds_differ(executor, alone):
    with InferenceEngine(executor) as engine:
        assert engine.submit(replace(REQUESTS[1], seed=8)).result().token_ids != alone[1][0]
