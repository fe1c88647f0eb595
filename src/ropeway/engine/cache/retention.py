"""Prompt-cache retention: which prefixes are evicted last, and until when.

Retained prefixes form a tree. A lease is on a tip, and each node counts its leases and its retained
children, so any number of conversations share the nodes of one system prompt.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from math import inf

from ropeway.engine.cache.prefixes import HASH_BYTES

_LEAST_SWEEP_GAP_S = 1.0


@dataclass(slots=True)
class _Node:
    parent: bytes | None
    holder_count: int = 1


class Retention:
    """Leases on prefixes. Past `max_size` nodes and leases, the oldest leases end early.

    `on_change` gets the hash of each prefix that becomes or ceases to be retained, tails first.
    """

    def __init__(self, max_size: int, on_change: Callable[[bytes], None]) -> None:
        self._max_size = max_size
        self._on_change = on_change
        self._nodes: dict[bytes, _Node] = {}
        self._expiries_s: dict[tuple[Hashable, bytes], float] = {}
        """Of each lease, by owner and tip. The least recently renewed comes first."""
        self._tips_of: dict[Hashable, set[bytes]] = {}
        self._now = 0.0
        self._next_sweep_s = inf

    def covers(self, key: bytes) -> bool:
        return key[:HASH_BYTES] in self._nodes

    def expire(self, now: float) -> None:
        """Call it at each tick: this is also how it knows the time."""
        self._now = now
        if now < self._next_sweep_s:
            return
        for lease in [lease for lease, due_s in self._expiries_s.items() if due_s <= now]:
            self._end(*lease)
        next_due_s = min(self._expiries_s.values(), default=inf)
        self._next_sweep_s = max(next_due_s, now + _LEAST_SWEEP_GAP_S)

    def keep(self, owner: Hashable, hashes: Sequence[bytes], duration_s: float) -> None:
        """Retain the prefix whose pages have these hashes."""
        lease, due_s = (owner, hashes[-1]), self._now + duration_s
        if lease in self._expiries_s:
            self._expiries_s[lease] = max(due_s, self._expiries_s.pop(lease))
            return
        branch = self._hold(hashes)
        if branch and self._expiries_s.get((owner, branch), inf) <= due_s:
            self._end(owner, branch)  # the turn before, which this one outlasts
        self._expiries_s[lease] = due_s
        self._tips_of.setdefault(owner, set()).add(hashes[-1])
        self._next_sweep_s = min(self._next_sweep_s, due_s)
        leases = self._expiries_s
        while len(self._nodes) + len(leases) > self._max_size and len(leases) > 1:
            self._end(*next(iter(leases)))

    def release(self, owner: Hashable) -> None:
        for tip in list(self._tips_of.get(owner, ())):
            self._end(owner, tip)

    def _hold(self, hashes: Sequence[bytes]) -> bytes | None:
        """Returns the longest part of the prefix that was retained already."""
        for index in reversed(range(len(hashes))):
            if node := self._nodes.get(hashes[index]):
                node.holder_count += 1
                return hashes[index]
            self._nodes[hashes[index]] = _Node(hashes[index - 1] if index else None)
            self._on_change(hashes[index])
        return None

    def _end(self, owner: Hashable, tip: bytes) -> None:
        del self._expiries_s[owner, tip]
        self._tips_of[owner].remove(tip)
        if not self._tips_of[owner]:
            del self._tips_of[owner]
        prefix: bytes | None = tip
        while prefix:
            node = self._nodes[prefix]
            node.holder_count -= 1
            if node.holder_count:
                return
            del self._nodes[prefix]
            self._on_change(prefix)
            prefix = node.parent
