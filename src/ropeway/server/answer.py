"""Runs one generation request for an HTTP client, whichever dialect it speaks."""

import asyncio
from typing import Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ropeway.core.errors import RequestAbortedError, RopewayError
from ropeway.core.request import GenerationRequest
from ropeway.core.results import GenerationResult, TokenChunk
from ropeway.generation.bulk import GenerationHandle
from ropeway.generation.engine import InferenceEngine
from ropeway.server.json_io import json_response

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx collects the events before passing them on
)


class AnswerWriter(Protocol):
    """Words one request's output in a dialect. Stream methods return server-sent events."""

    def stream_chunk(self, chunk: TokenChunk) -> bytes:
        """Runs for every token. Empty if there is nothing to say yet."""

    def stream_end(self, result: GenerationResult) -> bytes: ...

    def stream_error(self, error: RopewayError) -> bytes: ...

    def whole(self, result: GenerationResult) -> object:
        """The JSON of an answer that is not streamed."""


class Answer(Response):
    """Submits a prepared request and sends its output. The request never outlives the client.

    An error from before the response begins is raised, to become a real HTTP status.
    """

    def __init__(
        self,
        engine: InferenceEngine,
        request: GenerationRequest,
        writer: AnswerWriter,
        *,
        stream: bool,
    ) -> None:
        super().__init__()
        self._engine = engine
        self._request = request
        self._writer = writer
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        handle = self._engine.submit(self._request)
        watcher = asyncio.create_task(_abort_on_disconnect(handle, receive))
        try:
            if self._stream:
                await self._send_stream(handle, send)
            else:
                response = await self._whole_response(handle)
                await response(scope, receive, send)
        except RequestAbortedError:
            pass  # Only the watcher aborts, so nobody is left to tell.
        finally:
            watcher.cancel()
            handle.abort()

    async def _whole_response(self, handle: GenerationHandle) -> Response:
        result = await asyncio.wrap_future(handle.future)
        if result.logprobs is None and result.prompt_logprobs is None:
            return json_response(self._writer.whole(result))
        # Thousands of positions with 20 alternatives each would hold up the loop's other streams.
        return json_response(await asyncio.to_thread(self._writer.whole, result))

    async def _send_stream(self, handle: GenerationHandle, send: Send) -> None:
        await handle.wait_admitted()
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        stream_chunk = self._writer.stream_chunk
        try:
            # A client that stops reading parks this task in `send`, and nothing else: its chunks
            # wait in the handle, and there are never more of them than `max_tokens`.
            async for chunk in handle:
                if events := stream_chunk(chunk):
                    await send({"type": "http.response.body", "body": events, "more_body": True})
            events = self._writer.stream_end(handle.result())
        except RopewayError as error:
            events = self._writer.stream_error(error)
        await send({"type": "http.response.body", "body": events})


async def _abort_on_disconnect(handle: GenerationHandle, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    handle.abort()
