"""The caller's end of a request."""

import asyncio
from collections.abc import AsyncIterator, Callable, Generator
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from threading import Event
from typing import Any, Generic, Self

from ropeway.core.channel import Channel, ChunkT, ResultT
from ropeway.core.errors import RequestAbortedError
from ropeway.core.fork import ForkGuard


class RequestHandle(Generic[ChunkT, ResultT]):
    """A submitted request: its stream, its outcome, and the means to abort it.

    Iterate with `for` or `async for`. Each chunk is yielded once, and after the last the iteration
    stops or raises the request's error. Unread chunks wait here and hold nothing else up.
    Await it for the result. Cancelling a task that is in `await` or `async for` aborts the request.
    """

    def __init__(
        self, request_id: str, channel: Channel[ChunkT, ResultT], abort: Callable[[], None]
    ) -> None:
        self.request_id = request_id
        self._channel = channel
        self._abort = abort
        self._fork_guard = ForkGuard("request")
        channel.future.add_done_callback(lambda future: abort() if future.cancelled() else None)

    @property
    def future(self) -> Future[ResultT]:
        """A future of the result or a `RopewayError`. Cancelling it aborts the request."""
        self._fork_guard.check()
        return self._channel.future

    @property
    def unread_chunk_count(self) -> int:
        """How far the stream's reader is behind."""
        return len(self._channel.chunks)

    def result(self, timeout: float | None = None) -> ResultT:
        """Wait up to `timeout` seconds for the result, or raise the error the request ended in."""
        try:
            return self.future.result(timeout)
        except CancelledError:
            raise RequestAbortedError("The request's future was cancelled.") from None

    def abort(self) -> None:
        """End the request with `RequestAbortedError`, unless it has ended already."""
        if not (self._channel.ended or self._fork_guard.is_forked):
            self._abort()

    async def wait_admitted(self) -> None:
        """Return once the request has left the queue to run, or raise what ended it there."""
        channel = self._channel
        await self._until(lambda: channel.admitted or channel.future.done())
        if not channel.admitted:
            self.result()

    def __await__(self) -> Generator[Any, None, ResultT]:
        try:
            return (yield from asyncio.wrap_future(self.future).__await__())
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            return self.result()  # Someone else cancelled the future.

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> ChunkT:
        self._fork_guard.check()
        while not self._is_readable():
            waiter = Event()
            self._channel.waiters.append(waiter)
            if not self._is_readable():  # a delivery may have passed just before the append
                waiter.wait()
        return self._read(StopIteration)

    def __aiter__(self) -> AsyncIterator[ChunkT]:
        return _AsyncChunks(self)

    async def __anext__(self) -> ChunkT:
        await self._until(self._is_readable)
        return self._read(StopAsyncIteration)

    async def _until(self, condition: Callable[[], bool]) -> None:
        self._fork_guard.check()
        while not condition():
            waiter = asyncio.get_running_loop().create_future()
            self._channel.waiters.append(waiter)
            if not condition():
                await waiter

    def _is_readable(self) -> bool:
        channel = self._channel
        return bool(channel.chunks) or (channel.ended and channel.future.done())

    def _read(self, end_of_stream: type[Exception]) -> ChunkT:
        if self._channel.chunks:
            return self._channel.chunks.popleft()
        self.result()
        raise end_of_stream


class _AsyncChunks(AsyncIterator[ChunkT]):
    """One `async for` over a handle, which aborts the request if the loop's task is cancelled.

    An asynchronous generator could not tell that from `break`, after which the request goes on.
    """

    _task: asyncio.Task[Any] | None = None

    def __init__(self, handle: RequestHandle[ChunkT, Any]) -> None:
        self._handle = handle
        with suppress(RuntimeError):  # No event loop runs yet.
            self._task = asyncio.current_task()
        self._earlier_cancel_count = self._task.cancelling() if self._task else 0

    async def __anext__(self) -> ChunkT:
        handle = self._handle
        try:
            await handle._until(handle._is_readable)
        except asyncio.CancelledError:
            handle.abort()
            raise
        return handle._read(StopAsyncIteration)

    def __del__(self) -> None:
        """Abort on a cancellation in the loop's body, which an iterator sees only as a drop."""
        if self._task and self._task.cancelling() > self._earlier_cancel_count:
            # Not here and now: the collector may be running inside the scheduler.
            with suppress(RuntimeError):  # The loop has closed.
                self._task.get_loop().call_soon_threadsafe(self._handle.abort)
