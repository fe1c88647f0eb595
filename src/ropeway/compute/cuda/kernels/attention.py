"""Causal attention over paged keys and values.

Keys are cut into splits by absolute position. Each split is finished alone, and the splits are
merged in order. In decode they run side by side and meet in memory; in prefill one program walks
them all. Both use tiles of one shape, and a key that a query may not see weighs exactly zero, so
both give the same bits.
"""

import math

import torch
import triton
import triton.language as tl

from ropeway.compute.cuda import layout
from ropeway.compute.cuda.kernels.cache import LayerCache
from ropeway.compute.cuda.kernels.launch import launch
from ropeway.compute.cuda.kernels.records import (
    FIRST_PARTIAL,
    FIRST_QUERY,
    FIRST_ROW,
    PAGE_TOKENS,
    POSITION,
    QUERY_END,
    ROW_WORDS,
    SPLIT_KEYS,
    TABLE,
    TILE_WORDS,
)
from ropeway.compute.program import Attention

_NO_WINDOW = 1 << 30
_ENOUGH_PROGRAMS, _MAX_LANES = 512, 32
_LOWEST_PEAK = tl.constexpr(-1e30)  # Finite, so that no difference of two peaks is NaN.
_PARTIAL_EXTRA = tl.constexpr(16)  # The peak and the sum, and room to keep the next aligned.


def partial_floats(op: Attention) -> int:
    return layout.MAX_PARTIALS * op.head_count * (op.head_dim + int(_PARTIAL_EXTRA.value))


def attend(
    op: Attention,
    cache: LayerCache,
    words: torch.Tensor,
    rows: torch.Tensor,
    tiles: torch.Tensor,
    queries: torch.Tensor,
    partials: torch.Tensor | None,
    output: torch.Tensor,
) -> None:
    """Start attention. With `partials`, each tile is one row, and its splits run side by side."""
    sizes, window = cache.constants(op), op.window or _NO_WINDOW
    head_bytes = sizes["DIM_BLOCK"] * queries.element_size()
    grid = len(tiles), op.kv_head_count
    lanes = 1 if partials is None else min(_MAX_LANES, -(-_ENOUGH_PROGRAMS // math.prod(grid)))
    launch(
        _attend,
        (*grid, lanes),
        *(words, rows, tiles, queries, partials, output, op.scale * math.log2(math.e)),
        *cache.arguments(),
        **sizes,
        WINDOW=window,
        QUERIES=layout.TILE_QUERIES,
        KEYS=64 if head_bytes <= 256 else 32 if head_bytes <= 512 else 16,
        num_warps=8 if head_bytes > 256 else 4,
        num_stages=2 if queries.element_size() == 2 else 1,
    )
    if partials is not None:
        shape = {name: sizes[name] for name in ("HEADS", "DIM", "DIM_BLOCK")}
        arguments = rows, tiles, partials, output
        launch(
            _merge_splits,
            (len(tiles), op.head_count),
            *arguments,
            **shape,
            WINDOW=window,
            num_warps=1,
        )


@triton.jit(do_not_specialize=["group"])
def _attend(
    words: tl.tensor,
    rows: tl.tensor,
    tiles: tl.tensor,
    queries: tl.tensor,
    partials: tl.tensor,
    output: tl.tensor,
    scale: tl.tensor,
    pages: tl.tensor,
    group: tl.tensor,
    PAGE_VALUES: tl.constexpr,
    GROUP_COUNT: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    WINDOW: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    tile, kv_head = tiles + tl.program_id(0) * TILE_WORDS, tl.program_id(1)
    first_row, first_query = tl.load(tile + FIRST_ROW), tl.load(tile + FIRST_QUERY)
    query_end = tl.minimum(tl.load(tile + QUERY_END), first_query + QUERIES)
    if query_end == 0:  # Padding.
        return
    start = tl.load(rows + first_row * ROW_WORDS + POSITION)
    table = words + tl.load(rows + first_row * ROW_WORDS + TABLE) + group
    first_key = tl.maximum(0, start + first_query // (HEADS // KV_HEADS) + 1 - WINDOW)
    end_key = start + (query_end - 1) // (HEADS // KV_HEADS) + 1

    query, dims = first_query + tl.arange(0, QUERIES), tl.arange(0, DIM_BLOCK)
    token = query // (HEADS // KV_HEADS)
    head = kv_head * (HEADS // KV_HEADS) + query % (HEADS // KV_HEADS)
    places = ((first_row + token) * HEADS + head)[:, None] * DIM + dims[None, :]
    inside = (query < query_end)[:, None] & (dims < DIM)[None, :]
    vectors = tl.load(queries + places, inside, 0.0)
    pages += 2 * kv_head * PAGE_TOKENS * DIM

    totals = tl.zeros((QUERIES, DIM_BLOCK), tl.float32)
    total_peaks = tl.full((QUERIES, 1), _LOWEST_PEAK, tl.float32)
    total_sums = tl.zeros((QUERIES, 1), tl.float32)
    first_split = first_key // SPLIT_KEYS + tl.program_id(2)
    for split in range(first_split, tl.cdiv(end_key, SPLIT_KEYS), tl.num_programs(2)):
        values = tl.zeros((QUERIES, DIM_BLOCK), tl.float32)
        peaks = tl.full((QUERIES,), _LOWEST_PEAK, tl.float32)
        sums = tl.zeros((QUERIES,), tl.float32)
        first_block = tl.maximum(split * SPLIT_KEYS, first_key // KEYS * KEYS)
        for block in range(first_block, tl.minimum((split + 1) * SPLIT_KEYS, end_key), KEYS):
            key = block + tl.arange(0, KEYS)
            is_held = (key >= first_key) & (key < end_key)
            page = tl.load(table + key // PAGE_TOKENS * GROUP_COUNT, is_held, 0)
            key_rows = page.to(tl.int64) * PAGE_VALUES + key % PAGE_TOKENS * DIM
            held = pages + key_rows[:, None] + dims[None, :]
            is_read = is_held[:, None] & (dims < DIM)[None, :]
            keys = tl.load(held, is_read, 0.0)
            scores = tl.dot(vectors, tl.trans(keys), input_precision="ieee") * scale
            ages = (start + token)[:, None] - key[None, :]
            scores = tl.where((ages >= 0) & (ages < WINDOW), scores, float("-inf"))
            new_peaks = tl.maximum(peaks, tl.max(scores, 1))
            kept, weights = tl.exp2(peaks - new_peaks), tl.exp2(scores - new_peaks[:, None])
            peaks, sums = new_peaks, sums * kept + tl.sum(weights, 1)
            values = tl.dot(
                weights.to(keys.dtype),
                tl.load(held + PAGE_TOKENS * DIM, is_read, 0.0),
                values * kept[:, None],
                input_precision="ieee",
            )
        if partials is None:
            totals, total_peaks, total_sums = _merge(
                totals, total_peaks, total_sums, values, peaks[:, None], sums[:, None]
            )
        else:
            slot = tl.load(tile + FIRST_PARTIAL) + split
            partial = partials + (slot * HEADS + head) * (DIM + _PARTIAL_EXTRA)
            tl.store(partial[:, None] + dims[None, :], values, inside)
            tl.store(partial + DIM, peaks, query < query_end)
            tl.store(partial + DIM + 1, sums, query < query_end)
    if partials is None:
        tl.store(output + places, totals / total_sums, inside)


@triton.jit
def _merge_splits(
    rows: tl.tensor,
    tiles: tl.tensor,
    partials: tl.tensor,
    output: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    row, head, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, DIM_BLOCK)
    if tl.load(tiles + row * TILE_WORDS + QUERY_END) == 0:
        return
    first_slot = tl.load(tiles + row * TILE_WORDS + FIRST_PARTIAL)
    end_key = tl.load(rows + row * ROW_WORDS + POSITION) + 1
    totals = tl.zeros((DIM_BLOCK,), tl.float32)
    peak, total_sum = tl.full((), _LOWEST_PEAK, tl.float32), tl.zeros((), tl.float32)
    for split in range(tl.maximum(0, end_key - WINDOW) // SPLIT_KEYS, tl.cdiv(end_key, SPLIT_KEYS)):
        partial = partials + ((first_slot + split) * HEADS + head) * (DIM + _PARTIAL_EXTRA)
        values = tl.load(partial + dims, dims < DIM, 0.0)
        totals, peak, total_sum = _merge(
            totals, peak, total_sum, values, tl.load(partial + DIM), tl.load(partial + DIM + 1)
        )
    tl.store(output + (row * HEADS + head) * DIM + dims, totals / total_sum, dims < DIM)


@triton.jit
def _merge(
    totals: tl.tensor,
    total_peaks: tl.tensor,
    total_sums: tl.tensor,
    values: tl.tensor,
    peaks: tl.tensor,
    sums: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    new_peaks = tl.maximum(total_peaks, peaks)
    kept, added = tl.exp2(total_peaks - new_peaks), tl.exp2(peaks - new_peaks)
    return totals * kept + values * added, new_peaks, total_sums * kept + sums * added
