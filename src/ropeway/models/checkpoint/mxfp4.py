"""Experts as gpt-oss's safetensors hold them: 4-bit floats, with a power of two for every 32."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ropeway.compute.cpu.blocks import block_weight
from ropeway.compute.program import Weight
from ropeway.core.errors import ModelLoadError
from ropeway.models.checkpoint.folder import Checkpoint

_BLOCK_VALUES = 32
_BLOCK_BYTES = 16
_LOW_NIBBLES = np.uint64(0x0F0F_0F0F_0F0F_0F0F)

_Bytes = NDArray[np.uint8]


def read_stack(
    checkpoint: Checkpoint, name: str, count: int, row_count: int, width: int
) -> list[Weight]:
    """Each expert's matrix, from the tensors `name_blocks` and `name_scales`."""
    if width % _BLOCK_VALUES:
        raise ModelLoadError(
            f"{checkpoint.path}: {name} is in blocks of {_BLOCK_VALUES}, but config.json implies "
            f"rows of {width}."
        )
    shape = (count, row_count, width // _BLOCK_VALUES)
    codes = checkpoint.stored_bytes(f"{name}_blocks", *shape, _BLOCK_BYTES)
    scales = checkpoint.stored_bytes(f"{name}_scales", *shape)
    return [
        block_weight(
            f"{name}.{i}", (row_count, width), "MXFP4", partial(_as_gguf, codes, scales, i)
        )
        for i in range(count)
    ]


def _as_gguf(codes: Callable[[], _Bytes], scales: Callable[[], _Bytes], expert: int) -> _Bytes:
    """Here a byte holds two neighbours. In GGUF the scale leads, and a byte's two are 16 apart."""
    exponents = scales()[expert]
    first, second = codes()[expert].view(np.uint64).reshape(-1, 2).T
    evens = first & _LOW_NIBBLES | (second & _LOW_NIBBLES) << np.uint64(4)
    odds = first >> np.uint64(4) & _LOW_NIBBLES | second & ~_LOW_NIBBLES
    pairs = evens.view(np.uint8) | odds.view(np.uint8).astype(np.uint16) << 8
    blocks = np.empty((exponents.size, 1 + _BLOCK_BYTES), np.uint8)
    blocks[:, 0] = exponents.ravel()
    blocks[:, 1:] = pairs.view(np.uint8).reshape(-1, _BLOCK_BYTES)
    return blocks.reshape(len(exponents), -1)
