"""The KV pool and the context length fit the memory, or start-up says which flag to change."""

import pytest

from ropeway.core.errors import ModelLoadError
from ropeway.models.sizing import Footprint, size_pool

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
        (600, None, None, "only 0.63 GB of memory is available. --quantize"),
        (1024, 8192, None, "Lower --kv-cache-tokens"),
        (1024, None, 8192, "Lower --max-model-len"),
        (65536, None, 8193, "only 8192 positions"),
        (65536, 64, 65, "holds only 64"),
    ],
)
def test_what_cannot_fit_is_refused(memory_mib, kv_cache_tokens, max_model_len, message):
    with pytest.raises(ModelLoadError, match=message):
        size_pool(MODEL, memory_mib * MIB, kv_cache_tokens, max_model_len)


@pytest.mark.parametrize(("kv_cache_tokens", "max_model_len"), [(0, None), (None, -1)])
def test_sizes_too_small_for_a_token_and_its_answer(kv_cache_tokens, max_model_len):
    with pytest.raises(ValueError, match="at least 2"):
        size_pool(MODEL, 65536 * MIB, kv_cache_tokens, max_model_len)
