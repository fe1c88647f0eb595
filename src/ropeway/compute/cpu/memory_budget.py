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

    byte_count: int = 0

    def release(self) -> None:
        self.byte_count = 0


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
    def reserved_bytes(self) -> int:
        return sum(reservation.byte_count for reservation in self._reservations)

    @contextmanager
    def reserving(self) -> Iterator[tuple[Reservation, int]]:
        """Yields an empty reservation and the bytes that are free. Fill it in within the block."""
        with self._lock:
            reserved_bytes, available_bytes = self.reserved_bytes, self._measure()
            # What is available has shrunk by an unknown part of what is reserved.
            if not reserved_bytes or available_bytes > self._capacity_bytes:
                self._capacity_bytes = available_bytes
            unreserved_bytes = min(self._capacity_bytes, self.limit_bytes) - reserved_bytes
            self._reservations.add(reservation := Reservation())
            yield reservation, max(0, min(unreserved_bytes, available_bytes))


PROCESS_MEMORY = MemoryBudget()
