"""A gRPC call: messages and a status, on one HTTP/2 stream."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote

from google.protobuf.message import DecodeError

from ropeway.core.errors import BackpressureError, InvalidRequestError
from ropeway.server.grpc.http2 import Headers, Stream
from ropeway.server.grpc.status import StatusCode
from ropeway.server.http.offload import SMALL_BYTES, Offload, compress
from ropeway.server.http.request_body import BodyTooLargeError, decompress
from ropeway.server.http.request_budget import Lease, RequestBudget

logger = logging.getLogger(__name__)

_PREFIX_BYTES = 5  # Whether the message is compressed, then its length.
_MAX_INLINE_BYTES = 256 << 10  # A larger message is decoded in a thread.
_HEAD = {
    b":status": b"200",
    b"content-type": b"application/grpc",
    b"grpc-accept-encoding": b"identity,deflate,gzip",
}
_HEAD_FIELDS = tuple(_HEAD.items())
_CODINGS = b"gzip", b"deflate"
_TIMEOUT = re.compile(rb"(\d{1,8})([HMSmun])")
_UNITS_S = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
# A status travels in a header, and clients drop a call whose headers are over 8 KiB.
_MAX_DETAILS_BYTES = 2000
_UNESCAPED = "".join(chr(code) for code in range(0x20, 0x7F) if chr(code) != "%")

Work = Callable[[], Awaitable[None]]


class Limits(NamedTuple):
    message_bytes: int
    unread_bytes: int
    """Of responses that the client has yet to read, on one connection."""


class Handler:
    """What serves one call. This one does nothing, as befits a call that was refused."""

    def decode(self, data: bytes) -> Any:
        """Makes the argument of `on_message`. It may be called on another thread."""

    def on_message(self, decoded: Any) -> Work | None:
        """Returns any work that the next message must wait for."""

    def on_last_message(self) -> None: ...

    def on_end(self) -> None:
        """The call is over, whichever side ended it. Nothing more can be sent. May repeat."""


_NO_HANDLER = Handler()


class Call:
    """One call. It cuts the stream into messages for its handler, and frames the answers."""

    def __init__(
        self, stream: Stream, budget: RequestBudget, offload: Offload, limits: Limits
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
        self._handler = _NO_HANDLER
        self._headers: dict[bytes, bytes] = {}
        self._deadline: asyncio.TimerHandle | None = None
        self._compression: tuple[bytes, int] | None = None

    def accept(self, headers: dict[bytes, bytes]) -> bool:
        """Reads gRPC's own headers, and refuses the call if they are wrong."""
        self._headers = headers
        if headers[b":method"] != b"POST":
            return self._refuse("a gRPC call must be a POST", b"405")
        if not headers.get(b"content-type", b"application/grpc").startswith(b"application/grpc"):
            return self._refuse("content-type must be application/grpc", b"415")
        if headers.get(b"grpc-encoding", b"identity") not in (b"identity", *_CODINGS):
            return self._refuse("grpc-encoding must be identity, gzip or deflate")
        if (timeout := headers.get(b"grpc-timeout")) is not None:
            if not (parts := _TIMEOUT.fullmatch(timeout)):
                return self._refuse("grpc-timeout must be at most 8 digits, and a unit")
            timeout_s, loop = int(parts[1]) * _UNITS_S[parts[2]], asyncio.get_running_loop()
            status = StatusCode.DEADLINE_EXCEEDED
            self._deadline = loop.call_later(timeout_s, self.abort, status, "Deadline Exceeded")
        return True

    def hand_to(self, handler: Handler) -> None:
        self._handler = handler

    def pause_for(self, work: Work | None) -> None:
        """Holds messages back until the work is done, and any that are waiting are decoded."""
        self._stream.is_paused = True
        self._decoding = asyncio.create_task(self._decode_waiting(work))

    def compress_responses(self, level: int) -> None:
        """At this level of zlib, if the client accepts a coding. Call it before sending."""
        accepted = self._headers.get(b"grpc-accept-encoding", b"")
        self._compression = next(((name, level) for name in _CODINGS if name in accepted), None)

    def send(self, message: bytes) -> None:
        """A large message goes uncompressed, since that work would stop the loop."""
        if self._compression and len(message) <= SMALL_BYTES:
            self._send(compress(message, *self._compression), is_compressed=True)
        else:
            self._send(message, is_compressed=False)

    async def answer(self, message: bytes) -> None:
        """Sends a unary call's response, compressed whatever its size, and finishes."""
        if self._compression:
            message = await self._offload.call(len(message), compress, message, *self._compression)
        self._send(message, self._compression is not None)
        self.finish()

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
                    self.pause_for(None)
                elif work := self._handler.on_message(self._handler.decode(self._take(end))):
                    self.pause_for(work)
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
        if self._deadline:
            self._deadline.cancel()
        self._handler.on_end()
        self._handler = _NO_HANDLER  # They refer to each other, and would wait for the collector.

    def _send(self, message: bytes, is_compressed: bool) -> None:
        if self._is_finished:
            return
        stream = self._stream
        if stream.connection.stalled_bytes > self._max_unread_bytes:
            details = f"the client has left more than {_size(self._max_unread_bytes)} of responses"
            self.abort(StatusCode.RESOURCE_EXHAUSTED, f"{details} unread")
            return
        if not self._has_sent:
            self._has_sent, stream.head = True, _HEAD_FIELDS
            if self._compression:
                stream.head = *_HEAD_FIELDS, (b"grpc-encoding", self._compression[0])
        stream.unsent += (is_compressed << 32 | len(message)).to_bytes(_PREFIX_BYTES), message
        stream.flush_soon()

    def _refuse(self, details: str, http_status: bytes = b"200") -> bool:
        """The HTTP status is for a client that is not gRPC's, which would take 200 for success."""
        self.finish(StatusCode.INTERNAL, details)
        self._stream.trailers = (
            dict(self._stream.trailers or ()) | {b":status": http_status}
        ).items()
        return False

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

    async def _decode_waiting(self, work: Work | None) -> None:
        try:
            if work:
                await work()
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
                if is_compressed != 1 or self._headers.get(b"grpc-encoding") not in _CODINGS:
                    raise InvalidRequestError("a compressed message needs flag 1 and grpc-encoding")
                data = await decompress(data, self.max_message_bytes, lease)
            if len(data) > _MAX_INLINE_BYTES:
                decoded = await self._offload.in_thread(len(data), self._handler.decode, data)
            else:
                decoded = self._handler.decode(data)
        if not self._is_finished and (work := self._handler.on_message(decoded)):
            await work()

    def _count_received(self) -> None:
        if self._is_finished:
            self._received.clear()
        self._lease.resize(len(self._received), None if self._decoding else self.fail)

    def fail(self, error: Exception) -> None:
        """Ends this call, and none of the connection's others."""
        if isinstance(error, BackpressureError):
            self.abort(StatusCode.UNAVAILABLE, str(error))
        elif isinstance(error, BodyTooLargeError):
            self.abort(StatusCode.RESOURCE_EXHAUSTED, str(error))
        elif isinstance(error, InvalidRequestError | DecodeError):
            self.abort(StatusCode.INTERNAL, str(error))
        else:
            logger.error("A gRPC call failed", exc_info=error)
            self.abort(StatusCode.INTERNAL, "the server failed; its log has the cause")
        self._count_received()


def _size(size_bytes: int) -> str:
    return f"{size_bytes >> 20} MiB" if size_bytes >> 20 else f"{size_bytes} bytes"


@lru_cache(maxsize=16)
def _trailers(status: StatusCode, text: str, with_head: bool) -> Headers:
    fields = {b"grpc-status": b"%d" % status}
    if text:
        fields[b"grpc-message"] = text.encode()
    return tuple((_HEAD | fields if with_head else fields).items())
