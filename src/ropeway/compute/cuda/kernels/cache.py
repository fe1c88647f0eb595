"""Norms and rotates query and key heads, and writes keys and values to their pages."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from ropeway.compute.cuda.kernels.launch import launch
from ropeway.compute.cuda.kernels.records import PAGE_TOKENS, POSITION, ROW_WORDS, TABLE
from ropeway.compute.cuda.kernels.rows import DeviceNorm
from ropeway.compute.program import Attention


@dataclass(frozen=True)
class LayerCache:
    pages: torch.Tensor
    """A row for each page. A layer's part is [KV head, keys or values, token, dimension]."""
    offset: int
    group: int
    group_count: int

    def arguments(self) -> tuple[torch.Tensor, int]:
        return self.pages[:, self.offset :], self.group

    def constants(self, op: Attention) -> dict[str, int]:
        return {
            "PAGE_VALUES": self.pages.shape[1],
            "GROUP_COUNT": self.group_count,
            "HEADS": op.head_count,
            "KV_HEADS": op.kv_head_count,
            "DIM": op.head_dim,
            "DIM_BLOCK": max(16, triton.next_power_of_2(op.head_dim)),
        }


def store_heads(
    op: Attention,
    norms: tuple[DeviceNorm, DeviceNorm] | None,
    cache: LayerCache,
    words: torch.Tensor,
    rows: torch.Tensor,
    heads: torch.Tensor,
    angles: torch.Tensor | None,
    queries: torch.Tensor,
) -> None:
    gains = [norm.gains for norm in norms] if norms else [None, None]
    launch(
        _store_heads,
        (len(rows),),
        *(words, rows, heads, angles, queries, *gains, float(norms[0].epsilon) if norms else 0.0),
        *cache.arguments(),
        **cache.constants(op),
        ROTATED=op.angles.width if op.angles else 0,
        HEAD_BLOCK=triton.next_power_of_2(op.head_count),
        KV_BLOCK=triton.next_power_of_2(op.kv_head_count),
        num_warps=8,
    )


@triton.jit(do_not_specialize=["group"])
def _store_heads(
    words: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    angles: tl.tensor,
    queries: tl.tensor,
    query_gains: tl.tensor,
    key_gains: tl.tensor,
    epsilon: tl.tensor,
    pages: tl.tensor,
    group: tl.tensor,
    PAGE_VALUES: tl.constexpr,
    GROUP_COUNT: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    ROTATED: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    KV_BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    table = tl.load(rows + row * ROW_WORDS + TABLE)
    if table < 0:  # Padding.
        return
    position = tl.load(rows + row * ROW_WORDS + POSITION)
    page = tl.load(words + table + position // PAGE_TOKENS * GROUP_COUNT + group)
    heads += row * (HEADS + 2 * KV_HEADS) * DIM
    dims = tl.arange(0, DIM_BLOCK)[None, :]

    head = tl.arange(0, HEAD_BLOCK)[:, None]
    inside = (head < HEADS) & (dims < DIM)
    values = _prepare(heads + head * DIM, dims, inside, query_gains, epsilon, angles, DIM, ROTATED)
    tl.store(queries + (row * HEADS + head) * DIM + dims, values, inside)

    kv_head = tl.arange(0, KV_BLOCK)[:, None]
    kv_inside = (kv_head < KV_HEADS) & (dims < DIM)
    sources = heads + (HEADS + kv_head) * DIM
    places = pages + page.to(tl.int64) * PAGE_VALUES
    places += (2 * kv_head * PAGE_TOKENS + position % PAGE_TOKENS) * DIM + dims
    keys = _prepare(sources, dims, kv_inside, key_gains, epsilon, angles, DIM, ROTATED)
    tl.store(places, keys, kv_inside)
    tl.store(
        places + PAGE_TOKENS * DIM, tl.load(sources + KV_HEADS * DIM + dims, kv_inside), kv_inside
    )


@triton.jit
def _prepare(
    heads: tl.tensor,
    dims: tl.tensor,
    inside: tl.tensor,
    gains: tl.tensor,
    epsilon: tl.tensor,
    angles: tl.tensor,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
) -> tl.tensor:
    is_low, is_rotated = dims < ROTATED // 2, dims < ROTATED
    other_dims = tl.where(is_low, dims + ROTATED // 2, dims - ROTATED // 2)
    values = tl.load(heads + dims, inside, 0.0).to(tl.float32)
    others = tl.load(heads + other_dims, inside & is_rotated, 0.0).to(tl.float32)
    if gains is not None:
        factors = tl.rsqrt(tl.sum(values * values, 1) / DIM + epsilon)[:, None]
        values = values * factors * tl.load(gains + dims, dims < DIM, 0.0)
        others = others * factors * tl.load(gains + other_dims, is_rotated, 0.0)
    if angles is not None:
        places = angles + tl.program_id(0) * ROTATED + tl.minimum(dims, other_dims)
        cosines = tl.load(places, is_rotated, 1.0)
        sines = tl.load(places + ROTATED // 2, is_rotated, 0.0)
        values = values * cosines + tl.where(is_low, -others, others) * sines
    return values
