"""Sizes the KV pool, the state pool and the context, and refuses what will not fit."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from ropeway.core.errors import ModelLoadError

_RUNTIME_BYTES = 250_000_000  # Python, the tokenizer and the kernels' working memory.
_ROOMY_STATE_BYTES = 4 << 30
_ROOMY_STATE_SLOTS = 1024
_LEAST_STATE_SLOTS = 16  # A default batch.


class MemoryShortageError(ModelLoadError):
    """The weights or a pool need more memory than is free."""


class PoolDefault(NamedTuple):
    """Bounds on a KV pool whose size was not given."""

    spare_share: float
    most_bytes: float
    most_contexts: int


_ON_THE_CPU = PoolDefault(0.5, 4 << 30, 64)


@dataclass(frozen=True)
class Footprint:
    weight_bytes: int
    page_bytes: int
    page_tokens: int
    max_positions: int
    cache_group_count: int = 1
    state_slot_bytes: int = 0

    def spare_bytes(self, memory_bytes: int) -> int:
        """What is left for the pools."""
        return memory_bytes - self.weight_bytes - _RUNTIME_BYTES

    def total_bytes(self, page_count: int, slot_count: int) -> int:
        """With both pools full."""
        return self.weight_bytes + page_count * self.page_bytes + slot_count * self.state_slot_bytes

    def with_draft(self, draft: Self) -> Self:
        """Of this model and a draft model, whose pool holds as many tokens."""
        draft_row_bytes = draft.page_bytes * draft.cache_group_count
        return replace(
            self,
            weight_bytes=self.weight_bytes + draft.weight_bytes,
            page_bytes=self.page_bytes + -(-draft_row_bytes // max(1, self.cache_group_count)),
        )

    def describe_pools(self, page_count: int, slot_count: int) -> str:
        tokens = page_count // max(1, self.cache_group_count) * self.page_tokens
        pools = [
            (f"KV cache of {tokens} tokens", page_count * self.page_bytes),
            (f"{slot_count} state slots", slot_count * self.state_slot_bytes),
        ]
        return ", ".join(f"{name} (up to {gigabytes(size)})" for name, size in pools if size)


def require_room(model: Footprint, memory_bytes: int, remedies: Iterable[tuple[str, int]]) -> None:
    """For the weights and one short request. `remedies` are flags, each with the bytes of weights
    that it would leave, the largest first."""
    rest_bytes = (
        _RUNTIME_BYTES + model.page_bytes * model.cache_group_count + model.state_slot_bytes
    )
    if model.weight_bytes + rest_bytes <= memory_bytes:
        return
    advice = "Choose a smaller model, or a smaller quant of it."
    for flag, weight_bytes in remedies:
        if weight_bytes + rest_bytes <= memory_bytes:
            advice = f"With {flag} the weights take {gigabytes(weight_bytes)}, which fits."
            break
        advice = f"Even with {flag} they take {gigabytes(weight_bytes)}: choose a smaller model."
    raise MemoryShortageError(
        f"The weights need {gigabytes(model.weight_bytes)} and the rest {gigabytes(rest_bytes)}, "
        f"but only {gigabytes(memory_bytes)} of memory is available. {advice}"
    )


def count_state_slots(model: Footprint, memory_bytes: int, claimed_bytes: int = 0) -> int:
    """Slots serve running requests and snapshots, and get up to a quarter of what is spare."""
    if not model.state_slot_bytes:
        return 0

    def slots_in(byte_count: int) -> int:
        return min(_ROOMY_STATE_BYTES, model.spare_bytes(byte_count) // 4) // model.state_slot_bytes

    least = max(1, min(_LEAST_STATE_SLOTS, slots_in(memory_bytes)))
    return max(least, min(_ROOMY_STATE_SLOTS, slots_in(memory_bytes - claimed_bytes)))


def size_pool(
    model: Footprint,
    memory_bytes: int,
    kv_cache_tokens: int | None,
    max_model_len: int | None,
    default: PoolDefault = _ON_THE_CPU,
    claimed_bytes: int = 0,
) -> tuple[int, int]:
    """The number of pages, and the longest that a request may be.

    Tokens are counted as if every cache group kept them, so windows only ever leave pages over.
    Other models' default pools may grow into `claimed_bytes` of the memory. A default pool takes
    from those only to hold one context.
    """
    if max_model_len and max_model_len > model.max_positions:
        raise ModelLoadError(
            f"--max-model-len is {max_model_len}, but the model has only {model.max_positions} "
            "positions."
        )
    state_bytes = count_state_slots(model, memory_bytes, claimed_bytes) * model.state_slot_bytes
    spare_bytes = model.spare_bytes(memory_bytes) - state_bytes
    if not model.cache_group_count:
        return 0, max_model_len or model.max_positions
    page_bytes = model.page_bytes * model.cache_group_count  # From here on, a page of each group.
    spare_pages = spare_bytes // page_bytes

    def pages_for(tokens: int) -> int:
        return -(-tokens // model.page_tokens)

    context_pages = pages_for(max_model_len or model.max_positions)
    if kv_cache_tokens:
        page_count = pages_for(kv_cache_tokens)
    else:
        roomy = int(min(default.most_bytes / page_bytes, default.most_contexts * context_pages))
        roomy = min(roomy, int((spare_bytes - claimed_bytes) // page_bytes * default.spare_share))
        page_count = min(max(roomy, context_pages), int(spare_pages * default.spare_share))
        page_count = max(page_count, context_pages if max_model_len else 1)

    pool_tokens = page_count * model.page_tokens
    if page_count > spare_pages:
        raise MemoryShortageError(
            f"A KV cache of {pool_tokens} tokens needs {gigabytes(page_count * page_bytes)}, "
            f"but there is room for {spare_pages * model.page_tokens} beside the weights. Lower "
            f"{'--kv-cache-tokens' if kv_cache_tokens else '--max-model-len'}."
        )
    if max_model_len and max_model_len > pool_tokens:
        raise ModelLoadError(
            f"--max-model-len is {max_model_len}, but --kv-cache-tokens holds only {pool_tokens}."
        )
    return page_count * model.cache_group_count, max_model_len or min(
        model.max_positions, pool_tokens
    )


def gigabytes(byte_count: int) -> str:
    return f"{byte_count / 1e9:.2f} GB"
