"""What the sequence scheduler and the stateless one have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from ropeway.core.errors import RopewayError
from ropeway.core.sequence import SequenceId
from ropeway.tensor_models.request import Request, Response
from ropeway.tensor_models.tensors import Tensors

EndReason: TypeAlias = Literal["expired", "cancelled"]


@dataclass(slots=True)
class Batch:
    instance: int
    requests: list[Request]


@dataclass(slots=True)
class Notices:
    """What a scheduler has to tell others. It calls nobody, so nobody can re-enter it."""

    failed: list[tuple[Request, RopewayError]] = field(default_factory=list)
    backlogged: list[Request] = field(default_factory=list)
    ended: list[tuple[int, SequenceId, EndReason]] = field(default_factory=list)
    """(instance, sequence, reason) for each sequence that ended without an END request."""
    parked: list[tuple[SequenceId, Tensors]] = field(default_factory=list)
    """Sequences that the scheduler has forgotten, with their state, to be resumed later."""


class Scheduler(ABC):
    """A model's scheduler: `plan` gives each instance at most one batch; `commit` takes it back.

    `now` is seconds on the caller's clock. Call `plan` after anything else, and at
    `next_deadline`, which may be infinite.
    """

    def __init__(self, instance_count: int) -> None:
        self._busy = [False] * instance_count
        self._down = [False] * instance_count
        self._notices: Notices | None = None

    @abstractmethod
    def submit(self, request: Request, now: float) -> None:
        """Queue a request, or raise and change nothing."""

    @abstractmethod
    def cancel(self, request: Request, now: float) -> None:
        """React to `request.cancelled`. A running request is left to the model."""

    @abstractmethod
    def plan(self, now: float) -> list[Batch]: ...

    @abstractmethod
    def commit(self, batch: Batch, rescheduled: set[Request], now: float) -> None:
        """Free the batch's instance, after `record` has seen the responses sent so far."""

    @abstractmethod
    def next_deadline(self) -> float: ...

    @abstractmethod
    def fail_waiting(self, error: RopewayError, now: float, instance: int) -> None:
        """Fail what only `instance` could run."""

    def record(self, request: Request, response: Response) -> Response:
        """Take note of a model's response, and return what the client is to get for it."""
        return response

    def instance_lost(self, instance: int, error: RopewayError, now: float) -> None:
        """Its process has died. Commit its batch first."""
        self._down[instance] = True

    def instance_restarted(self, instance: int) -> None:
        self._down[instance] = False

    def take_notices(self) -> Notices | None:
        notices, self._notices = self._notices, None
        return notices

    def _notify(self) -> Notices:
        self._notices = self._notices or Notices()
        return self._notices
