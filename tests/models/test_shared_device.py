"""Engines in one process share its threads."""

import subprocess
import sys
import threading

import pytest

from ropeway import GenerationRequest, InferenceEngine
from ropeway.compute.cpu import turns
from ropeway.compute.cpu.device import DEVICE
from ropeway.compute.cpu.machine import default_thread_count

THREADS = default_thread_count() + 3  # All the cores, and a count that no other test's pool has.
REQUEST = GenerationRequest(
    prompt_token_ids=range(9), max_tokens=20, ignore_eos=True, seed=1, logprobs=0
)


@pytest.fixture
def load(saved_model):
    def load(**options):
        options = {"threads": THREADS, "kv_cache_tokens": 256} | options
        engines.append(InferenceEngine.from_pretrained(saved_model("qwen3")[0], **options))
        return engines[-1]

    engines = []
    yield load
    for engine in engines:
        engine.close()


def bits(handle):
    result = handle.result(timeout=60)
    return result.token_ids, result.logprobs


def pool_count():
    return sum(pool.cpu.thread_count == THREADS for pool in DEVICE._pools.values())


def test_engines_and_drafts_share_one_pool_and_keep_their_bits(load, saved_model, monkeypatch):
    monkeypatch.setattr(turns, "LONGEST_TURN_S", 60)  # However loaded the machine is.
    first = load()
    alone = bits(first.submit(REQUEST))
    second = load(speculate=saved_model("qwen3")[0])
    handles = [engine.submit(REQUEST) for engine in (first, second) * 2]
    assert [bits(handle) for handle in handles] == [alone] * 4
    assert pool_count() == 1
    first.close()
    assert bits(second.submit(REQUEST)) == alone
    second.close()
    assert pool_count() == 0


def test_each_engine_gets_the_threads_that_it_asks_for(load):
    engines = load(), load(threads=1)
    assert [e._executor._binding.pool.cpu.thread_count for e in engines] == [THREADS, 1]


def test_an_engine_that_is_stuck_with_the_pool_does_not_hang_another(load, monkeypatch):
    monkeypatch.setattr(turns, "LONGEST_TURN_S", 0.05)
    stuck, other = load(), load()
    expected = bits(other.submit(REQUEST))
    binding, entered, freed = stuck._executor._binding, threading.Event(), threading.Event()

    class Hanging:
        def run(self, segments):
            entered.set()
            freed.wait()
            return binding.runner.run(segments)

    stuck._executor._binding = binding._replace(runner=Hanging())
    held = stuck.submit(REQUEST)
    try:
        assert entered.wait(60)
        assert bits(other.submit(REQUEST)) == expected
        assert other._executor._binding.pool is not binding.pool
    finally:
        freed.set()
    assert bits(held) == expected
    assert bits(other.submit(REQUEST)) == expected
    assert other._executor._binding.pool is binding.pool


FORKING = """
import os, signal, sys
from ropeway import GenerationRequest, InferenceEngine, Priority
from ropeway.compute.cpu import turns

def answer(engine):
    request = GenerationRequest(prompt_token_ids=[1, 2], max_tokens=4, temperature=0)
    return engine.submit(request).result().token_ids

turns.LONGEST_TURN_S = 1000
parent = InferenceEngine.from_pretrained(sys.argv[1], threads=int(sys.argv[2]))
expected = answer(parent)
with parent._executor.turn(Priority.CRITICAL):
    if os.fork() == 0:
        signal.alarm(60)
        child = InferenceEngine.from_pretrained(sys.argv[1], threads=int(sys.argv[2]))
        is_own = child._executor._binding.pool is not parent._executor._binding.pool
        os._exit(not (is_own and answer(child) == expected))
assert os.wait()[1] == 0 and answer(parent) == expected
"""


def test_a_forked_child_inherits_neither_the_pool_nor_the_turn(saved_model):
    command = [sys.executable, "-c", FORKING, saved_model("qwen3")[0], str(THREADS)]
    subprocess.run(command, check=True, timeout=120)
