"""gRPC's framing and statuses, over the HTTP/2 of the `h2` library, on the server's event loop.

grpcio's own server passes each message through two more threads, in each direction and one at a
time. Here, all that one read brings in is handled in one turn of the loop, and all the responses
of a batch leave in one write.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol, cast
from urllib.parse import quote

from google.protobuf.message import DecodeError
from grpc import StatusCode
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import ProtocolError
from h2.settings import SettingCodes, Settings

from ropeway.core.errors import InvalidRequestError
from ropeway.server.kserve.limits import MAX_REQUEST_BYTES, TOO_LARGE, decompressed

logger = logging.getLogger(__name__)

_WINDOW_BYTES = 4 << 20
# Calls can wait in a backlog for others on the same connection, so the usual 100 could deadlock.
_MAX_CALLS = 10_000
_PREFIX_BYTES = 5  # Whether the message is compressed, then its length.
_RESPONSE_HEADERS = [
    (b":status", b"200"),
    (b"content-type", b"application/grpc"),
    (b"grpc-accept-encoding", b"identity,deflate,gzip"),
]
# A status travels in a header, and clients drop a call whose headers are over 8 KiB.
_MAX_DETAILS_BYTES = 2000
_UNESCAPED = "".join(chr(code) for code in range(0x20, 0x7F) if chr(code) != "%")


class Handler(Protocol):
    """Serves one call."""

    def on_message(self, data: bytes) -> None: ...

    def on_last_message(self) -> None: ...

    def on_end(self) -> None:
        """The call is over, whichever side ended it. Nothing more can be sent."""


class Call:
    handler: Handler

    def __init__(self, connection: "GrpcConnection", stream_id: int) -> None:
        self.stream_id = stream_id
        self.unsent = bytearray()
        self.trailers: list[tuple[bytes, bytes]] | None = None
        self.has_sent_headers = False
        self.client_is_done = False
        self.uncredited_bytes = 0
        self._connection = connection
        self._received = bytearray()

    def send(self, message: bytes) -> None:
        if self.trailers is None:
            self.unsent += len(message).to_bytes(_PREFIX_BYTES)
            self.unsent += message
            self._connection.flush_soon(self)

    def finish(self, status: StatusCode = StatusCode.OK, details: str = "") -> None:
        if self.trailers is None:
            self.trailers = [(b"grpc-status", b"%d" % status.value[0])]
            if details:
                text = quote(details.encode(errors="replace")[:_MAX_DETAILS_BYTES], _UNESCAPED)
                self.trailers.append((b"grpc-message", text.strip().encode()))
            self._connection.flush_soon(self)

    def receive(self, data: bytes) -> None:
        buffer = self._received
        buffer += data
        while len(buffer) >= _PREFIX_BYTES and self.trailers is None:
            end = _PREFIX_BYTES + int.from_bytes(buffer[1:_PREFIX_BYTES])
            if end > _PREFIX_BYTES + MAX_REQUEST_BYTES:
                self.finish(StatusCode.RESOURCE_EXHAUSTED, TOO_LARGE)
            elif len(buffer) < end:
                return
            else:
                is_compressed, message = buffer[0], bytes(buffer[_PREFIX_BYTES:end])
                del buffer[:end]
                self._handle(message, is_compressed)
        if self.trailers is not None:
            buffer.clear()

    def receive_end(self) -> None:
        self.client_is_done = True
        if self._received:
            self.finish(StatusCode.INTERNAL, "the last message was cut short")
        elif self.trailers is None:
            self.handler.on_last_message()

    def _handle(self, message: bytes, is_compressed: int) -> None:
        try:
            self.handler.on_message(decompressed(message) if is_compressed else message)
        except (InvalidRequestError, DecodeError) as error:
            self.finish(StatusCode.INVALID_ARGUMENT, str(error))


class GrpcConnection(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(
        self, open_call: Callable[[str, Call], Handler], connections: set["GrpcConnection"]
    ) -> None:
        self._open_call = open_call
        self._connections = connections
        self._loop = asyncio.get_running_loop()
        self._calls: dict[int, Call] = {}
        self._to_flush: dict[int, Call] = {}
        self._uncredited_bytes = 0
        self._socket_is_full = False
        self._h2 = H2Connection(H2Configuration(client_side=False, validate_outbound_headers=False))
        self._h2.local_settings = Settings(
            client=False,
            initial_values={
                SettingCodes.INITIAL_WINDOW_SIZE: _WINDOW_BYTES,
                SettingCodes.MAX_CONCURRENT_STREAMS: _MAX_CALLS,
                SettingCodes.MAX_HEADER_LIST_SIZE: H2Connection.DEFAULT_MAX_HEADER_LIST_SIZE,
            },
        )

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._connections.add(self)
        self._h2.initiate_connection()
        self._h2.increment_flow_control_window(_WINDOW_BYTES)
        self._write()

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.discard(self)
        for stream_id in list(self._calls):
            self._end(stream_id)

    def close(self) -> None:
        for call in self._calls.values():
            call.finish(StatusCode.UNAVAILABLE, "Server is stopping")
        self._flush()
        self._transport.close()

    def data_received(self, data: bytes) -> None:
        try:
            happened = self._h2.receive_data(data)
        except ProtocolError as error:
            logger.warning("Closing a gRPC connection that does not speak HTTP/2: %r", error)
            happened = [events.ConnectionTerminated()]
        for event in happened:
            if isinstance(event, events.DataReceived):
                self._on_data(event)
            elif isinstance(event, events.RequestReceived):
                call = self._calls[event.stream_id] = Call(self, event.stream_id)
                path = dict(event.headers).get(b":path", b"")
                call.handler = self._open_call(path.decode(errors="replace"), call)
            elif isinstance(event, events.StreamEnded) and event.stream_id in self._calls:
                self._calls[event.stream_id].receive_end()
            elif isinstance(event, events.StreamReset):
                self._end(event.stream_id)
            elif isinstance(event, events.WindowUpdated | events.RemoteSettingsChanged):
                self._resume_calls()
            elif isinstance(event, events.ConnectionTerminated):
                self._write()
                self._transport.close()
        self._write()

    def pause_writing(self) -> None:
        self._socket_is_full = True
        self._transport.pause_reading()

    def resume_writing(self) -> None:
        self._socket_is_full = False
        self._transport.resume_reading()
        self._resume_calls()

    def flush_soon(self, call: Call) -> None:
        if not self._to_flush:
            self._loop.call_soon(self._flush)
        self._to_flush[call.stream_id] = call

    def _on_data(self, event: events.DataReceived) -> None:
        self._uncredited_bytes += event.flow_controlled_length
        if self._uncredited_bytes > _WINDOW_BYTES // 2:
            with suppress(ProtocolError):  # The same read has also closed the connection.
                self._h2.increment_flow_control_window(self._uncredited_bytes)
            self._uncredited_bytes = 0
        if call := self._calls.get(event.stream_id):
            call.uncredited_bytes += event.flow_controlled_length
            if call.uncredited_bytes > _WINDOW_BYTES // 2:
                self.flush_soon(call)
            call.receive(event.data)

    def _resume_calls(self) -> None:
        for call in self._calls.values():
            if call.unsent or call.trailers:
                self.flush_soon(call)

    def _flush(self) -> None:
        calls, self._to_flush = self._to_flush, {}
        for stream_id, call in calls.items():
            if stream_id in self._calls:
                try:
                    self._flush_call(call)
                except ProtocolError:  # The stream or the connection has just been closed.
                    self._end(stream_id)
        self._write()

    def _flush_call(self, call: Call) -> None:
        h2, stream_id, unsent = self._h2, call.stream_id, call.unsent
        if unsent and not call.has_sent_headers:
            call.has_sent_headers = True
            h2.send_headers(stream_id, _RESPONSE_HEADERS)
        while unsent:
            size = min(h2.local_flow_control_window(stream_id), h2.max_outbound_frame_size)
            if size <= 0 or self._socket_is_full:
                return  # With no new credit, so a client that does not read soon cannot send.
            h2.send_data(stream_id, bytes(unsent[:size]))
            del unsent[:size]
        if call.trailers:
            headers = [] if call.has_sent_headers else _RESPONSE_HEADERS
            h2.send_headers(stream_id, headers + call.trailers, end_stream=True)
            if not call.client_is_done:
                h2.reset_stream(stream_id)
            self._end(stream_id)
        elif call.uncredited_bytes > _WINDOW_BYTES // 2:
            h2.increment_flow_control_window(call.uncredited_bytes, stream_id)
            call.uncredited_bytes = 0

    def _end(self, stream_id: int) -> None:
        if call := self._calls.pop(stream_id, None):
            call.trailers = []
            call.handler.on_end()
            del call.handler  # They refer to each other, and would wait for the collector.

    def _write(self) -> None:
        if (data := self._h2.data_to_send()) and not self._transport.is_closing():
            self._transport.write(data)
