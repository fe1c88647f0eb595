"""The memory that a process may promise to its models' weights and pools."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Lock
from weakref import WeakSet

from ropeway.compute.cpu.machine import usable_memory_bytes


@dataclass(eq=False)
class Reservation:
    """One model's part of a budget. It holds until it is released or collected."""

    firm_bytes: int = 0
    """The weights, and a pool whose size was asked for. No other model may count on these."""
    default_bytes: int = 0
    """Pools that were sized to the memory. Other models keep out of these where they can."""

    def release(self) -> None:
        self.firm_bytes = self.default_bytes = 0


class MemoryBudget:
    """Keeps count of what is promised. The system cannot: a pool takes no memory until it is used.

    `measure` gives the bytes that the system has available now.
    """

    def __init__(self, measure: Callable[[], int] = usable_memory_bytes) -> None:
        self.limit_bytes = sys.maxsize
        """This process's share, where several divide a machine."""
        self._measure = measure
        self._capacity_bytes = 0
        self._reservations = WeakSet[Reservation]()
        self._lock = Lock()

    @property
    def firm_bytes(self) -> int:
        return sum(reservation.firm_bytes for reservation in self._reservations)

    @property
    def capacity_bytes(self) -> int:
        """What one model could have alone, as of the latest `reserving`."""
        return min(self._capacity_bytes, self.limit_bytes)

    @contextmanager
    def reserving(self) -> Iterator[tuple[Reservation, int, int]]:
        """Yields an empty reservation, to be filled in within the block, and two counts of bytes:
        those that are free, and those of them that no other model's default pool may grow into."""
        with self._lock:
            firm_bytes, available_bytes = self.firm_bytes, self._measure()
            default_bytes = sum(reservation.default_bytes for reservation in self._reservations)
            # What is available has shrunk by an unknown part of what is reserved.
            if not firm_bytes or available_bytes > self._capacity_bytes:
                self._capacity_bytes = available_bytes
            left_bytes = self.capacity_bytes - firm_bytes
            self._reservations.add(reservation := Reservation())
            yield (
                reservation,
                max(0, min(left_bytes, available_bytes)),
                max(0, min(left_bytes - default_bytes, available_bytes)),
            )
