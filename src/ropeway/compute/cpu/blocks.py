"""Weights in GGUF's block types, which the kernels multiply as they are."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ropeway.compute.cpu import _native
from ropeway.compute.program import Blocks, Matrix, Weight
from ropeway.core.errors import ModelLoadError

_WIDEST_STRIP_ROWS = 16  # The rows of a strip, which is one vector wide, share a type.
_GROUP_VALUES = 32


def block_weight(
    name: str, shape: tuple[int, ...], type_name: str, read_blocks: Callable[[], NDArray[np.uint8]]
) -> Weight:
    def dequantize() -> NDArray[np.float32]:
        values = np.empty(shape, np.float32)
        block_type = _native.BlockType[type_name]
        if not _native.dequantize(block_type, read_blocks().ravel(), shape[-1], values.ravel()):
            raise damaged_scales(name)
        return values

    return Weight(name, shape, dequantize, Blocks(type_name, read_blocks))


def with_inputs_reordered(weight: Weight, order: Sequence[int]) -> Weight:
    """These columns of a matrix that is only multiplied. Blocks share scales, so their columns
    cannot move. If whole groups do, the kernels move the inputs instead."""
    moved = weight.derived("reordered", weight.shape, lambda values: values[..., np.asarray(order)])
    places = tuple(start // _GROUP_VALUES for start in order[::_GROUP_VALUES])
    by_groups = [place * _GROUP_VALUES + i for place in places for i in range(_GROUP_VALUES)]
    if not weight.blocks or list(order) != by_groups:
        return moved
    return replace(moved, blocks=replace(weight.blocks, group_places=places))


def grouped_shape(matrix: Matrix) -> _native.MatrixShape | None:
    """Its shape as blocks. None unless all is in blocks, whose type changes only between strips."""
    bands = [(w.blocks.type_name, w.shape[0]) for w in matrix.weights if w.blocks]
    ends = itertools.accumulate(row_count for _, row_count in bands)
    splits_strip = any(
        above[0] != below[0] and end % matrix.output_width % _WIDEST_STRIP_ROWS
        for (above, below), end in zip(itertools.pairwise(bands), ends, strict=False)
    )
    orders = {w.blocks.group_places for w in matrix.weights if w.blocks}
    if splits_strip or len(bands) < len(matrix.weights) or len(orders) > 1:
        return None
    return _native.MatrixShape.grouped(
        [_native.Band(_native.BlockType[name], row_count) for name, row_count in bands],
        matrix.input_width,
        matrix.output_width,
        matrix.gated,
        orders.pop(),
    )


def pack_blocks(
    cpu: _native.Cpu, packed: _native.Matrix, matrix: Matrix, biases: NDArray[np.float32] | None
) -> None:
    tensors = [weight.blocks.read().ravel() for weight in matrix.weights if weight.blocks]
    if not packed.pack_blocks(cpu, tensors, biases):
        raise damaged_scales(" or ".join(weight.name for weight in matrix.weights))


def damaged_scales(name: str) -> ModelLoadError:
    return ModelLoadError(f"{name} is damaged: one of its scales is infinite or not a number.")
