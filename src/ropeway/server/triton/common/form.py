"""A request without its id and its data, which is all that changes between a sequence's steps."""

from dataclasses import dataclass
from typing import Any, Self

from ropeway.core.sequence import SequenceId
from ropeway.tensor_models.request import Request
from ropeway.tensor_models.tensors import Shape

# A transport remembers the forms of so many requests, by so many bytes of each at most.
MAX_FORMS = 4096
MAX_FORM_BYTES = 1024


@dataclass(frozen=True, slots=True)
class RequestForm:
    """Decoded and checked once, and filled in for each request that repeats it."""

    inputs: tuple[tuple[str, str, Shape], ...]
    output_names: tuple[str, ...]
    steering: tuple[SequenceId, bool, bool, int, int]
    parameters: dict[str, Any]

    @classmethod
    def of(cls, r: Request) -> Self:
        inputs = tuple([(name, tensor[0], tensor[1]) for name, tensor in r.inputs.items()])
        steering = r.sequence_id, r.start, r.end, r.priority, r.timeout_us
        return cls(inputs, r.output_names, steering, r.parameters.copy())

    def fill(self, request_id: str, data: list[bytes]) -> Request:
        inputs = {}
        for index, (name, datatype, shape) in enumerate(self.inputs):
            inputs[name] = datatype, shape, data[index]
        sequence_id, start, end, priority, timeout_us = self.steering
        return Request(
            inputs, self.output_names, request_id, sequence_id, start, end, priority, timeout_us,
            self.parameters.copy(),
        )  # fmt: skip
