"""A gRPC call: messages and a status, on one HTTP/2 stream."""

import asyncio
import logging
from collections.abc import Callable
from functools import lru_cache
from typing import Protocol
from urllib.parse import quote

from google.protobuf.message import DecodeError
from grpc import StatusCode

from ropeway.core.errors import InvalidRequestError
from ropeway.server.kserve import limits
from ropeway.server.kserve.http2 import Stream, header_block

logger = logging.getLogger(__name__)

_PREFIX_BYTES = 5  # Whether the message is compressed, then its length.
_HEAD = {
    ":status": "200",
    "content-type": "application/grpc",
    "grpc-accept-encoding": "identity,deflate,gzip",
}
_HEAD_BLOCK = header_block(_HEAD)
# A status travels in a header, and clients drop a call whose headers are over 8 KiB.
_MAX_DETAILS_BYTES = 2000
_UNESCAPED = "".join(chr(code) for code in range(0x20, 0x7F) if chr(code) != "%")


class Handler(Protocol):
    """Serves one call."""

    def on_message(self, data: bytes) -> None: ...

    def on_last_message(self) -> None: ...

    def on_end(self) -> None:
        """The call is over, whichever side ended it. Nothing more can be sent. May repeat."""


class Call:
    def __init__(self, stream: Stream, make_handler: Callable[["Call"], Handler]) -> None:
        self._stream = stream
        self._received = bytearray()
        self._partial_bytes = 0
        self._has_sent = False
        self._is_finished = False
        self._max_message_bytes, self._too_large = limits.MAX_REQUEST_BYTES, limits.TOO_LARGE
        self._handler = make_handler(self)

    def limit_messages(self, max_bytes: int) -> None:
        self._max_message_bytes = max_bytes
        self._too_large = f"the request is larger than {max_bytes} bytes"

    def send(self, message: bytes) -> None:
        if self._is_finished:
            return
        stream = self._stream
        if stream.connection.stalled_bytes > limits.MAX_UNREAD_BYTES:
            self.abort(StatusCode.RESOURCE_EXHAUSTED, limits.TOO_MUCH_UNREAD)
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
        while len(buffer) >= _PREFIX_BYTES and not self._is_finished:
            end = _PREFIX_BYTES + int.from_bytes(buffer[1:_PREFIX_BYTES])
            if end > _PREFIX_BYTES + self._max_message_bytes:
                self.abort(StatusCode.RESOURCE_EXHAUSTED, self._too_large)
            if len(buffer) < end or self._is_finished:
                break
            is_compressed, message = buffer[0], bytes(buffer[_PREFIX_BYTES:end])
            del buffer[:end]
            try:
                self._handler.on_message(limits.decompressed(message) if is_compressed else message)
            except (InvalidRequestError, DecodeError) as error:
                self.abort(StatusCode.INVALID_ARGUMENT, str(error))
            except Exception:  # It must not take the connection's other calls with it.
                logger.exception("A gRPC call failed")
                self.abort(StatusCode.INTERNAL, "the server failed; its log has the cause")
        if buffer or self._partial_bytes:
            self._count_partial()

    def on_last_data(self) -> None:
        if self._received:
            self.finish(StatusCode.INTERNAL, "the last message was cut short")
        elif not self._is_finished:
            self._handler.on_last_message()

    def on_closed(self) -> None:
        self._is_finished = True
        self._count_partial()
        self._handler.on_end()
        del self._handler  # They refer to each other, and would wait for the collector.

    def _count_partial(self) -> None:
        connection = self._stream.connection
        others_bytes = connection.partial_bytes - self._partial_bytes
        if others_bytes + len(self._received) > limits.MAX_PARTIAL_BYTES:
            self.abort(
                StatusCode.RESOURCE_EXHAUSTED,
                f"the connection has over {limits.MAX_PARTIAL_BYTES} bytes of unfinished messages",
            )
        if self._is_finished:
            self._received.clear()
        self._partial_bytes = len(self._received)
        connection.partial_bytes = others_bytes + self._partial_bytes


@lru_cache(maxsize=16)
def _trailers(status: StatusCode, text: str, with_head: bool) -> bytes:
    fields = {"grpc-status": str(status.value[0])} | ({"grpc-message": text} if text else {})
    return header_block(_HEAD | fields if with_head else fields)
