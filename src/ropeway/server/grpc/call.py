"""A gRPC call: messages and a status, on one HTTP/2 stream."""

import asyncio
import logging
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote

from google.protobuf.message import DecodeError
from grpc import StatusCode

from ropeway.core.errors import BackpressureError, InvalidRequestError
from ropeway.server.grpc.http2 import Stream, header_block
from ropeway.server.http.offload import Offload
from ropeway.server.http.request_body import decompress
from ropeway.server.http.request_budget import Lease, RequestBudget

logger = logging.getLogger(__name__)

_PREFIX_BYTES = 5  # Whether the message is compressed, then its length.
_MAX_INLINE_BYTES = 256 << 10  # A larger message is decoded in a thread.
_HEAD = {
    ":status": "200",
    "content-type": "application/grpc",
    "grpc-accept-encoding": "identity,deflate,gzip",
}
_HEAD_BLOCK = header_block(_HEAD)
# A status travels in a header, and clients drop a call whose headers are over 8 KiB.
_MAX_DETAILS_BYTES = 2000
_UNESCAPED = "".join(chr(code) for code in range(0x20, 0x7F) if chr(code) != "%")


class Limits(NamedTuple):
    message_bytes: int
    unread_bytes: int
    """Of responses that the client has yet to read, on one connection."""


class Handler:
    """What serves one call. This one does nothing, as befits a call that was refused."""

    def decode(self, data: bytes) -> Any:
        """Makes the argument of `on_message`. It may be called on another thread."""

    def on_message(self, decoded: Any) -> None: ...

    def on_last_message(self) -> None: ...

    def on_end(self) -> None:
        """The call is over, whichever side ended it. Nothing more can be sent. May repeat."""


class Call:
    """One call. It cuts the stream into messages for its handler, and frames the answers."""

    def __init__(
        self,
        stream: Stream,
        make_handler: Callable[["Call"], Handler],
        budget: RequestBudget,
        offload: Offload,
        limits: Limits,
    ) -> None:
        self._stream = stream
        self._received = bytearray()
        self._budget = budget
        self._lease = Lease(budget)
        self._offload = offload
        self._decoding: asyncio.Task[None] | None = None
        """Runs while messages are too much for one turn of the loop. Later ones wait for it."""
        self._has_sent = False
        self._is_finished = False
        self.max_message_bytes, self._max_unread_bytes = limits
        self._handler = make_handler(self)

    def send(self, message: bytes) -> None:
        if self._is_finished:
            return
        stream = self._stream
        if stream.connection.stalled_bytes > self._max_unread_bytes:
            details = f"the client has left more than {_size(self._max_unread_bytes)} of responses"
            self.abort(StatusCode.RESOURCE_EXHAUSTED, f"{details} unread")
            return
        if not self._has_sent:
            self._has_sent, stream.head = True, _HEAD_BLOCK
        stream.unsent += len(message).to_bytes(_PREFIX_BYTES) + message
        stream.flush_soon()

    def finish(self, status: StatusCode = StatusCode.OK, details: str = "") -> None:
        if not self._is_finished:
            self._is_finished = True
            text = quote(details.encode(errors="replace")[:_MAX_DETAILS_BYTES], _UNESCAPED)
            self._stream.trailers = _trailers(status, text.strip(), with_head=not self._has_sent)
            self._stream.flush_soon()

    def abort(self, status: StatusCode, details: str) -> None:
        """Finish, and stop the handler's work without waiting for the client to read."""
        if not self._is_finished:
            self.finish(status, details)
            asyncio.get_running_loop().call_soon(self._handler.on_end)

    def on_data(self, data: bytes) -> None:
        buffer = self._received
        buffer += data
        try:
            while not self._decoding and (end := self._message_end()):
                if buffer[0] or end > _MAX_INLINE_BYTES:
                    self._stream.is_paused = True
                    self._decoding = asyncio.create_task(self._decode_waiting())
                else:
                    self._handler.on_message(self._handler.decode(self._take(end)))
            if buffer or self._lease.size_bytes:
                self._count_received()
        except Exception as error:
            self.fail(error)

    def on_last_data(self) -> None:
        if self._decoding:
            return
        if self._received:
            self.finish(StatusCode.INTERNAL, "the last message was cut short")
        elif not self._is_finished:
            self._handler.on_last_message()

    def on_closed(self) -> None:
        self._is_finished = True
        self._count_received()
        if self._decoding:
            self._decoding.cancel()
        self._handler.on_end()
        del self._handler  # They refer to each other, and would wait for the collector.

    def _message_end(self) -> int:
        """Where the first message ends, or 0 if it is not whole or not wanted."""
        buffer = self._received
        if len(buffer) < _PREFIX_BYTES or self._is_finished:
            return 0
        end = _PREFIX_BYTES + int.from_bytes(buffer[1:_PREFIX_BYTES])
        if end > _PREFIX_BYTES + self.max_message_bytes:
            details = f"the request is larger than {_size(self.max_message_bytes)}"
            self.abort(StatusCode.RESOURCE_EXHAUSTED, details)
            return 0
        return end if end <= len(buffer) else 0

    def _take(self, end: int) -> bytes:
        message = bytes(memoryview(self._received)[_PREFIX_BYTES:end])
        del self._received[:end]
        return message

    async def _decode_waiting(self) -> None:
        try:
            while end := self._message_end():
                await self._decode_next(end)
                await asyncio.sleep(0)
            self._decoding = None
            self._count_received()
        except Exception as error:
            self.fail(error)
            return
        self._stream.is_paused = False
        self._stream.flush_soon()
        if self._stream.client_is_done:
            self.on_last_data()

    async def _decode_next(self, end: int) -> None:
        is_compressed, data = self._received[0], self._take(end)
        self._count_received()
        with Lease(self._budget) as lease:
            lease.resize(len(data))
            if is_compressed:
                data = await decompress(data, self.max_message_bytes, lease)
            if len(data) > _MAX_INLINE_BYTES:
                decoded = await self._offload.in_thread(len(data), self._handler.decode, data)
            else:
                decoded = self._handler.decode(data)
        if not self._is_finished:
            self._handler.on_message(decoded)

    def _count_received(self) -> None:
        if self._is_finished:
            self._received.clear()
        self._lease.resize(len(self._received), None if self._decoding else self.fail)

    def fail(self, error: Exception) -> None:
        """Ends this call, and none of the connection's others."""
        if isinstance(error, BackpressureError):
            self.abort(StatusCode.UNAVAILABLE, str(error))
        elif isinstance(error, InvalidRequestError | DecodeError):
            self.abort(StatusCode.INVALID_ARGUMENT, str(error))
        else:
            logger.error("A gRPC call failed", exc_info=error)
            self.abort(StatusCode.INTERNAL, "the server failed; its log has the cause")
        self._count_received()


def _size(size_bytes: int) -> str:
    return f"{size_bytes >> 20} MiB" if size_bytes >> 20 else f"{size_bytes} bytes"


@lru_cache(maxsize=16)
def _trailers(status: StatusCode, text: str, with_head: bool) -> bytes:
    fields = {"grpc-status": str(status.value[0])} | ({"grpc-message": text} if text else {})
    return header_block(_HEAD | fields if with_head else fields)
