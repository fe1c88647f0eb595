"""Where sequences wait for a slot."""

from math import inf

from ropeway.core.channel import Channel, Outbox
from ropeway.core.priority import PriorityRequest
from ropeway.core.request_queue import RequestQueue
from ropeway.tensor_models.request import Request, class_of
from ropeway.tensor_models.scheduling.slots import SlotSequence


class Backlog:
    """Sequences without a slot, in the order of their START requests' priorities."""

    def __init__(self, max_size: int, aging_s: float) -> None:
        self._queue = RequestQueue[PriorityRequest[SlotSequence]](max_size, aging_s=aging_s)
        self._entries: dict[SlotSequence, PriorityRequest[SlotSequence]] = {}
        self._deadlines_s: dict[SlotSequence, float] = {}
        self.next_timeout_s = inf
        """No sequence times out before this."""
        # A sequence has no output of its own: each of its requests is answered by itself.
        self._unused_channel = Channel[None, None](Outbox())

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, sequence: SlotSequence) -> bool:
        return sequence in self._entries

    def push(self, sequence: SlotSequence, now: float, *, bounded: bool) -> SlotSequence | None:
        """Add a sequence. If the backlog is full, return the one that has lost its place."""
        priority = class_of(sequence.queue[0].priority)
        arrival = self._queue.next_arrival()
        entry = PriorityRequest(priority, arrival, sequence, self._unused_channel)
        self._entries[sequence] = entry
        for request in sequence.queue:
            self.watch_timeout(sequence, request)
        dropped = self._queue.push(entry, now, exempt=not bounded, caller=sequence.queue[0].caller)
        if dropped is None:
            return None
        self._forget(dropped.work)
        return dropped.work

    def watch_timeout(self, sequence: SlotSequence, request: Request) -> None:
        if request.timeout_us:
            deadline_s = request.arrived_s + request.timeout_us / 1e6
            self._deadlines_s[sequence] = min(deadline_s, self._deadlines_s.get(sequence, inf))
            self.next_timeout_s = min(deadline_s, self.next_timeout_s)

    def remove(self, sequence: SlotSequence, now: float) -> None:
        self._queue.remove(self._entries[sequence], now)
        self._forget(sequence)

    def pop(self, now: float) -> SlotSequence | None:
        entry = self._queue.first(now) if self._entries else None
        if entry is None:
            return None
        self.remove(entry.work, now)
        return entry.work

    def pop_timed_out(self, now: float) -> list[SlotSequence]:
        late = [sequence for sequence, due_s in self._deadlines_s.items() if due_s <= now]
        for sequence in late:
            self.remove(sequence, now)
        self.next_timeout_s = min(self._deadlines_s.values(), default=inf)
        return late

    def _forget(self, sequence: SlotSequence) -> None:
        del self._entries[sequence]
        self._deadlines_s.pop(sequence, None)
