"""`batch_input`: tensors that tell a graph where each request lies in a ragged input."""

import numpy as np

from ropeway.tensor_models.config.messages import Message, datatype_of
from ropeway.tensor_models.tensors import NUMPY_DTYPES, Array, Shape


def batch_input(spec: Message, shapes: list[Shape]) -> Array:
    """`shapes` are those of the source input, one a request, each with its batch axis."""
    dtype = NUMPY_DTYPES[datatype_of(spec)]
    counts = [np.prod(shape) for shape in shapes]
    row_shapes = [shape[1:] for shape in shapes for _ in range(shape[0])]
    match spec.kind:
        case spec.BATCH_ELEMENT_COUNT:
            return np.array(counts, dtype)
        case spec.BATCH_ACCUMULATED_ELEMENT_COUNT:
            return np.cumsum(counts).astype(dtype)
        case spec.BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO:
            return np.cumsum([0, *counts]).astype(dtype)
        case spec.BATCH_MAX_ELEMENT_COUNT_AS_SHAPE:
            return np.zeros(max(counts), dtype)
        case spec.BATCH_ITEM_SHAPE:
            return np.array(row_shapes, dtype)
        case _:
            return np.array(row_shapes, dtype).ravel()
