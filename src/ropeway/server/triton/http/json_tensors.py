"""Tensor data as JSON values."""

from typing import Any

import numpy as np

from ropeway.core.errors import InvalidRequestError
from ropeway.tensor_models.tensors import NUMPY_DTYPES, Tensor, join_strings, split_strings

_JSON_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "O": {str}}


def flattened(name: str, data: object) -> list[Any]:
    try:
        return list(np.array(data, dtype=object).ravel())
    except ValueError as error:
        raise InvalidRequestError(f"Unable to parse the data of '{name}': {error}") from None


def data_from_json(name: str, datatype: str, values: list[Any]) -> bytes:
    dtype = NUMPY_DTYPES.get(datatype)
    if dtype is None:
        raise InvalidRequestError(f"invalid datatype '{datatype}' for input '{name}'", "inputs")
    problem = f"Unable to parse the data of '{name}' as {datatype}"
    if not set(map(type, values)) <= _JSON_TYPES.get(dtype.kind, {int, float}):
        raise InvalidRequestError(problem, "inputs")
    try:
        return join_strings(values) if datatype == "BYTES" else np.array(values, dtype).tobytes()
    except (OverflowError, TypeError) as error:
        raise InvalidRequestError(f"{problem}: {error}", "inputs") from None


def data_as_json(name: str, tensor: Tensor) -> list[Any]:
    datatype, _, data = tensor
    if datatype != "BYTES":
        return list(np.frombuffer(data, NUMPY_DTYPES[datatype]).tolist())
    try:
        return [item.decode() for item in split_strings(data)]
    except UnicodeDecodeError:
        raise InvalidRequestError(
            f"output '{name}' is not UTF-8 text, so JSON cannot hold it; ask for binary_data"
        ) from None
