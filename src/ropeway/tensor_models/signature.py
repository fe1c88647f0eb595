"""A model's declared inputs and outputs, and holding requests to them."""

from dataclasses import dataclass
from math import prod

from ropeway.core.errors import InvalidRequestError
from ropeway.tensor_models.config.messages import Message, datatype_of
from ropeway.tensor_models.request import Request
from ropeway.tensor_models.tensors import (
    NUMPY_DTYPES,
    Shape,
    Tensor,
    Tensors,
    matches,
    reshaped,
    show,
    split_strings,
)

# An empty tensor takes no bytes however long its other axes are, but a model may allocate by them.
MAX_ELEMENTS = 1 << 31
MAX_STRINGS = 1 << 20


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """A declared tensor. Both shapes include any batch axis, and use -1 for any size."""

    datatype: str
    client_shape: Shape
    model_shape: Shape

    @classmethod
    def of(cls, tensor: Message, batched: bool) -> "TensorSpec":
        batch = (-1,) if batched else ()
        inner = tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims
        return cls(datatype_of(tensor), (*batch, *tensor.dims), (*batch, *inner))


class Signature:
    """What a configuration lets a request bring and ask for."""

    def __init__(self, config: Message) -> None:
        self.model_name: str = config.name
        self.max_batch_size: int = config.max_batch_size
        batched = self.max_batch_size > 0
        self.inputs = {tensor.name: TensorSpec.of(tensor, batched) for tensor in config.input}
        self.outputs = {tensor.name: TensorSpec.of(tensor, batched) for tensor in config.output}
        self._output_names = tuple(self.outputs)
        self._required = frozenset(tensor.name for tensor in config.input if not tensor.optional)
        self._reshaped_outputs = {
            name: spec
            for name, spec in self.outputs.items()
            if spec.client_shape != spec.model_shape
        }
        # A stream sends the same layout over and over, so the last good one is not checked again.
        self._last_layout: list[tuple[str, str, Shape, int]] | None = None
        self._last_rows = 1
        self._last_bytes = 0
        self._rewrites_inputs = any(
            spec.client_shape != spec.model_shape or spec.datatype == "BYTES"
            for spec in self.inputs.values()
        )

    def admit(self, request: Request) -> None:
        """Check a request, count its rows, and give its inputs the shapes the model takes."""
        layout = [(name, t[0], t[1], len(t[2])) for name, t in request.inputs.items()]
        if layout != self._last_layout or self._rewrites_inputs:
            self._last_rows = self._check_inputs(request.inputs, request.string_counts or {})
            self._last_bytes = sum(tensor[-1] for tensor in layout)
            self._last_layout = layout
        request.rows, request.input_bytes = self._last_rows, self._last_bytes
        if self._rewrites_inputs:
            request.inputs = {name: self._for_model(name, t) for name, t in request.inputs.items()}
        for name in request.output_names:
            if name not in self.outputs:
                raise InvalidRequestError(
                    f"unexpected inference output '{name}' for model '{self.model_name}'", "outputs"
                )
        request.output_names = request.output_names or self._output_names

    def for_client(self, request: Request, outputs: Tensors) -> Tensors:
        """The outputs that the request asked for, with any `reshape` undone."""
        chosen = {name: outputs[name] for name in request.output_names if name in outputs}
        for name, spec in self._reshaped_outputs.items():
            if name in chosen:
                datatype, shape, data = chosen[name]
                chosen[name] = datatype, self._client_shape(shape, spec), data
        return chosen

    def _client_shape(self, shape: Shape, spec: TensorSpec) -> Shape:
        if matches(shape, spec.model_shape):
            return reshaped(shape, spec.model_shape, spec.client_shape)
        # As in Triton, any other gets `dims` after its own batch axis, which a 0-d array lacks.
        batch_axes = min(1, self.max_batch_size)
        declared = *shape[:batch_axes], *spec.client_shape[batch_axes:]
        return declared if -1 not in declared and prod(declared) == prod(shape) else shape

    def _for_model(self, name: str, tensor: Tensor) -> Tensor:
        spec = self.inputs[name]
        return tensor[0], reshaped(tensor[1], spec.client_shape, spec.model_shape), tensor[2]

    def _check_inputs(self, inputs: Tensors, string_counts: dict[str, int | str]) -> int:
        for name, tensor in inputs.items():
            self._check_input(name, tensor, string_counts.get(name))
        if missing := sorted(self._required - inputs.keys()):
            raise self._invalid(
                f"expected {len(self._required)} inputs but got {len(inputs)} inputs",
                f"Please provide all required inputs; missing: {', '.join(missing)}",
            )
        if not self.max_batch_size or not inputs:
            return 1
        row_counts = {shape[0] for _, shape, _ in inputs.values()}
        if len(row_counts) > 1:
            raise self._invalid("input batch size does not match other inputs")
        rows = row_counts.pop()
        if not 1 <= rows <= self.max_batch_size:
            raise self._invalid(
                f"inference request batch-size must be <= {self.max_batch_size}", f"Got {rows}"
            )
        return rows

    def _check_input(self, name: str, tensor: Tensor, string_count: int | str | None) -> None:
        datatype, shape, data = tensor
        spec = self.inputs.get(name)
        if spec is None:
            raise self._invalid(f"unexpected inference input '{name}'")
        if datatype != spec.datatype:
            raise InvalidRequestError(
                f"inference input '{name}' data-type is '{datatype}', but model "
                f"'{self.model_name}' expects '{spec.datatype}'",
                "inputs",
            )
        if not matches(shape, spec.client_shape) or min(shape) < 0:
            raise self._invalid(
                f"unexpected shape for input '{name}'",
                f"Expected {show(spec.client_shape)}, got {show(shape)}",
            )
        most = MAX_STRINGS if datatype == "BYTES" else MAX_ELEMENTS
        if prod(size or 1 for size in shape) > most:
            raise self._invalid(
                f"input '{name}' is too large", f"{show(shape)} spans more than {most} elements"
            )
        if datatype == "BYTES":
            count = string_count or _count(data, prod(shape))
            if isinstance(count, str):
                raise self._invalid(f"malformed BYTES input '{name}'", count)
            if count != prod(shape):
                raise self._invalid(
                    f"expected {prod(shape)} string elements for inference input '{name}'",
                    f"Got {count if count < prod(shape) else 'more'}",
                )
        elif len(data) != (expected := prod(shape) * NUMPY_DTYPES[datatype].itemsize):
            raise self._invalid(
                f"input byte size mismatch for input '{name}'",
                f"Expected {expected}, got {len(data)}",
            )

    def _invalid(self, problem: str, detail: str = "") -> InvalidRequestError:
        message = f"{problem} for model '{self.model_name}'"
        return InvalidRequestError(f"{message}. {detail}" if detail else message, "inputs")


class OpenSignature(Signature):
    """For a model that declares nothing: any inputs of one row, and every output but its state."""

    def __init__(self, config: Message) -> None:
        super().__init__(config)
        self._hidden = {state.output_name for state in config.sequence_batching.state}

    def admit(self, request: Request) -> None:
        for name, (_, shape, _) in request.inputs.items():
            if shape[:1] != (1,):
                raise self._invalid(
                    f"input '{name}' must specify batch-size 1", f"Got shape {show(shape)}"
                )

    def for_client(self, request: Request, outputs: Tensors) -> Tensors:
        return {name: tensor for name, tensor in outputs.items() if name not in self._hidden}


def count_strings(request: Request) -> None:
    """Do the slow part of `Signature.admit` ahead of it. For a large request, on another thread."""
    request.string_counts = {
        name: _count(data, MAX_STRINGS)
        for name, (datatype, _, data) in request.inputs.items()
        if datatype == "BYTES"
    }


def _count(data: bytes, most: int) -> int | str:
    try:
        return len(split_strings(data, at_most=most + 1))
    except ValueError as error:
        return str(error)
