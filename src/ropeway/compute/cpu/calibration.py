"""Quantizes each matrix to suit the inputs that it sees on a sample of text."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ropeway.compute import elementary
from ropeway.compute.batch import SAMPLE, Sampling, Segment
from ropeway.compute.cache_groups import group_caches
from ropeway.compute.cpu import _native
from ropeway.compute.cpu.memory import allocate
from ropeway.compute.cpu.weights import PackedWeights
from ropeway.compute.program import Embed, Experts, Linear, Matrix, Normalize, Program

_Floats = NDArray[np.float32]
_Sliceable = TypeVar("_Sliceable", Sequence[Matrix], NDArray[Any])

# A short sample can miss a channel, so none is taken to be much quieter than the typical one.
_FLOOR_SHARE_OF_MEAN = 0.5
_WEIGHT_SPREAD_FLOOR = 0.05
# A text's first token has activations thousands of times the usual, in a few channels.
_FIRST_TOKEN_SHARE = 0.002
# Much attention rests on that token, so its errors reach every later one. In the error feedback,
# the first tokens together count this much of all the others.
_FIRST_TOKEN_FEEDBACK_SHARE = 0.25
# Most of what so short a sample shows is chance, so as much again of uncorrelated input is assumed.
_DAMPING_PER_ROW = 1.0
_SAMPLED_WEIGHT_ROWS = 256
_SAMPLED_EXPERTS = 8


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
    # They lower a Llama's errors but raise GPT-2's perplexity, so LayerNorm's models go without.
    norms = [op.norm for op in program.ops if isinstance(op, Linear | Normalize) and op.norm]
    uses_weight_spreads = not any(norm.subtract_mean for norm in norms)

    def pack_for_inputs(op_index: int, padded_rows: _Floats) -> None:
        op = program.ops[op_index]
        assert isinstance(op, Linear | Experts)
        if isinstance(op, Linear) and not op.matrix.quantizable:  # It may see only pooled rows.
            weights.pack(op.matrix)
            return
        rows = padded_rows[:, : op.input.width]
        if isinstance(op, Linear):
            _pack_for_rows(weights, [op.matrix], rows, is_first, uses_weight_spreads)
            return
        # A sample sends an expert few rows or none. So all take the whole layer's statistics for
        # their inputs, and leave their inner activations to the rotation alone.
        _pack_for_rows(weights, op.expansions, rows, is_first, uses_weight_spreads)
        for contraction in op.contractions:
            weights.pack(contraction)

    for op in program.ops:
        if isinstance(op, Embed):
            weights.pack(op.table)
    kv_format = _native.Format.bfloat16
    kv_memory = allocate(page_count * lowered.page_bytes(kv_format))
    state_memory = allocate(len(samples) * lowered.state_slot_bytes())
    runner = _native.Runner(weights.cpu, lowered, kv_format, kv_memory, state_memory)
    (runner.run_pooled if program.pools else runner.run)(segments, pack_for_inputs)


def _pack_for_rows(
    weights: PackedWeights,
    matrices: Sequence[Matrix],
    rows: _Floats,
    is_first: NDArray[np.bool_],
    uses_weight_spreads: bool,
) -> None:
    """Takes a mean from each input channel, and scales what is left.

    Weights are divided by the scale, so a loud channel's get finer steps. The product's error is
    least where the scale is the square root of the weights' spread over the channel's.
    """
    means = _column_means(rows[~is_first])
    centered = rows - means
    spreads = _input_spreads(centered, is_first)
    weight_spreads = _weight_spreads(matrices) if uses_weight_spreads else 1
    scales = np.sqrt(weight_spreads / spreads).astype(np.float32)
    feedback = None
    if weights.shapes[matrices[0]].is_int4:
        first_weight = _FIRST_TOKEN_FEEDBACK_SHARE * len(rows) / np.count_nonzero(is_first)
        row_weights = np.where(is_first, first_weight, 1).astype(np.float32)
        centered *= scales
        feedback = _native.ErrorFeedback(
            weights.cpu, centered.ravel(), len(means), row_weights, _DAMPING_PER_ROW * len(rows)
        )
    for matrix in matrices:
        weights.pack(matrix, means, scales, feedback if weights.shapes[matrix].is_int4 else None)


def _input_spreads(centered: _Floats, is_first: NDArray[np.bool_]) -> NDArray[np.float64]:
    variances = _column_means(np.square(centered[~is_first])).astype(np.float64)
    variances += _FIRST_TOKEN_SHARE * _column_means(np.square(centered[is_first]))
    floor = _FLOOR_SHARE_OF_MEAN * elementary.total(np.sqrt(variances)) / len(variances)
    return np.sqrt(variances + floor * floor + 1e-24)


def _weight_spreads(matrices: Sequence[Matrix]) -> NDArray[np.float64]:
    """Of each input channel's weights, next to their rows' own, which set the steps."""
    tensors = [
        _evenly(weight.read(), _SAMPLED_WEIGHT_ROWS * weight.shape[0] // matrix.output_width + 1)
        for matrix in _evenly(matrices, _SAMPLED_EXPERTS)
        for weight in matrix.weights
    ]
    rows = np.concatenate([tensor.astype(np.float32) for tensor in tensors])
    rows /= elementary.lengths(rows) + 1e-30
    spreads = np.sqrt(_column_means(np.square(rows)) * len(rows[0])).astype(np.float64)
    return spreads + _WEIGHT_SPREAD_FLOOR


def _evenly(items: _Sliceable, least_count: int) -> _Sliceable:
    return items[:: max(1, len(items) // least_count)]


def _column_means(rows: _Floats) -> _Floats:
    """NumPy adds rows one by one, in order. Only along a row is the order its own choice."""
    sums = np.ascontiguousarray(rows).sum(axis=0, dtype=np.float64)
    return np.asarray(sums / len(rows), np.float32)
