"""The one budget of bytes for all requests that are being read or prepared, on any transport.

Bytes count as they arrive, and not as they are announced, so it takes data to fill the budget.
When it is full, uploads that have fallen behind give way. Only then is a request refused.
"""

import threading
from collections.abc import Callable
from time import monotonic

from ropeway.core.errors import BackpressureError

MAX_BYTES = 512 << 20  # Eight of the largest requests.
SMALL_REQUEST_BYTES = 64 << 10
RESERVE_BYTES = 64 << 20
"""Beyond `MAX_BYTES`, for small requests alone, so that large ones cannot shut them out."""
MIN_BYTES_PER_S = 1 << 20
_SLACK_S = 1.0  # The most that an upload is counted as ahead of that rate, or behind it.

_of_thread = threading.local()


class RequestBudget:
    def __init__(self) -> None:
        self.used_bytes = 0
        self.uploads: dict[Lease, Callable[[BackpressureError], None]] = {}
        """The leases of requests that are still arriving, and how to end each."""

    @staticmethod
    def of_this_loop() -> "RequestBudget":
        """The budget that a server's transports share. They run on one loop, so it has no lock."""
        if not hasattr(_of_thread, "budget"):
            _of_thread.budget = RequestBudget()
        budget: RequestBudget = _of_thread.budget
        return budget

    def make_room(self, asker: "Lease", size_bytes: int) -> None:
        """Evict slow uploads until the lease can have this size, or raise `BackpressureError`."""
        limit = MAX_BYTES + (RESERVE_BYTES if size_bytes <= SMALL_REQUEST_BYTES else 0)
        missing_bytes = self.used_bytes + size_bytes - asker.size_bytes - limit
        if missing_bytes <= 0:
            return
        now_s = monotonic()
        slow = [lease for lease in self.uploads if lease.due_s < now_s and lease is not asker]
        full = f"The server holds its limit of {MAX_BYTES >> 20} MiB of requests being read"
        if sum(lease.size_bytes for lease in slow) < missing_bytes:
            raise BackpressureError(f"{full} or prepared. Try again.")
        slow.sort(key=lambda lease: lease.size_bytes)
        while missing_bytes > 0:
            lease = slow.pop()
            missing_bytes -= lease.size_bytes
            evict = self.uploads[lease]
            lease.release()
            evict(BackpressureError(f"{full}, and this one came too slowly. Try again."))


class Lease:
    """One request's share of the budget. As a context manager, it is released at the end."""

    __slots__ = ("_budget", "due_s", "size_bytes")

    def __init__(self, budget: RequestBudget) -> None:
        self._budget = budget
        self.size_bytes = 0
        self.due_s = 0.0
        """When it will have fallen behind `MIN_BYTES_PER_S`, unless more arrives."""

    def __enter__(self) -> "Lease":
        return self

    def __exit__(self, *_: object) -> None:
        if self.size_bytes:
            self.release()

    def resize(
        self, size_bytes: int, evict: Callable[[BackpressureError], None] | None = None
    ) -> None:
        """Set its size, or raise `BackpressureError`. Give `evict` while the client owes more."""
        budget, added_bytes = self._budget, size_bytes - self.size_bytes
        if added_bytes > 0:
            budget.make_room(self, size_bytes)
        budget.used_bytes += added_bytes
        self.size_bytes = size_bytes
        if evict is None or not size_bytes:
            budget.uploads.pop(self, None)
            return
        now_s = monotonic()
        due_s = max(self.due_s, now_s - _SLACK_S) if self in budget.uploads else now_s + _SLACK_S
        self.due_s = min(due_s + max(added_bytes, 0) / MIN_BYTES_PER_S, now_s + _SLACK_S)
        budget.uploads[self] = evict

    def charge(self, size_bytes: int) -> None:
        """Adds bytes that cannot be refused, such as a finished result's."""
        self._budget.used_bytes += size_bytes
        self.size_bytes += size_bytes

    def release(self) -> None:
        self.resize(0)
