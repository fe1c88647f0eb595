"""The bounded priority queue in which requests wait, age and time out.

Entries of one class wait in a lane in order of arrival, so along a lane they are ever younger and
ever less urgent, however far they have aged. Whatever is asked of the queue is then found at the
end of some lane: nothing is scanned or re-sorted, and no cost grows with the number waiting.
"""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from ropeway.core.priority import Priority, PriorityRequest

EntryT = TypeVar("EntryT", bound=PriorityRequest[Any])


class RequestQueue(Generic[EntryT]):
    """Owns no clock or lock. `aging_s` and `timeout_s` are off at 0 or less."""

    def __init__(self, max_size: int, *, aging_s: float = 0.0, timeout_s: float = 0.0) -> None:
        self._max_size = max_size
        self._aging_s = aging_s
        self._timeout_s = timeout_s
        self._arrival_count = 0
        self._bounded_lanes = [OrderedDict[int, EntryT]() for _ in Priority]
        self._exempt_lanes = [OrderedDict[int, EntryT]() for _ in Priority]
        self._lanes = self._bounded_lanes + self._exempt_lanes
        # Out of arrival order, so in no lane. They are few: each is of a request that has run.
        self._requeued: dict[int, EntryT] = {}
        self._home_of: dict[int, dict[int, EntryT]] = {}

    def __len__(self) -> int:
        return len(self._home_of)

    def __contains__(self, entry: EntryT) -> bool:
        return entry.arrival in self._home_of

    def next_arrival(self, count: int = 1) -> int:
        """The arrival number for the entry about to be pushed, the first of `count` in a row."""
        self._arrival_count += count
        return self._arrival_count - count

    def push(self, entry: EntryT, now: float, *, exempt: bool = False) -> EntryT | None:
        """Add a new entry. If that overfills the queue, drop and return the least urgent, newest.

        An `exempt` entry never times out and doesn't count toward the bound.
        """
        lanes = self._exempt_lanes if exempt else self._bounded_lanes
        self._insert(entry, lanes[entry.priority], now)
        if sum(map(len, self._bounded_lanes)) <= self._max_size:
            return None
        tails = (next(reversed(lane.values())) for lane in self._bounded_lanes if lane)
        dropped = max(tails, key=lambda tail: self._place(tail, now))
        self.remove(dropped, now)
        return dropped

    def requeue(self, entry: EntryT, now: float) -> None:
        """Put back a preempted entry, exempt, with the arrival number and the age that it had."""
        self._insert(entry, self._requeued, now)

    def remove(self, entry: EntryT, now: float) -> None:
        del self._home_of.pop(entry.arrival)[entry.arrival]
        entry.waited_s += now - entry.queued_at_s

    def first(self, now: float) -> EntryT | None:
        """The entry to serve next, counting age."""
        return min(self._heads(), key=lambda head: self._place(head, now), default=None)

    def first_as_submitted(self) -> EntryT | None:
        """The entry that would be first if none had aged."""
        return min(self._heads(), default=None)

    def aged_class(self, priority: Priority, waited_s: float) -> int:
        """The class that a request has reached after waiting so long."""
        if priority >= Priority.HIGH or not 0 < self._aging_s <= waited_s:
            return priority
        return int(min(priority + waited_s // self._aging_s, Priority.HIGH))

    def pop_expired(self, now: float) -> Iterator[EntryT]:
        """Remove and yield the entries that have waited out the timeout."""
        while (oldest := self._next_to_expire()) and now >= oldest.queued_at_s + self._timeout_s:
            self.remove(oldest, now)
            yield oldest

    def next_expiry(self) -> float | None:
        oldest = self._next_to_expire()
        return oldest.queued_at_s + self._timeout_s if oldest else None

    def _next_to_expire(self) -> EntryT | None:
        if self._timeout_s <= 0 or not self._home_of:
            return None
        heads = (next(iter(lane.values())) for lane in self._bounded_lanes if lane)
        return min(heads, key=lambda head: head.arrival, default=None)

    def _insert(self, entry: EntryT, home: dict[int, EntryT], now: float) -> None:
        entry.queued_at_s = now
        home[entry.arrival] = entry
        self._home_of[entry.arrival] = home

    def _heads(self) -> list[EntryT]:
        heads = [next(iter(lane.values())) for lane in self._lanes if lane]
        return [*heads, *self._requeued.values()]

    def _place(self, entry: EntryT, now: float) -> tuple[int, int]:
        waited_s = entry.waited_s + now - entry.queued_at_s
        return -self.aged_class(entry.priority, waited_s), entry.arrival
