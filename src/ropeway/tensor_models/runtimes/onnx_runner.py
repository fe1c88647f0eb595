"""Running a batch of requests through an ONNX graph."""

from itertools import accumulate, pairwise
from math import prod
from threading import Event
from time import monotonic
from typing import Any

import numpy as np
import orjson

from ropeway.core.errors import ExecutionError
from ropeway.tensor_models.config.messages import ConfigError, Message, datatype_of
from ropeway.tensor_models.request import Request, Response
from ropeway.tensor_models.runtimes.instance import Span
from ropeway.tensor_models.runtimes.onnx_session import (
    CONSTANT_PREFIX,
    batch_axes,
    graph_datatype,
    is_scalar_state,
    keys_under,
)
from ropeway.tensor_models.tensors import NUMPY_DTYPES, Array, Tensor, from_array, show, to_array


class OnnxRunner:
    """Runs batches on a session. Outside it, every tensor has its batch axis first."""

    def __init__(self, config: Message, session: Any) -> None:
        self._session = session
        self._batched: bool = config.max_batch_size > 0
        self._ragged = {tensor.name for tensor in config.input if tensor.allow_ragged_batch}
        self._state_outputs = {state.output_name for state in config.sequence_batching.state}
        self._batch_axes = batch_axes(config)
        nodes = {node.name: node for node in session.get_inputs()}
        self._scalar_states = {
            state.input_name
            for state in config.sequence_batching.state
            if state.input_name in nodes and is_scalar_state(config, state, nodes[state.input_name])
        }
        self._ranks = {t.name: len(t.dims) for t in config.output if not t.HasField("reshape")}
        self._constants = _constants(config, session)
        self._batch_inputs = [
            (name, _source_of(spec, config), spec)
            for spec in config.batch_input
            for name in spec.target_name
        ]
        self._scattered_like = {
            name: _source_of(spec, config)
            for spec in config.batch_output
            for name in spec.target_name
        }

    def __call__(
        self, requests: list[Request], is_under_way: Event
    ) -> tuple[list[Response], Span | None]:
        try:
            return self._run(requests, is_under_way)
        except Exception as cause:  # ONNX Runtime's exceptions have no base of their own.
            if len(requests) == 1:
                summary = "Failed to process the request(s)"
                return [Response(error=ExecutionError.caused_by(cause, summary))], None
        # A graph keeps nothing between runs, so each can have another try without its batch mates.
        started_s = monotonic()
        responses = [self([r], is_under_way)[0][0] if r.rows else Response() for r in requests]
        has_result = any(response.outputs is not None for response in responses)
        return responses, (started_s, monotonic()) if has_result else None

    def _run(self, requests: list[Request], is_under_way: Event) -> tuple[list[Response], Span]:
        feeds = {name: self._gather(name, requests) for name in requests[0].model_inputs}
        for name, source, spec in self._batch_inputs:
            feeds[name] = _batch_input(spec, [r.model_inputs[source][1] for r in requests])
        names = list(self._state_outputs.union(*(request.output_names for request in requests)))
        is_under_way.set()
        started_s = monotonic()
        arrays = self._session.run(names, feeds | self._constants)
        span = started_s, monotonic()
        columns = [self._scatter(*output, requests) for output in zip(names, arrays, strict=True)]
        rows = zip(*columns, strict=True)
        return [Response(dict(zip(names, row, strict=True))) for row in rows], span

    def _gather(self, name: str, requests: list[Request]) -> Array:
        datatype, shape, _ = requests[0].model_inputs[name]
        if name in self._ragged or name in self._scalar_states:
            shape = (-1,)
        elif self._batched:
            shape = (sum(request.rows or 1 for request in requests), *shape[1:])
        data = b"".join([request.model_inputs[name][2] for request in requests])
        if datatype == "BYTES":
            strings = to_array((datatype, shape, data))
            return np.array([item.decode() for item in strings.flat], object).reshape(shape)
        array = np.frombuffer(data, NUMPY_DTYPES[datatype]).reshape(shape)
        axis = self._batch_axes.get(name)
        return np.ascontiguousarray(np.moveaxis(array, 0, axis)) if axis else array

    def _scatter(self, name: str, array: Array, requests: list[Request]) -> list[Tensor]:
        if not self._batched:
            return [from_array(array.reshape(array.shape or (1,) * self._ranks.get(name, 0)))]
        if axis := self._batch_axes.get(name):
            array = np.moveaxis(array, axis, 0)
        if source := self._scattered_like.get(name):
            shapes = [request.model_inputs[source][1] for request in requests]
            bounds = pairwise(accumulate(map(prod, shapes), initial=0))
            return [
                from_array(array.ravel()[start:end].reshape(shape))
                for (start, end), shape in zip(bounds, shapes, strict=True)
            ]
        ends = list(accumulate((request.rows or 1 for request in requests), initial=0))
        if array.shape[:1] != (ends[-1],):
            raise ValueError(
                f"output '{name}' has shape {show(array.shape)} for a batch of {ends[-1]} rows"
            )
        if array.dtype.kind == "O" or len(requests) != ends[-1]:
            return [from_array(array[start:end]) for start, end in pairwise(ends)]
        # One row each, as in any batch of sequences. To slice bytes is far cheaper than an array.
        datatype, shape, data = from_array(array)
        shape, size = (1, *shape[1:]), len(data) // len(requests)
        return [(datatype, shape, data[row * size : (row + 1) * size]) for row in ends[:-1]]


def _batch_input(spec: Message, shapes: list[tuple[int, ...]]) -> Array:
    """Where each request lies in a ragged input, given its `shapes` with their batch axes."""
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


def _source_of(spec: Message, config: Message) -> str:
    if len(spec.source_input) != 1 or all(t.name != spec.source_input[0] for t in config.input):
        raise ConfigError("batch_input or batch_output", "'source_input' must name one input")
    return str(spec.source_input[0])


def _constants(config: Message, session: Any) -> dict[str, Array]:
    nodes = (*session.get_inputs(), *session.get_overridable_initializers())
    dtypes = {node.name: NUMPY_DTYPES.get(graph_datatype(node)) for node in nodes}
    constants = {}
    for name, key in keys_under(config, CONSTANT_PREFIX).items():
        try:
            value = np.array(orjson.loads(config.parameters[key].string_value))
            constants[name] = value.astype(dtypes[name], casting="same_kind")
        except (TypeError, ValueError) as error:
            raise ConfigError(
                f"parameters '{key}'", f"must be JSON that fits the graph's {dtypes[name]}: {error}"
            ) from error
    return constants
