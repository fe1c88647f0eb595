"""A GGUF file's tensors as weights: floats, blocks that the kernels take, or others expanded."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from ropeway.compute.cpu.blocks import block_weight, damaged_scales
from ropeway.compute.program import Blocks, Weight
from ropeway.models.checkpoint.folder import DTYPES
from ropeway.models.checkpoint.gguf.container import EXPANDED_TYPES, Tensor

_EXPANDED_TO = "Q8_0"  # Its rounding is nothing beside that of a type of three bits or fewer.
_ROWS_EXPANDED_AT_ONCE = 256


def as_weight(tensor: Tensor) -> Weight:
    shape, type_name = tensor.shape, tensor.type.name
    if dtype := DTYPES.get(type_name):
        return Weight(tensor.name, shape, lambda: tensor.read_rows().view(dtype).reshape(shape))
    name = f"{tensor.file.path}: {tensor.name}"
    if type_name not in EXPANDED_TYPES:
        return block_weight(name, shape, type_name, tensor.read_rows)
    return Weight(
        name,
        shape,
        lambda: _dequantize(name, type_name, tensor.read_rows()).reshape(shape),
        Blocks(_EXPANDED_TO, partial(_expand, name, tensor)),
    )


def _dequantize(name: str, type_name: str, rows: NDArray[np.uint8]) -> NDArray[np.float32]:
    import gguf

    with np.errstate(invalid="ignore"):
        values: NDArray[np.float32] = gguf.dequantize(rows, gguf.GGMLQuantizationType[type_name])
    if not np.isfinite(values).all():
        raise damaged_scales(name)
    return values


def _expand(name: str, tensor: Tensor) -> NDArray[np.uint8]:
    import gguf

    rows, kind = tensor.read_rows(), gguf.GGMLQuantizationType[_EXPANDED_TO]
    runs = np.array_split(rows, -(-len(rows) // _ROWS_EXPANDED_AT_ONCE))
    return np.concatenate(
        [gguf.quantize(_dequantize(name, tensor.type.name, run), kind) for run in runs]
    )
