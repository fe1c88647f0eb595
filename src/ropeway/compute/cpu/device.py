"""The process's CPU, which lends its threads and its memory to models."""

import os
import threading
from dataclasses import dataclass, field
from itertools import count
from weakref import WeakValueDictionary

from ropeway.compute.cpu import _native
from ropeway.compute.cpu.machine import open_cpu
from ropeway.compute.cpu.memory_budget import MemoryBudget
from ropeway.compute.cpu.turns import Turns


@dataclass(eq=False)
class ThreadPool:
    """Compute threads, which end when the last model that has used them is closed."""

    cpu: _native.Cpu
    in_use: threading.Lock = field(default_factory=threading.Lock)


class Device:
    """The thread pools, the memory budget and the turn-taking that all models in a process share.

    Models that take turns use one pool. There is another only for another count of threads, or
    for work that runs at the same time: a load, or a tick beside one that is stuck or leaves room.
    """

    def __init__(self) -> None:
        self.memory = MemoryBudget()
        self.reset_threads()

    def reset_threads(self) -> None:
        """Start with no pool and no turn, as a forked child must: it has none of the threads."""
        self.turns = Turns()
        self._pools = WeakValueDictionary[int, ThreadPool]()
        """The oldest first."""
        self._pool_numbers = count()
        self._lock = threading.Lock()

    @property
    def has_several_pools(self) -> bool:
        return len(self._pools) > 1

    def acquire_pool(self, instruction_set: str, thread_count: int) -> ThreadPool:
        """The oldest idle pool, or else a new one. The caller is to release its `in_use`."""
        with self._lock:
            for pool in self._pools.values():
                kind = pool.cpu.instruction_set, pool.cpu.thread_count
                if kind == (instruction_set, thread_count) and pool.in_use.acquire(blocking=False):
                    return pool
            pool = ThreadPool(open_cpu(thread_count, instruction_set))
            self._pools[next(self._pool_numbers)] = pool
            pool.in_use.acquire()
            return pool


DEVICE = Device()
os.register_at_fork(after_in_child=DEVICE.reset_threads)
