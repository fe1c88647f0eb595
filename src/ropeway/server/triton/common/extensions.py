"""The parameters of single tensors, which put them in shared memory or ask for their classes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ropeway.core.errors import InvalidRequestError
from ropeway.server.access import Caller
from ropeway.server.triton.common import limits
from ropeway.server.triton.common.classification import Labels, classified
from ropeway.server.triton.common.shared_memory import SharedMemory, Span
from ropeway.tensor_models.errors import ReportedError
from ropeway.tensor_models.model import Model
from ropeway.tensor_models.request import Request, Response
from ropeway.tensor_models.signature import count_strings

REGION = "shared_memory_region"
_OFFSET, _SIZE = "shared_memory_offset", "shared_memory_byte_size"
_CLASSIFICATION = "classification"
PARAMETERS = frozenset({REGION, _OFFSET, _SIZE, _CLASSIFICATION})


@dataclass(slots=True)
class TensorOptions:
    """What one request asks of the extensions, by tensor. Most requests have none."""

    inputs: dict[str, Span] = field(default_factory=dict)
    outputs: dict[str, Span] = field(default_factory=dict)
    class_counts: dict[str, int] = field(default_factory=dict)

    @property
    def input_bytes(self) -> int:
        return sum(span.size_bytes for span in self.inputs.values())

    def add_input(self, name: str, parameters: Mapping[str, Any], has_data: bool) -> None:
        if span := _span(name, parameters):
            if has_data:
                raise InvalidRequestError(f"input '{name}' can't have both '{REGION}' and data")
            self.inputs[name] = span

    def add_output(self, name: str, parameters: Mapping[str, Any]) -> None:
        if span := _span(name, parameters):
            for other in (_CLASSIFICATION, "binary_data"):
                if parameters.get(other):
                    raise InvalidRequestError(f"Output can't set both '{REGION}' and '{other}'")
            self.outputs[name] = span
        elif count := _count(name, parameters, _CLASSIFICATION):
            self.class_counts[name] = count


@dataclass(frozen=True, slots=True)
class Prepared:
    """A request's work for the extensions, once all that can be checked beforehand has been."""

    read_inputs: Callable[[], None]
    """Copies them into the request. It may be called on another thread."""
    finish: Callable[[Response], Response]
    """Classifies outputs, and moves others to their regions, which leaves them with no data."""


@dataclass(frozen=True, slots=True)
class Extensions:
    """The state that the extensions keep, which all transports share."""

    shared_memory: SharedMemory
    labels: Labels

    def prepare(
        self, caller: Caller, model: Model, request: Request, options: TensorOptions
    ) -> Prepared:
        spans = *options.inputs.values(), *options.outputs.values()
        regions = {span: self.shared_memory.find(caller, span) for span in spans}
        if options.input_bytes > limits.MAX_REQUEST_BYTES:
            size = f"{limits.MAX_REQUEST_BYTES >> 20} MiB"
            raise InvalidRequestError(f"the inputs in shared memory are larger than {size}")
        specs, is_batched = model.signature.outputs, model.signature.max_batch_size > 0
        labels = {}
        for name in options.class_counts.keys() & specs.keys():  # The model refuses the others.
            _check_classifiable(specs[name].datatype)
            labels[name] = self.labels.of(model, name)

        def read_inputs() -> None:
            for name, span in options.inputs.items():
                request.inputs[name] = *request.inputs[name][:2], regions[span].read(span)
            if options.inputs:
                count_strings(request)

        def finish(response: Response) -> Response:
            if not response.outputs:
                return response
            outputs = dict(response.outputs)
            for name, tensor in response.outputs.items():
                if span := options.outputs.get(name):
                    _check_room(name, span, len(tensor[2]))
                    regions[span].write(span, tensor[2])
                    outputs[name] = tensor[0], tensor[1], b""
                elif count := options.class_counts.get(name):
                    _check_classifiable(tensor[0])
                    outputs[name] = classified(tensor, count, labels.get(name, []), is_batched)
            return replace(response, outputs=outputs)

        return Prepared(read_inputs, finish)


def _span(tensor_name: str, parameters: Mapping[str, Any]) -> Span | None:
    if parameters.keys().isdisjoint((REGION, _OFFSET, _SIZE)):
        return None
    if type(parameters.get(REGION)) is not str or _SIZE not in parameters:
        raise InvalidRequestError(
            f"'{tensor_name}' must have both '{REGION}', a string, and '{_SIZE}'", REGION
        )
    offset, size_bytes = (_count(tensor_name, parameters, name) for name in (_OFFSET, _SIZE))
    return Span(parameters[REGION], offset, size_bytes)


def _count(tensor_name: str, parameters: Mapping[str, Any], name: str) -> int:
    value = parameters.get(name, 0)
    if type(value) is not int or value < 0:
        raise InvalidRequestError(
            f"invalid value for '{name}' of '{tensor_name}': expected an integer, not negative",
            name,
        )
    return value


def _check_classifiable(datatype: str) -> None:
    if datatype in ("BOOL", "BYTES"):
        raise InvalidRequestError(
            f"class result not available for output due to unsupported type '{datatype}'"
        )


def _check_room(name: str, span: Span, size_bytes: int) -> None:
    if size_bytes > span.size_bytes:
        raise ReportedError(
            f"shared memory size specified with the request for output '{name}' ({span.size_bytes} "
            f"bytes) should be at least {size_bytes} bytes to hold the results",
            "INTERNAL",
        )
