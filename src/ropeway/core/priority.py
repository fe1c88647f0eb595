"""Priority classes, and the queue entry that carries one."""

from dataclasses import dataclass, field
from enum import IntEnum
from functools import total_ordering
from typing import Any, Generic, TypeVar

from ropeway.core.channel import Channel

WorkT = TypeVar("WorkT")


class Priority(IntEnum):
    """How urgent a request is. A greater class is served first."""

    BACKGROUND = 0
    NORMAL = 1
    HIGH = 2
    CRITICAL = 3


@total_ordering
@dataclass(eq=False, slots=True)
class PriorityRequest(Generic[WorkT]):
    """A queue entry. Entries compare by priority and arrival alone; the lesser is served first."""

    priority: Priority
    """The class it was submitted in. Aging never changes this."""
    arrival: int
    work: WorkT
    channel: Channel[Any, Any]
    queued_at_s: float = field(default=0.0, init=False)
    waited_s: float = field(default=0.0, init=False)
    """Time spent waiting before `queued_at_s`, or in all if it is not queued now."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, PriorityRequest):
            return NotImplemented
        return (self.priority, self.arrival) == (other.priority, other.arrival)

    def __lt__(self, other: "PriorityRequest[Any]") -> bool:
        return (-self.priority, self.arrival) < (-other.priority, other.arrival)

    def __hash__(self) -> int:
        return self.arrival
