"""Tensors in the form they have on the wire: (datatype, shape, row-major bytes).

They keep that form from the socket to the model and back. It is immutable, so a state or a
control can be shared without a copy, and a plain tuple crosses to a model's process in a
fraction of the time that a numpy array takes.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from math import prod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Shape: TypeAlias = tuple[int, ...]
Tensor: TypeAlias = tuple[str, Shape, bytes]
Tensors: TypeAlias = dict[str, Tensor]
Array: TypeAlias = NDArray[Any]

NUMPY_DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BYTES": np.dtype(object),
}
with suppress(ModuleNotFoundError):  # A Python model's own environment need not have it.
    import ml_dtypes

    NUMPY_DTYPES["BF16"] = np.dtype(ml_dtypes.bfloat16)
_DATATYPES = {dtype: datatype for datatype, dtype in NUMPY_DTYPES.items()}
_LENGTH_BYTES = 4


def to_array(tensor: Tensor) -> Array:
    """Copy a tensor into an array that its receiver is free to change."""
    datatype, shape, data = tensor
    if datatype == "BYTES":
        return np.array(split_strings(data), dtype=object).reshape(shape)
    return np.ndarray(shape, NUMPY_DTYPES[datatype], bytearray(data))


def from_array(array: Array) -> Tensor:
    if array.dtype.kind in "OSU":
        return "BYTES", array.shape, join_strings(array.flat)
    datatype = _DATATYPES.get(array.dtype)
    if datatype is None:
        raise TypeError(f"a tensor cannot hold numpy's {array.dtype}")
    return datatype, array.shape, array.tobytes()


def zeros(datatype: str, shape: Shape) -> Tensor:
    """Zeros; for BYTES, empty strings."""
    item_bytes = _LENGTH_BYTES if datatype == "BYTES" else NUMPY_DTYPES[datatype].itemsize
    return datatype, shape, bytes(prod(shape) * item_bytes)


def filled(datatype: str, shape: Shape, data: bytes) -> Tensor:
    """A tensor from the start of a file's bytes. Raises ValueError if they are too few."""
    if datatype == "BYTES":
        strings = split_strings(data, at_most=prod(shape))
        if len(strings) < prod(shape):
            raise ValueError(f"has {len(strings)} strings, but {prod(shape)} are needed")
        return datatype, shape, join_strings(strings)
    size_bytes = prod(shape) * NUMPY_DTYPES[datatype].itemsize
    if len(data) < size_bytes:
        raise ValueError(f"has {len(data)} bytes, but {size_bytes} are needed")
    return datatype, shape, data[:size_bytes]


def join_strings(items: Iterable[object]) -> bytes:
    encoded = (item if isinstance(item, bytes) else str(item).encode() for item in items)
    return b"".join(len(item).to_bytes(_LENGTH_BYTES, "little") + item for item in encoded)


def split_strings(data: bytes, at_most: int | None = None) -> list[bytes]:
    """Undo `join_strings`. Raises ValueError if the last string is cut short."""
    items: list[bytes] = []
    end = 0
    while end < len(data) and len(items) != at_most:
        start = end + _LENGTH_BYTES
        end = start + int.from_bytes(data[end:start], "little")
        if end > len(data):
            raise ValueError("the last string is shorter than its length prefix says")
        items.append(data[start:end])
    return items


def matches(shape: Sequence[int], pattern: Sequence[int]) -> bool:
    """Whether `shape` is one that `pattern` allows, where -1 stands for any size."""
    return len(shape) == len(pattern) and all(
        want in (size, -1) for size, want in zip(shape, pattern, strict=True)
    )


def reshaped(shape: Shape, old: Shape, new: Shape) -> Shape:
    """Move a shape that matches `old` to the pattern `new`; variable sizes keep their order."""
    variable = (size for size, want in zip(shape, old, strict=True) if want == -1)
    return tuple(next(variable) if want == -1 else want for want in new)


def show(shape: Sequence[int | str]) -> str:
    return f"[{','.join(map(str, shape))}]"
