"""A program's tensors, on the device."""

import math
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

from ropeway.compute.cuda.kernels.products import DeviceMatrix
from ropeway.compute.cuda.kernels.rows import DeviceNorm
from ropeway.compute.program import Embed, Matrix, Norm, Program, Weight, multiplied_matrices


def weight_bytes(program: Program, dtype: torch.dtype) -> int:
    return sum(
        math.prod(weight.shape) * held_as.itemsize
        for matrix, held_as in _matrix_dtypes(program, dtype).items()
        for weight in matrix.weights
    )


class DeviceWeights:
    def __init__(self, program: Program, dtype: torch.dtype, device: torch.device) -> None:
        self._device = device
        self.matrices = {
            matrix: DeviceMatrix(
                self._stacked(matrix.weights, matrix.gated, held_as),
                self._stacked(matrix.biases, matrix.gated) if matrix.biases else None,
                matrix.gated,
            )
            for matrix, held_as in _matrix_dtypes(program, dtype).items()
        }

    def norm(self, norm: Norm) -> DeviceNorm:
        biases = self.tensor(norm.bias.read()) if norm.bias else None
        return DeviceNorm(self.tensor(norm.gain.read()), biases, norm.epsilon, norm.subtract_mean)

    def tensor(self, values: NDArray[Any], dtype: torch.dtype = torch.float32) -> torch.Tensor:
        values = np.array(values, order="C")  # PyTorch takes no read-only memory, or bfloat16.
        if values.dtype == ml_dtypes.bfloat16:
            tensor = torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
        else:
            tensor = torch.from_numpy(values)
        return tensor.to(self._device, dtype)

    def _stacked(
        self, weights: tuple[Weight, ...], gated: bool, dtype: torch.dtype = torch.float32
    ) -> torch.Tensor:
        parts = [self.tensor(weight.read(), dtype) for weight in weights]
        stacked = torch.cat(parts) if len(parts) > 1 else parts[0]
        return torch.stack(stacked.chunk(2), 1).flatten(0, 1) if gated else stacked


def _matrix_dtypes(program: Program, dtype: torch.dtype) -> dict[Matrix, torch.dtype]:
    dtypes = {}
    for op in program.ops:
        by_position = isinstance(op, Embed) and op.by_position
        for matrix in (op.table,) if isinstance(op, Embed) else multiplied_matrices(op):
            needs_float32 = by_position or any(weight.needs_float32 for weight in matrix.weights)
            dtypes[matrix] = torch.float32 if needs_float32 else dtype
    return dtypes
