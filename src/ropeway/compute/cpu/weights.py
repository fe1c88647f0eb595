"""A program's matrices, packed for the kernels in one block of memory."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ropeway.compute.cpu import _native
from ropeway.compute.cpu.blocks import grouped_shape, pack_blocks
from ropeway.compute.cpu.memory import allocate
from ropeway.compute.program import Attention, Embed, Matrix, Program, Weight, multiplied_matrices
from ropeway.core.cancellation import raise_if_cancelled


def matrix_shapes(
    program: Program, weight_format: _native.Format
) -> dict[Matrix, _native.MatrixShape]:
    """Each distinct matrix, with the format that it is held in."""
    fine_format = _native.Format.int8 if weight_format == _native.Format.int4 else weight_format
    formats: dict[Matrix, _native.Format] = {
        op.table: _native.Format.float32 if op.by_position or op.by_type else fine_format
        for op in program.ops
        if isinstance(op, Embed)
    }
    # Beside integers it is float32, whose products are the same on every instruction set.
    is_bfloat16 = weight_format == _native.Format.bfloat16
    float_format = weight_format if is_bfloat16 else _native.Format.float32
    products = [op for op in program.ops if multiplied_matrices(op)]
    # The first layers' errors grow through all the others. The last layers' outputs are the
    # largest, and the head's errors are the logits' own.
    last_count = len(products) // 32
    first_count = len(products) // 16 - last_count
    for index, op in enumerate(products):
        is_sensitive = not first_count <= index < len(products) - 1 - last_count
        held_as = fine_format if is_sensitive else weight_format
        for matrix in multiplied_matrices(op):
            formats[matrix] = held_as if matrix.quantizable else float_format
    # An encoder never decodes, so it has more use for fast products than for compressed weights.
    is_encoder = isinstance(program.ops[0], Embed) and any(
        isinstance(op, Attention) and not op.is_causal for op in program.ops
    )
    return {matrix: _shape(matrix, held_as, is_encoder) for matrix, held_as in formats.items()}


def _shape(matrix: Matrix, held_as: _native.Format, is_encoder: bool) -> _native.MatrixShape:
    """The packed shape. Weights that come quantized stay so, unless float32 is asked for."""
    if held_as == _native.Format.bfloat16 and any(w.needs_float32 for w in matrix.weights):
        held_as = _native.Format.float32
    if held_as != _native.Format.float32 and (grouped := grouped_shape(matrix)):
        return grouped
    if held_as == _native.Format.bfloat16 and is_encoder:
        held_as = _native.Format.int16
    return _native.MatrixShape(held_as, matrix.input_width, matrix.output_width, matrix.gated)


class PackedWeights:
    """Matrices in the kernels' layout. Saving and restoring `memory` keeps all of them."""

    def __init__(self, cpu: _native.Cpu, shapes: dict[Matrix, _native.MatrixShape]) -> None:
        self.cpu = cpu
        self.shapes = shapes
        self.memory = allocate(sum(shape.byte_count(cpu) for shape in shapes.values()))
        self.matrices: dict[Matrix, _native.Matrix] = {}
        start = 0
        for matrix, shape in shapes.items():
            end = start + shape.byte_count(cpu)
            self.matrices[matrix] = _native.Matrix(cpu, shape, self.memory[start:end])
            start = end

    def pack(
        self,
        matrix: Matrix,
        input_means: NDArray[np.float32] | None = None,
        input_scales: NDArray[np.float32] | None = None,
        feedback: _native.ErrorFeedback | None = None,
    ) -> None:
        raise_if_cancelled()
        biases = np.concatenate([*map(read_floats, matrix.biases)]) if matrix.biases else None
        if self.shapes[matrix].is_grouped:
            pack_blocks(self.cpu, self.matrices[matrix], matrix, biases)
        else:
            tensors = [for_kernels(weight.read()) for weight in matrix.weights]
            self.matrices[matrix].pack(
                self.cpu, tensors, biases, input_means, input_scales, feedback
            )


def read_floats(weight: Weight) -> NDArray[np.float32]:
    return weight.read().astype(np.float32)


def for_kernels(tensor: NDArray[Any]) -> NDArray[Any]:
    if tensor.dtype == ml_dtypes.bfloat16:
        return np.ascontiguousarray(tensor).view(np.uint16)
    return np.ascontiguousarray(tensor, np.float32)
