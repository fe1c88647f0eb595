"""Models in one process divide its memory."""

import gc
from contextlib import ExitStack

import pytest

from ropeway import InferenceEngine, ModelLoadError
from ropeway.compute.cpu import machine
from ropeway.compute.cpu.device import DEVICE
from ropeway.compute.cpu.memory_budget import MemoryBudget

RUNTIME_BYTES = 250_000_000
SPARE_BYTES = 6_000_000


@pytest.fixture
def model(saved_model, tmp_path, monkeypatch):
    """A tiny one, in a container that has a few megabytes to spare."""
    folder = saved_model("qwen3")[0]
    (tmp_path / "memory.max").write_text(f"{RUNTIME_BYTES + SPARE_BYTES}\n")
    monkeypatch.setattr(machine, "_control_groups", lambda *_: [tmp_path])
    monkeypatch.setattr(DEVICE, "memory", MemoryBudget())  # Not other tests' models.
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


def test_default_pools_never_get_an_engine_refused_or_shorten_its_context(model, caplog):
    with ExitStack() as stack:
        engines = [stack.enter_context(InferenceEngine.from_pretrained(model)) for _ in range(6)]
        assert len({engine.model.max_model_len for engine in engines}) == 1
        assert "would not fit if all were full" in caplog.text
        InferenceEngine.from_pretrained(model, kv_cache_tokens=256).close()


@pytest.mark.parametrize("closes", [True, False], ids=["closed", "dropped"])
def test_an_engine_that_is_gone_gives_its_part_back(model, closes):
    with InferenceEngine.from_pretrained(model) as alone:
        tokens = pool_tokens(alone)
    first = InferenceEngine.from_pretrained(model, kv_cache_tokens=tokens)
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
