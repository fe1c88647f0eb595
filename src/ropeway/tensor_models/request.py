"""A request to a tensor model, and the responses that it gets."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeAlias

from ropeway.core.errors import RopewayError
from ropeway.core.priority import Priority
from ropeway.core.sequence import SequenceId
from ropeway.tensor_models.tensors import Tensors

Phases: TypeAlias = tuple[float, float, float]
"""The seconds that an execution spent in the model, on its inputs, and on its outputs."""

WIRE_PRIORITIES = {
    Priority.CRITICAL: 1,
    Priority.HIGH: 2,
    Priority.NORMAL: 3,
    Priority.BACKGROUND: 4,
}
_CLASSES = {0: Priority.NORMAL} | {number: name for name, number in WIRE_PRIORITIES.items()}


def class_of(wire_priority: int) -> Priority:
    return _CLASSES.get(wire_priority, Priority.BACKGROUND)


@dataclass(slots=True)
class Response:
    """Outputs, an error, or neither: a decoupled model may end a request with a bare `final`."""

    outputs: Tensors | None = None
    error: RopewayError | None = None
    final: bool = True
    parameters: dict[str, Any] | None = None


def ignore(*_: object) -> None:
    pass


@dataclass(slots=True, eq=False)
class Request:
    """An inference request. Once accepted, `respond` gets exactly one final response, last."""

    inputs: Tensors
    output_names: tuple[str, ...] = ()
    id: str = ""
    sequence_id: SequenceId = 0
    start: bool = False
    end: bool = False
    priority: int = 0
    timeout_us: int = 0
    parameters: dict[str, Any] = field(default_factory=dict)
    respond: Callable[[Response], None] = ignore
    on_backlog: Callable[[], None] = ignore
    """Called if its sequence has to wait for a slot."""
    caller: str | None = None
    """Stands for its API key."""
    streams: bool | None = None
    """Whether its route is one that streams. None for a gRPC stream, which carries both kinds."""
    string_counts: dict[str, int | str] | None = None
    """Of BYTES inputs, or why one is malformed, if that has been worked out off the loop."""

    # The model keeps the rest.
    key: int = field(default_factory=count(1).__next__)
    """Names the request to an instance's process."""
    model_inputs: Tensors = field(default_factory=dict)
    """`inputs` with the controls and the state."""
    rows: int = 1
    """0 for the padding that fills an idle slot."""
    input_bytes: int = 0
    cancelled: bool = False
    finished: bool = False
    arrived_s: float = 0.0
    waiting_since_s: float = 0.0
    """When the delay that a batch may gather for began."""
    started_s: float = 0.0
    phases: Phases | None = None
    """Of its execution; in an ensemble, the sums over its steps."""
