"""The bounded priority queue in which requests wait, age and time out.

Entries of one class wait in a lane in order of arrival, so along a lane they are ever younger and
ever less urgent, however far they have aged. Whatever is asked of the queue is then found at the
end of some lane: nothing is scanned or re-sorted, and no cost grows with the number waiting.

A lane is as urgent as its oldest entry. Among the most urgent, the caller with the fewest requests
running goes first, so that callers get equal shares of the batch however long their requests are.
Callers that are level take turns.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, Generic, TypeVar

from ropeway.core.priority import Priority, PriorityRequest

EntryT = TypeVar("EntryT", bound=PriorityRequest[Any])


class _Lane(Generic[EntryT]):
    __slots__ = ("_by_caller", "_entries")

    def __init__(self) -> None:
        self._entries = OrderedDict[int, tuple[EntryT, str | None]]()
        self._by_caller = OrderedDict[str | None, OrderedDict[int, EntryT]]()  # in turn order

    def __len__(self) -> int:
        return len(self._entries)

    def append(self, entry: EntryT, caller: str | None) -> None:
        self._entries[entry.arrival] = entry, caller
        self._by_caller.setdefault(caller, OrderedDict())[entry.arrival] = entry

    def remove(self, entry: EntryT) -> None:
        _, caller = self._entries.pop(entry.arrival)
        had_its_turn = entry.arrival == next(iter(self._by_caller[caller]))
        del self._by_caller[caller][entry.arrival]
        if not self._by_caller[caller]:
            del self._by_caller[caller]
        elif had_its_turn:
            self._by_caller.move_to_end(caller)

    def oldest(self) -> EntryT:
        return next(iter(self._entries.values()))[0]

    def newest(self) -> EntryT:
        return next(reversed(self._entries.values()))[0]

    def next_in_turn(self, running_counts: Mapping[str | None, int]) -> tuple[int, EntryT]:
        """The least busy caller's running count and entry. It stops at the first with none."""
        turns = []
        for caller, own in self._by_caller.items():
            turns.append((count := running_counts.get(caller, 0), next(iter(own.values()))))
            if not count:
                break
        return min(turns, key=itemgetter(0))

    def newest_of_greediest(self) -> EntryT:
        own = max(self._by_caller.values(), key=lambda own: (len(own), next(reversed(own))))
        return next(reversed(own.values()))

    def would_be_greediest(self, caller: str | None) -> bool:
        """Whether one more entry would give the caller most. The newest wins a tie."""
        count = len(self._by_caller.get(caller, ())) + 1
        return all(len(own) <= count for own in self._by_caller.values())


class RequestQueue(Generic[EntryT]):
    """A priority queue with no clock or lock. `aging_s` and `timeout_s` are off at 0 or less.

    `running_counts` is by caller, and the queue's owner keeps it up to date.
    """

    def __init__(
        self,
        max_size: int,
        *,
        aging_s: float = 0.0,
        timeout_s: float = 0.0,
        running_counts: Mapping[str | None, int] | None = None,
    ) -> None:
        self._running_counts = {} if running_counts is None else running_counts
        self._max_size = max_size
        self._aging_s = aging_s
        self._timeout_s = timeout_s
        self._arrival_count = 0
        self._bounded_lanes = [_Lane[EntryT]() for _ in Priority]
        self._exempt_lanes = [_Lane[EntryT]() for _ in Priority]
        # Those with entries. A requeued entry is out of arrival order, so it has a lane of its own.
        # Such lanes are few: each is of a request that has run.
        self._occupied_lanes: dict[_Lane[EntryT], None] = {}
        self._lane_of: dict[int, _Lane[EntryT]] = {}

    def __len__(self) -> int:
        return len(self._lane_of)

    def __contains__(self, entry: EntryT) -> bool:
        return entry.arrival in self._lane_of

    @property
    def may_be_full(self) -> bool:
        """Whether it is full if exempt entries count too. Needs no lock."""
        return len(self) >= self._max_size

    def would_drop(self, priority: Priority, now: float, caller: str | None = None) -> bool:
        """Whether `push` would drop the newcomer itself."""
        lanes = self._bounded_lanes
        return (
            sum(map(len, lanes)) >= self._max_size
            and all(-self._place(lane.newest(), now)[0] >= priority for lane in lanes if lane)
            and lanes[priority].would_be_greediest(caller)
        )

    def next_arrival(self, count: int = 1) -> int:
        """The arrival number for the entry about to be pushed, the first of `count` in a row."""
        self._arrival_count += count
        return self._arrival_count - count

    def push(
        self, entry: EntryT, now: float, *, exempt: bool = False, caller: str | None = None
    ) -> EntryT | None:
        """Add a new entry. If that overfills the queue, drop and return one.

        It is of the least urgent class, and the newest of the caller with most waiting in it. An
        `exempt` entry never times out and doesn't count toward the bound.
        """
        lanes = self._exempt_lanes if exempt else self._bounded_lanes
        self._insert(entry, lanes[entry.priority], now, caller)
        if sum(map(len, self._bounded_lanes)) <= self._max_size:
            return None
        last = max(
            filter(None, self._bounded_lanes), key=lambda lane: self._place(lane.newest(), now)
        )
        self.remove(dropped := last.newest_of_greediest(), now)
        return dropped

    def requeue(self, entries: Sequence[EntryT], now: float, caller: str | None = None) -> None:
        """Put back preempted entries, exempt, with the arrival numbers and the age that they had.

        They are of one class and age, and in order of arrival.
        """
        lane = _Lane[EntryT]()
        for entry in entries:
            self._insert(entry, lane, now, caller)

    def remove(self, entry: EntryT, now: float) -> None:
        lane = self._lane_of.pop(entry.arrival)
        lane.remove(entry)
        if not lane:
            del self._occupied_lanes[lane]
        entry.waited_s += now - entry.queued_at_s

    def first(self, now: float) -> EntryT | None:
        """The entry to serve next, counting age."""
        return self._first_by(lambda oldest: self._place(oldest, now))

    def first_as_submitted(self) -> EntryT | None:
        """The entry that would be first if none had aged."""
        return self._first_by(lambda oldest: (-oldest.priority, oldest.arrival))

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

    def _first_by(self, place_of: Callable[[EntryT], tuple[int, int]]) -> EntryT | None:
        if not self._occupied_lanes:
            return None
        offers = []
        for lane in self._occupied_lanes:
            urgency, arrival = place_of(lane.oldest())
            running_count, entry = lane.next_in_turn(self._running_counts)
            offers.append((urgency, running_count, arrival, entry))
        return min(offers)[-1]

    def _next_to_expire(self) -> EntryT | None:
        if self._timeout_s <= 0 or not self._lane_of:
            return None
        heads = (lane.oldest() for lane in self._bounded_lanes if lane)
        return min(heads, key=lambda head: head.arrival, default=None)

    def _insert(self, entry: EntryT, lane: _Lane[EntryT], now: float, caller: str | None) -> None:
        entry.queued_at_s = now
        lane.append(entry, caller)
        self._occupied_lanes[lane] = None
        self._lane_of[entry.arrival] = lane

    def _place(self, entry: EntryT, now: float) -> tuple[int, int]:
        waited_s = entry.waited_s + now - entry.queued_at_s
        return -self.aged_class(entry.priority, waited_s), entry.arrival
