"""Quantizes each matrix to suit the inputs that it sees on a sample of text."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ropeway.compute.batch import SAMPLE, Sampling, Segment
from ropeway.compute.cache_groups import group_caches
from ropeway.compute.cpu import _native
from ropeway.compute.cpu.memory import allocate
from ropeway.compute.cpu.weights import PackedWeights
from ropeway.compute.program import Embed, Experts, Linear, Program

# A short sample can miss a channel, so none is taken to be much quieter than the typical one.
_FLOOR_SHARE_OF_MEAN = 0.3
# A text's first token has activations thousands of times the usual, in a few channels.
_FIRST_TOKEN_SHARE = 0.002


def quantize(
    program: Program,
    lowered: _native.Program,
    weights: PackedWeights,
    samples: Sequence[Sequence[int]],
) -> None:
    """Run the samples once, packing each matrix just before its turn.

    No copy of the model in floats is ever held, and each matrix sees the errors of those before.
    """
    segments: list[Segment] = []
    page_count = 0
    group_count = len(group_caches(program).windows)
    for slot, token_ids in enumerate(samples):
        table_length = (len(token_ids) // _native.PAGE_TOKENS + 1) * group_count
        pages = range(page_count, page_count + table_length)
        targets = [SAMPLE] * len(token_ids)
        segments.append(Segment(token_ids, 0, pages, targets, Sampling(), state_slot=slot))
        page_count = pages.stop
    is_first = np.concatenate([np.arange(len(token_ids)) == 0 for token_ids in samples])

    def pack_for_inputs(op_index: int, padded_rows: NDArray[np.float32]) -> None:
        op = program.ops[op_index]
        assert isinstance(op, Linear | Experts)
        if isinstance(op, Linear) and not op.matrix.quantizable:  # It may see only pooled rows.
            weights.pack(op.matrix)
            return
        means, scales = _even_out(padded_rows[:, : op.input.width], is_first)
        if isinstance(op, Linear):
            weights.pack(op.matrix, means, scales)
            return
        # A sample sends an expert few rows or none. So all take the whole layer's statistics for
        # their inputs, and leave their inner activations to the rotation alone.
        for expansion, contraction in zip(op.expansions, op.contractions, strict=True):
            weights.pack(expansion, means, scales)
            weights.pack(contraction)

    for op in program.ops:
        if isinstance(op, Embed):
            weights.pack(op.table)
    kv_format = _native.Format.bfloat16
    kv_memory = allocate(page_count * lowered.page_bytes(kv_format))
    state_memory = allocate(len(samples) * lowered.state_slot_bytes())
    runner = _native.Runner(weights.cpu, lowered, kv_format, kv_memory, state_memory)
    (runner.run_pooled if program.pools else runner.run)(segments, pack_for_inputs)


def _even_out(
    rows: NDArray[np.float32], is_first: NDArray[np.bool_]
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """The mean to take from each input channel, and the scale to apply to what is left.

    Weights are divided by the scale, so a loud channel's get finer steps. The square root of its
    spread makes the product's error least.
    """
    means = rows[~is_first].mean(axis=0, dtype=np.float64)
    squares = np.square(rows - means)
    variances = squares[~is_first].mean(axis=0) + _FIRST_TOKEN_SHARE * squares[is_first].mean(
        axis=0
    )
    floor = _FLOOR_SHARE_OF_MEAN * np.sqrt(variances).mean()
    spreads = np.sqrt(variances + floor**2 + 1e-24)
    return means.astype(np.float32), (1 / np.sqrt(spreads)).astype(np.float32)
