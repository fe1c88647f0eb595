"""Runs generation requests for an HTTP client, whichever dialect it speaks."""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ropeway.core.errors import RequestAbortedError, RopewayError
from ropeway.core.request import PreparedRequest
from ropeway.core.results import GenerationResult, TokenChunk
from ropeway.engine.backend import Backend, GenerationHandle
from ropeway.server.http.json_io import json_response, large_json_response
from ropeway.server.monitoring.request_log import id_headers, note_submitted

KEEP_ALIVE_INTERVAL_S = 10.0
"""Also how long a queued stream's headers wait, in the hope of giving a real status."""
MAX_UNREAD_CHUNKS = 32_768

_STREAM_HEADERS = (
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx collects the events before passing them on
)


class AnswerWriter(Protocol):
    """The output, in a dialect's words. Stream methods return events of its `stream_type`."""

    def stream_start(self) -> bytes: ...

    def stream_keep_alive(self) -> bytes: ...

    def stream_chunk(self, chunk: TokenChunk) -> bytes:
        """Runs for every token. Empty if there is nothing to say yet."""

    def stream_end(self, results: Sequence[GenerationResult]) -> bytes: ...

    def stream_error(self, error: RopewayError) -> bytes: ...

    def whole(self, results: Sequence[GenerationResult]) -> dict[str, Any]:
        """The JSON of an answer that is not streamed."""


@dataclass(frozen=True, slots=True)
class Exchange:
    """What every dialect translates a body to: a prepared request for each prompt, and a writer.

    The writer sees the choices of all the requests numbered in a row.
    """

    requests: Sequence[PreparedRequest]
    writer: AnswerWriter
    stream: bool
    ending_blocks: bool = False
    """The writer's `whole` and `stream_end` may wait for the disk, so they need a thread."""
    stream_type: bytes = b"text/event-stream; charset=utf-8"
    reads_chunks: bool = False
    """The writer gets its one request's chunks as they come, even for an answer sent whole."""


class Answer(Response):
    """Submits an exchange's requests and sends their output. They never outlive the client.

    An error from before the response begins is raised, to become a real HTTP status.
    """

    def __init__(self, backend: Backend, exchange: Exchange, lease: ExitStack) -> None:
        """It closes `lease`, which keeps the model loaded."""
        super().__init__()
        self._lease = lease
        self._backend = backend
        self._exchange = exchange
        self._writer = exchange.writer
        self._handles: list[GenerationHandle] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._is_silent = True
        self._cut_off: RopewayError | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            for request in self._exchange.requests:
                self._handles.append(self._backend.submit(request))
                note_submitted(scope, self._handles[0].request_id)
            self._tasks.append(asyncio.create_task(self._abort_on_disconnect(receive)))
            if self._exchange.stream:
                await self._send_stream(scope, send)
            else:
                response = await self._whole_response()
                self._lease.close()
                response.raw_headers += id_headers(scope)
                await response(scope, receive, send)
        except RequestAbortedError:
            pass  # Only a disconnect aborts, so nobody is left to tell.
        finally:
            self._cancel_tasks()
            self._abort()
            self._lease.close()

    async def _whole_response(self) -> Response:
        if self._exchange.reads_chunks:
            async for chunk in self._handles[0]:
                self._writer.stream_chunk(chunk)
        results = await asyncio.gather(*(asyncio.wrap_future(h.future) for h in self._handles))
        # Thousands of positions with 20 alternatives each would hold up the loop's other streams.
        has_logprobs = results[0].logprobs is not None or results[0].prompt_logprobs is not None
        if has_logprobs or self._exchange.ending_blocks:
            return await asyncio.to_thread(lambda: large_json_response(self._writer.whole(results)))
        return json_response(self._writer.whole(results))

    async def _send_stream(self, scope: Scope, send: Send) -> None:
        writer, handles = self._writer, self._handles
        try:
            async with asyncio.timeout(KEEP_ALIVE_INTERVAL_S):
                await handles[0].wait_admitted()
            opening = writer.stream_start()
        except TimeoutError:
            opening = writer.stream_start() + writer.stream_keep_alive()
        for handle in handles[1:]:
            if handle.future.done():
                handle.result()  # A full queue turned it away, which can still be a 429.
        headers = [(b"content-type", self._exchange.stream_type), *_STREAM_HEADERS]
        headers += id_headers(scope)
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        if opening:
            await send({"type": "http.response.body", "body": opening, "more_body": True})
        self._tasks.append(asyncio.create_task(self._watch(send)))
        choice_count = self._exchange.requests[0].n
        relays = [
            asyncio.create_task(self._relay(handle, i * choice_count, send))
            for i, handle in enumerate(handles)
        ]
        self._tasks += relays
        try:
            await asyncio.gather(*relays)
        except RopewayError as error:
            self._cancel_tasks()
            events = writer.stream_error(self._cut_off or error)
        else:
            self._cancel_tasks()
            results = [handle.result() for handle in handles]
            if self._exchange.ending_blocks:
                events = await asyncio.to_thread(writer.stream_end, results)
            else:
                events = writer.stream_end(results)
        self._abort()
        self._lease.close()  # This send waits for as long as the client does not read.
        await send({"type": "http.response.body", "body": events})

    async def _relay(self, handle: GenerationHandle, first_index: int, send: Send) -> None:
        # A client that stops reading parks this task in `send`, and nothing else: its chunks
        # wait in the handle, where `_watch` counts them.
        stream_chunk = self._writer.stream_chunk
        async for chunk in handle:
            chunk.index += first_index
            if events := stream_chunk(chunk):
                self._is_silent = False
                await send({"type": "http.response.body", "body": events, "more_body": True})

    async def _watch(self, send: Send) -> None:
        """Keeps a silent stream alive, and stops generating for a reader that is far behind."""
        while True:
            self._is_silent = True
            await asyncio.sleep(KEEP_ALIVE_INTERVAL_S)
            if all(handle.future.done() for handle in self._handles):
                self._lease.close()  # A slow reader must not hold up a swap.
            unread_count = sum(handle.unread_chunk_count for handle in self._handles)
            if unread_count > MAX_UNREAD_CHUNKS:
                self._cut_off = RequestAbortedError(
                    f"The stream was ended because more than {MAX_UNREAD_CHUNKS:,} of its chunks "
                    "were waiting to be read."
                )
                self._abort()
            elif self._is_silent and not unread_count:
                events = self._writer.stream_keep_alive()
                await send({"type": "http.response.body", "body": events, "more_body": True})

    async def _abort_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._abort()

    def _abort(self) -> None:
        for handle in self._handles:
            handle.abort()

    def _cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()
