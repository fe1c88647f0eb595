"""The order in which the engines of a process get its cores, a tick at a time."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ropeway.core.priority import Priority

AGING_S = 0.25
"""The wait for a turn that is worth one class of priority."""
GRACE_S = 0.002
"""How long an engine keeps its place while it plans its next tick. Without this the other engine
would be the only one waiting at every change of turn, however urgent the first."""
LONGEST_TURN_S = 1.0
"""A tick that runs longer may be stuck, so the others stop waiting and run beside it."""

_RUNNING = -math.inf


class _Place(NamedTuple):
    rank_s: float
    """The least goes first."""
    core_share: float
    expires_s: float


class TurnQueue:
    """Decides whose tick may run. It owns no thread, lock or clock.

    Ticks run side by side as long as their shares of the cores add up to no more than 1. After a
    tick, its engine queues as if it had come that much later, up to one class's worth. So equals
    share time, not ticks, and short decodes keep their pace beside another model's bulk work.
    """

    def __init__(self) -> None:
        self._places: dict[object, _Place] = {}
        self._started_s: dict[object, float] = {}
        self._due_s: dict[object, float] = {}
        """When the others will have had as much time as each one's last tick took."""

    def join(self, owner: object, core_share: float, priority: Priority, now: float) -> None:
        due_s = max(now, self._due_s.pop(owner, now))
        self._places[owner] = _Place(due_s - priority * AGING_S, core_share, math.inf)

    def try_start(self, owner: object, now: float) -> float | None:
        """Starts the turn and returns None, or returns when to try again if nothing changes."""
        places = self._places = {k: p for k, p in self._places.items() if p.expires_s > now}
        mine = places[owner]
        ahead = [place for place in places.values() if place.rank_s < mine.rank_s]
        if ahead and math.fsum(place.core_share for place in (mine, *ahead)) > 1:
            return min(place.expires_s for place in ahead)
        places[owner] = _Place(_RUNNING, mine.core_share, now + LONGEST_TURN_S)
        self._started_s[owner] = now
        return None

    def finish(self, owner: object, core_share: float, priority: Priority, now: float) -> None:
        due_s = now + min(now - self._started_s.pop(owner, now), AGING_S)
        self._due_s = {k: s for k, s in self._due_s.items() if s > now} | {owner: due_s}
        self._places[owner] = _Place(due_s - priority * AGING_S, core_share, now + GRACE_S)


class Turns:
    """A `TurnQueue` on the real clock, for which threads wait."""

    def __init__(self) -> None:
        self._queue = TurnQueue()
        self._changed = threading.Condition(threading.Lock())

    @contextmanager
    def take(self, core_share: float, priority: Priority) -> Iterator[None]:
        """Waits for the calling thread's turn, which lasts as long as the block."""
        owner = threading.get_ident()
        try:
            with self._changed:
                self._queue.join(owner, core_share, priority, time.monotonic())
                self._changed.notify_all()  # It may be less urgent than the place that it had kept.
                while (retry_s := self._queue.try_start(owner, time.monotonic())) is not None:
                    self._changed.wait(min(retry_s - time.monotonic(), LONGEST_TURN_S))
            yield
        finally:
            with self._changed:
                self._queue.finish(owner, core_share, priority, time.monotonic())
                self._changed.notify_all()
