"""The contract between a scheduled model and the instances that run its batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

from ropeway.core.errors import RopewayError
from ropeway.core.sequence import SequenceId
from ropeway.tensor_models.request import Request, Response

Answers: TypeAlias = list[tuple[Request, Response]]
Span: TypeAlias = tuple[float, float]
"""When the model's own work on a batch began and ended, on the monotonic clock."""


class Execution(NamedTuple):
    answers: Answers
    rescheduled: set[Request]
    span: Span | None
    """None if the batch does not count as executed."""


class InstanceListener(Protocol):
    """What an instance reports to: on the event loop, never from inside a call to it."""

    def on_answers(self, instance: int, answers: Answers) -> None:
        """Responses that the model sent by itself, during an execution or after it."""

    def on_executed(self, instance: int, execution: Execution) -> None: ...

    def on_lost(self, instance: int, unanswered: list[Request], error: RopewayError) -> None:
        """The instance has died, and is restarting."""

    def on_restart(self, instance: int, error: RopewayError | None) -> None:
        """It is back or, given an error, will try again."""


class Instance(ABC):
    """One copy of a model, which reports to `listener` under `index`."""

    def __init__(self, listener: InstanceListener, index: int) -> None:
        self._listener = listener
        self._index = index

    async def start(self) -> None:  # noqa: B027
        """Get ready for the first batch."""

    @abstractmethod
    def execute(self, requests: list[Request]) -> None:
        """Start on a batch and return. One batch runs at a time."""

    def notice_cancelled(self, request: Request) -> None:  # noqa: B027
        """Let the model know, if it has a copy of this request."""

    @abstractmethod
    def notice_sequence_end(self, sequence_id: SequenceId, reason: str) -> None:
        """Let the model know, before any later batch."""

    @abstractmethod
    async def close(self) -> None:
        """Stop. The listener hears nothing after this returns."""


MakeInstance: TypeAlias = Callable[[InstanceListener, int], Instance]
