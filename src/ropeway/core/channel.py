"""How a scheduler's output reaches its readers, without the scheduler ever waiting for one.

Writing to a `Channel` wakes nobody: it leaves a note in the `Outbox`. Once a tick, outside the
scheduler's lock, the notes are delivered: futures are settled, and each event loop with readers
is woken once for all of them.
"""

from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from threading import Event
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

from ropeway.core.errors import RopewayError
from ropeway.core.fork import ForkGuard

if TYPE_CHECKING:
    import asyncio

ChunkT = TypeVar("ChunkT")
ResultT = TypeVar("ResultT")

Waiter: TypeAlias = "Event | asyncio.Future[None]"


class _Outcome(Future[ResultT]):
    """A future that a forked child cannot wait on, since no thread there would settle it."""

    def __init__(self) -> None:
        super().__init__()
        self._fork_guard = ForkGuard("request")

    def result(self, timeout: float | None = None) -> ResultT:
        self._fork_guard.check()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._fork_guard.check()
        return super().exception(timeout)


class Channel(Generic[ChunkT, ResultT]):
    """The writing end of one request. Write only under the scheduler's lock."""

    __slots__ = ("_outbox", "admitted", "chunks", "ended", "future", "waiters")

    def __init__(self, outbox: "Outbox") -> None:
        self._outbox = outbox
        self.chunks: deque[ChunkT] = deque()
        self.waiters: deque[Waiter] = deque()
        self.future: Future[ResultT] = _Outcome()
        self.admitted = False
        self.ended = False

    def admit(self) -> None:
        self.admitted = True
        self._outbox.changed.append(self)

    def put(self, chunk: ChunkT) -> None:
        self.chunks.append(chunk)
        self._outbox.changed.append(self)

    def end(self, outcome: ResultT | RopewayError) -> None:
        if self.ended:
            raise RuntimeError("A request can end only once.")
        self.ended = True
        self._outbox.endings.append((self.future, outcome))
        self._outbox.changed.append(self)


class Outbox:
    """What has been written to a scheduler's channels since its readers were last told."""

    __slots__ = ("changed", "endings")

    def __init__(self) -> None:
        self.changed: list[Channel[Any, Any]] = []
        self.endings: list[tuple[Future[Any], object]] = []

    def take(self) -> "Outbox":
        """Move the notes to a new outbox, to deliver after the lock is released."""
        taken = Outbox()
        taken.changed, self.changed = self.changed, taken.changed
        taken.endings, self.endings = self.endings, taken.endings
        return taken

    def deliver(self) -> None:
        """Tell the readers. This runs futures' callbacks, which may call back into the engine."""
        for future, outcome in self.endings:
            if not future.set_running_or_notify_cancel():
                continue
            if isinstance(outcome, RopewayError):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)
        waiters_by_loop: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}
        for channel in self.changed:
            while channel.waiters:
                try:
                    waiter = channel.waiters.popleft()
                except IndexError:  # another thread is delivering to this channel too
                    break
                if isinstance(waiter, Event):
                    waiter.set()
                else:
                    waiters_by_loop.setdefault(waiter.get_loop(), []).append(waiter)
        for loop, waiters in waiters_by_loop.items():
            with suppress(RuntimeError):  # the loop has closed, and its readers are gone
                loop.call_soon_threadsafe(_resolve, waiters)


def _resolve(waiters: "list[asyncio.Future[None]]") -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)
