"""Models in one process never count on the same memory."""

import gc
from weakref import WeakSet

import pytest

from ropeway import InferenceEngine, ModelLoadError
from ropeway.compute.cpu import machine
from ropeway.compute.cpu.memory_budget import PROCESS_MEMORY

RUNTIME_BYTES = 250_000_000
SPARE_BYTES = 6_000_000


@pytest.fixture
def model(saved_model, tmp_path, monkeypatch):
    """A tiny one, in a container that has a few megabytes to spare."""
    folder = saved_model("qwen3")[0]
    (tmp_path / "memory.max").write_text(f"{RUNTIME_BYTES + SPARE_BYTES}\n")
    monkeypatch.setattr(machine, "_control_groups", lambda *_: [tmp_path])
    monkeypatch.setattr(PROCESS_MEMORY, "_reservations", WeakSet())  # Not other tests' models.
    return folder


def pool_bytes(*executors):
    return sum(executor.page_memory.nbytes for executor in executors)


def pool_tokens(engine):
    return engine.kv_cache_pool.total_pages * engine.kv_cache_pool.page_tokens


def test_each_engine_sizes_its_pool_to_what_the_others_leave(model):
    with (
        InferenceEngine.from_pretrained(model) as first,
        InferenceEngine.from_pretrained(model) as second,
        InferenceEngine.from_pretrained(model) as third,
    ):
        assert pool_tokens(first) > pool_tokens(second) > pool_tokens(third)
        assert pool_bytes(first._executor, second._executor, third._executor) < SPARE_BYTES


@pytest.mark.parametrize("closes", [True, False], ids=["closed", "dropped"])
def test_an_engine_that_is_gone_gives_its_part_back(model, closes):
    first = InferenceEngine.from_pretrained(model)
    tokens = pool_tokens(first)
    with pytest.raises(ModelLoadError, match="Other models in this process have reserved"):
        InferenceEngine.from_pretrained(model, kv_cache_tokens=tokens * 3 // 2)
    if closes:
        first.close()
    else:
        del first
        gc.collect()
    InferenceEngine.from_pretrained(model, kv_cache_tokens=tokens * 3 // 2).close()


def test_a_draft_model_is_counted_when_the_pool_is_sized(model):
    with InferenceEngine.from_pretrained(model) as alone:
        tokens = pool_tokens(alone)
    with InferenceEngine.from_pretrained(model, speculate=model) as engine:
        assert tokens // 4 < pool_tokens(engine) <= tokens // 2
    with pytest.raises(ModelLoadError, match="Lower --kv-cache-tokens"):
        InferenceEngine.from_pretrained(model, speculate=model, kv_cache_tokens=tokens * 3 // 2)
