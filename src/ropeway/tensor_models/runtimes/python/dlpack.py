"""DLPack capsules to and from numpy arrays.

numpy does the work, but it has no bfloat16. Such a tensor crosses as uint16, and the type code in
the capsule is then rewritten.
"""

import ctypes
from typing import Any

import numpy as np

from ropeway.tensor_models.tensors import NUMPY_DTYPES, Array

_CPU_DEVICE = (1, 0)
_UINT_CODE = 1
_BFLOAT_CODE = 4
# In a DLTensor, the type code follows the data pointer, the device (two ints) and the rank.
_CODE_OFFSET = ctypes.sizeof(ctypes.c_void_p) + 3 * ctypes.sizeof(ctypes.c_int32)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _type_code(capsule: object) -> ctypes.c_uint8:
    return ctypes.c_uint8.from_address(_capsule_pointer(capsule, b"dltensor") + _CODE_OFFSET)


def to_capsule(array: Array) -> object:
    array = np.require(array, requirements=["C", "W"])
    if array.dtype.kind != "V":  # Of our types, only bfloat16 is not numpy's own.
        return array.__dlpack__()
    capsule = array.view(np.uint16).__dlpack__()
    _type_code(capsule).value = _BFLOAT_CODE
    return capsule


def from_capsule(source: Any) -> Array:
    """`source` is a capsule, or anything with a `__dlpack__` method."""
    capsule = source.__dlpack__() if hasattr(source, "__dlpack__") else source
    code = _type_code(capsule)
    is_bfloat = code.value == _BFLOAT_CODE
    if is_bfloat:
        code.value = _UINT_CODE
    array = np.from_dlpack(_Exporter(capsule)).copy()
    return array.view(NUMPY_DTYPES["BF16"]) if is_bfloat else array


class _Exporter:
    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: object) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU_DEVICE
