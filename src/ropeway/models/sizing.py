"""Decides the KV pool's size and the context length, and refuses what will not fit."""

from dataclasses import dataclass

from ropeway.core.errors import ModelLoadError

_RUNTIME_BYTES = 250_000_000  # Python, the tokenizer and the kernels' working memory.
_ROOMY_POOL_BYTES = 4 << 30
_ROOMY_POOL_CONTEXTS = 64


@dataclass(frozen=True)
class Footprint:
    weight_bytes: int
    page_bytes: int
    page_tokens: int
    max_positions: int


def size_pool(
    model: Footprint, memory_bytes: int, kv_cache_tokens: int | None, max_model_len: int | None
) -> tuple[int, int]:
    """The number of pages, and the longest that a request may be."""
    for name, value in (("kv_cache_tokens", kv_cache_tokens), ("max_model_len", max_model_len)):
        if value is not None and value < 2:
            raise ValueError(f"{name} must be at least 2, not {value}.")
    if max_model_len and max_model_len > model.max_positions:
        raise ModelLoadError(
            f"--max-model-len is {max_model_len}, but the model has only {model.max_positions} "
            "positions."
        )
    spare_pages = (memory_bytes - model.weight_bytes - _RUNTIME_BYTES) // model.page_bytes
    if spare_pages < 1:
        raise ModelLoadError(
            f"The weights need {gigabytes(model.weight_bytes)} and the rest "
            f"{gigabytes(_RUNTIME_BYTES)}, but only {gigabytes(memory_bytes)} of memory is "
            "available. --quantize int8 or int4 makes the weights smaller."
        )

    def pages_for(tokens: int) -> int:
        return -(-tokens // model.page_tokens)

    context_pages = pages_for(max_model_len or model.max_positions)
    if kv_cache_tokens:
        page_count = pages_for(kv_cache_tokens)
    else:
        roomy = min(_ROOMY_POOL_BYTES // model.page_bytes, _ROOMY_POOL_CONTEXTS * context_pages)
        page_count = min(max(roomy, context_pages), spare_pages // 2)
        page_count = max(page_count, context_pages if max_model_len else 1)

    pool_tokens = page_count * model.page_tokens
    if page_count > spare_pages:
        raise ModelLoadError(
            f"A KV cache of {pool_tokens} tokens needs {gigabytes(page_count * model.page_bytes)}, "
            f"but there is room for {spare_pages * model.page_tokens} beside the weights. Lower "
            f"{'--kv-cache-tokens' if kv_cache_tokens else '--max-model-len'}."
        )
    if max_model_len and max_model_len > pool_tokens:
        raise ModelLoadError(
            f"--max-model-len is {max_model_len}, but --kv-cache-tokens holds only {pool_tokens}."
        )
    return page_count, max_model_len or min(model.max_positions, pool_tokens)


def gigabytes(byte_count: int) -> str:
    return f"{byte_count / 1e9:.2f} GB"
