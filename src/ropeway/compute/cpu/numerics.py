"""What decides the bits that the CPU's kernels give, besides the model and its formats."""

import platform

from ropeway.compute.cpu.blocks import grouped_shape
from ropeway.compute.program import Embed, Matrix, Program, multiplied_matrices

NUMERICS_VERSION = 2
"""Raise it with any change to a result's bits, or to the layout of KV pages and state slots."""


def numerics(program: Program, weight_format: str, instruction_set: str) -> str:
    """Only bfloat16 weights depend on the instruction set: those of embeddings too."""
    matrices = [matrix for op in program.ops for matrix in multiplied_matrices(op)]
    lookups = (op for op in program.ops if isinstance(op, Embed))
    matrices += [op.table for op in lookups if not (op.by_position or op.by_type)]
    if weight_format == "bfloat16" and any(map(_stays_bfloat16, matrices)):
        return f"cpu {NUMERICS_VERSION} {platform.machine()} {instruction_set}"
    return f"cpu {NUMERICS_VERSION}"


def _stays_bfloat16(matrix: Matrix) -> bool:
    return not (any(weight.needs_float32 for weight in matrix.weights) or grouped_shape(matrix))
