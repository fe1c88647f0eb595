"""The KV pool and the context length fit the memory, or start-up says which flag to change."""

import json
import math

import pytest
from safetensors.numpy import load_file

from ropeway.compute.cpu.device import DEVICE
from ropeway.compute.cpu.memory_budget import MemoryBudget
from ropeway.core.errors import ModelLoadError
from ropeway.models.loading import loader
from ropeway.models.loading.sizing import Footprint, count_state_slots, size_pool
from tests.support.random_families import VOCAB_SIZE, edit_json

MIB = 1 << 20
MODEL = Footprint(weight_bytes=500 * MIB, page_bytes=MIB, page_tokens=16, max_positions=8192)


@pytest.mark.parametrize(
    ("memory_mib", "kv_cache_tokens", "max_model_len", "page_count", "context"),
    [
        (65536, None, None, 4096, 8192),  # 4 GiB is plenty,
        (65536, None, 160, 640, 160),  # and so are 64 whole contexts.
        (1024, None, None, 142, 2272),  # Half of what is spare, and the context shrinks to fit,
        (1024, None, 4000, 250, 4000),  # unless a longer one is asked for.
        (65536, 100, None, 7, 112),
        (65536, 100_000, 50, 6250, 50),
    ],
)
def test_sizes(memory_mib, kv_cache_tokens, max_model_len, page_count, context):
    sizes = size_pool(MODEL, memory_mib * MIB, kv_cache_tokens, max_model_len)
    assert sizes == (page_count, context)


@pytest.mark.parametrize(
    ("memory_mib", "kv_cache_tokens", "max_model_len", "message"),
    [
        (1024, 8192, None, "Lower --kv-cache-tokens"),
        (1024, None, 8192, "Lower --max-model-len"),
        (65536, None, 8193, "only 8192 positions"),
        (65536, 64, 65, "holds only 64"),
    ],
)
def test_what_cannot_fit_is_refused(memory_mib, kv_cache_tokens, max_model_len, message):
    with pytest.raises(ModelLoadError, match=message):
        size_pool(MODEL, memory_mib * MIB, kv_cache_tokens, max_model_len)


def test_default_pools_take_from_what_others_claim_only_the_least_that_they_need():
    assert size_pool(MODEL, 65536 * MIB, None, None, claimed_bytes=62536 * MIB) == (1130, 8192)
    assert size_pool(MODEL, 65536 * MIB, None, None, claimed_bytes=65536 * MIB) == (512, 8192)
    recurrent = Footprint(MIB, 0, 16, 8192, cache_group_count=0, state_slot_bytes=MIB)
    assert count_state_slots(recurrent, 65536 * MIB, claimed_bytes=65536 * MIB) == 16


@pytest.mark.parametrize("memory_bytes", [1_400_000_000, 2_000_000_000, 64_000_000_000])
def test_slots_and_pages_fit_beside_the_weights(memory_bytes):
    model = Footprint(10**9, 200_000, 16, 32_768, cache_group_count=3, state_slot_bytes=20_000_000)
    slot_count = count_state_slots(model, memory_bytes)
    page_count, max_model_len = size_pool(model, memory_bytes, None, None)
    assert slot_count >= 1
    assert 3 * max_model_len <= 16 * page_count
    assert slot_count * 20_000_000 + page_count * 200_000 <= model.spare_bytes(memory_bytes)


@pytest.fixture
def huge(copy_of):
    """With the largest vocabulary, its table alone is 1.1 TB of a sparse file."""
    folder, larger = copy_of("qwen3"), {VOCAB_SIZE: 1 << 24, 72: 1 << 15}
    edit_json(folder / "config.json", vocab_size=1 << 24, hidden_size=1 << 15)
    path, header, end = folder / "model.safetensors", {}, 0
    for name, tensor in load_file(path).items():
        shape = [larger.get(size, size) for size in tensor.shape]
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    with path.open("wb") as file:
        text = json.dumps(header).encode()
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    yield folder
    path.unlink()


def test_a_model_larger_than_the_machine_is_refused_with_what_would_help(huge, monkeypatch):
    for memory_gb, options, message in [
        (1500, {"dtype": "float32"}, r"need 2\d{3}\.\d+ GB.* With --dtype bfloat16 .* 1\d{3}\."),
        (800, {}, r"only 800.00 GB .* With --quantize int8 the weights take 5\d\d\."),
        (100, {}, "Even with --quantize int4"),
        (100, {"quantize": "int4"}, r"available\. Choose a smaller model"),
    ]:
        monkeypatch.setattr(DEVICE, "memory", MemoryBudget(lambda gb=memory_gb: gb * 10**9))
        with pytest.raises(ModelLoadError, match=message):
            loader.load_executor(huge, **options)
