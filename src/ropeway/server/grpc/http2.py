"""The server's side of an HTTP/2 connection: nghttp2 on an asyncio transport.

nghttp2 reads, checks and writes the frames. Here it is decided when they leave, and when a client
gets credit to send more.
"""

import asyncio
import logging
import socket
from collections.abc import Callable, Iterable
from typing import Protocol, cast

import ngh2
from ngh2 import ErrorCode, Setting

logger = logging.getLogger(__name__)

Headers = Iterable[tuple[bytes, bytes]]

_WINDOW_BYTES = 4 << 20
# Only streams' windows hold a client back, or one paused call would stall the others.
_CONNECTION_WINDOW_BYTES = 2**31 - 1
_CREDIT_STEP_BYTES = _WINDOW_BYTES // 4
# Calls can wait in a backlog for others on the same connection, so the usual 100 could deadlock.
_MAX_STREAMS = 10_000
_SETTINGS = {
    Setting.MAX_CONCURRENT_STREAMS: _MAX_STREAMS,
    Setting.INITIAL_WINDOW_SIZE: _WINDOW_BYTES,
}
_CONFIGURATION = ngh2.Configuration(
    auto_window_update=False,
    stream_reset_rate_limit=(_MAX_STREAMS, 1000),  # A client may cancel all its calls at once.
)
_MAX_IDLE_FRAMES = 1000
"""Pings and settings within `_IDLE_PERIOD_S`, with no data in either direction between them."""
_IDLE_PERIOD_S = 10.0
_PREFACE_TIMEOUT_S = 30.0
_GOAWAY = b"\0\0\x08\x07\0\0\0\0\0\x7f\xff\xff\xff"  # Up to its code. Any stream may have run.


class Receiver(Protocol):
    """What a stream's data goes to."""

    def on_data(self, data: bytes) -> None: ...

    def on_last_data(self) -> None: ...

    def on_closed(self) -> None:
        """The stream is over, whichever side ended it."""


class Stream:
    """One stream. Fill in `head`, `unsent` and last `trailers`, with `flush_soon` after each."""

    def __init__(self, connection: "Http2Connection", number: int) -> None:
        self.head: Headers | None = None
        self.unsent: list[bytes] = []
        self.trailers: Headers | None = None
        """With no head before them, they are the whole response."""
        self.number = number
        self.has_responded = False
        self.uncredited_bytes = 0
        self.client_is_done = False
        self.is_paused = False
        """While set, the client gets no credit to send more."""
        self.connection = connection

    def flush_soon(self) -> None:
        self.connection.flush_soon(self)


class Http2Connection(asyncio.Protocol):
    """One connection. All that one turn of the loop produces leaves in one write."""

    _transport: asyncio.Transport
    _preface_timer: asyncio.TimerHandle

    def __init__(
        self,
        open_stream: Callable[[dict[bytes, bytes], Stream], Receiver],
        connections: set["Http2Connection"],
    ) -> None:
        self._open_stream = open_stream
        self._connections = connections
        self._loop = asyncio.get_running_loop()
        self._session = ngh2.Connection(ngh2.Role.SERVER, _CONFIGURATION)
        self._streams: dict[int, tuple[Stream, Receiver]] = {}
        self._to_flush: dict[int, Stream] = {}
        self._owed_credit: set[Stream] = set()
        self._to_reset: set[int] = set()
        """Streams that we have ended and the client has not."""
        self._socket_is_full = self._is_closed = False
        self._idle_frames, self._idle_since_s = 0, 0.0
        self.stalled_bytes = 0
        """Of all streams' data, what a window or the socket has had no room for."""

    @property
    def has_unsent_data(self) -> bool:
        return bool(self._to_flush or self.stalled_bytes or self._transport.get_write_buffer_size())

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        # Or a client that loses its power or its network would keep its calls open for ever.
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._preface_timer = self._loop.call_later(_PREFACE_TIMEOUT_S, self.close)
        self._connections.add(self)
        self._session.initiate_connection(_SETTINGS)
        self._session.set_local_window_size(_CONNECTION_WINDOW_BYTES)
        self._write()

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.discard(self)
        self._drop()

    def close(self) -> None:
        self._flush()
        if not self._is_closed:
            self._session.terminate_connection()
            self._transport.write(self._session.data_to_send())
            self._drop()

    def pause_writing(self) -> None:
        self._socket_is_full = True
        self._transport.pause_reading()

    def resume_writing(self) -> None:
        self._socket_is_full = False
        self._transport.resume_reading()
        self._loop.call_soon(self._write)

    def data_received(self, data: bytes) -> None:
        if self._is_closed:
            return
        try:
            self._session.receive_data(data)
        except ngh2.NGH2Error as error:
            self._refuse(error)
            return
        self._handle_events()
        if self._session.want_write or not self._session.want_read:
            self._write()

    def flush_soon(self, stream: Stream) -> None:
        if not self._to_flush:
            self._loop.call_soon(self._flush)
        self._to_flush[stream.number] = stream

    def _handle_events(self) -> None:
        for event in self._session.events():
            if self._is_closed:
                return
            if type(event) is ngh2.DataReceived:
                self._on_data(event.stream_id, event.data, event.end_stream)
            elif type(event) is ngh2.RequestReceived:
                stream = Stream(self, event.stream_id)
                self._streams[stream.number] = (
                    stream,
                    self._open_stream(dict(event.headers), stream),
                )
                if event.end_stream:
                    self._on_data(stream.number, b"", True)
            elif type(event) is ngh2.StreamClosed:
                self._forget(event.stream_id)
            elif type(event) is ngh2.TrailersReceived:
                self._on_data(event.stream_id, b"", True)
            elif type(event) in (ngh2.PingReceived, ngh2.SettingsReceived):
                self._on_idle_frame()
            elif type(event) is ngh2.ConnectionClosed:
                if event.error_code:
                    _log_broken(event.debug_data.decode(errors="replace") or event.error_code)
                self._drop()

    def _on_data(self, number: int, data: bytes, is_last: bool) -> None:
        if number not in self._streams:
            self._session.acknowledge_received_data(len(data), number)
            return
        stream, receiver = self._streams[number]
        if data:
            self._idle_frames = 0
            stream.uncredited_bytes += len(data)
            if stream.uncredited_bytes > _CREDIT_STEP_BYTES:
                self._owed_credit.add(stream)
                self.flush_soon(stream)
            receiver.on_data(data)
        if is_last:
            stream.client_is_done = True
            receiver.on_last_data()

    def _on_idle_frame(self) -> None:
        self._preface_timer.cancel()  # A client's preface ends with its settings.
        if (now_s := self._loop.time()) > self._idle_since_s + _IDLE_PERIOD_S:
            self._idle_frames, self._idle_since_s = 0, now_s
        self._idle_frames += 1
        if self._idle_frames > _MAX_IDLE_FRAMES:
            self._refuse(ngh2.DenialOfServiceError("too many pings or settings"))

    def _flush(self) -> None:
        streams, self._to_flush = self._to_flush, {}
        for number, stream in streams.items():
            if number in self._streams:
                try:
                    self._submit(stream)
                except ngh2.StreamUnavailableError:
                    self._forget(number)  # nghttp2 is resetting it, for a rule that it broke.
        self._write()

    def _submit(self, stream: Stream) -> None:
        session, number = self._session, stream.number
        if stream.head:
            session.send_response(number, stream.head)
            stream.head, stream.has_responded = None, True
        if stream.unsent:
            session.send_data(number, b"".join(stream.unsent))
            stream.unsent.clear()
            self._idle_frames = 0
        if stream.trailers:
            if stream.has_responded:
                session.send_trailers(number, stream.trailers)
            else:
                session.send_response(number, stream.trailers, end_stream=True)
            stream.trailers = None
            if not stream.client_is_done:
                self._to_reset.add(number)

    def _write(self) -> None:
        if self._is_closed:
            return
        if not self._socket_is_full:
            self._transport.write(self._session.data_to_send())
        self.stalled_bytes = self._session.queued_body_size()
        self._handle_events()
        if (self._owed_credit or self._to_reset) and not self._socket_is_full:
            self._follow_sent_data()

    def _follow_sent_data(self) -> None:
        """Credit waits for a stream's data to leave, so a client that does not read cannot send."""
        session = self._session
        for stream in list(self._owed_credit):
            if not (stream.is_paused or session.queued_body_size(stream.number)):
                self._credit(stream)
        for number in list(self._to_reset):
            if not session.queued_body_size(number):  # Any sooner, it would overtake the trailers.
                self._to_reset.remove(number)
                session.reset_stream(number, ErrorCode.NO_ERROR)
        if session.want_write and (frames := session.data_to_send()):
            self._transport.write(frames)
            self._handle_events()

    def _credit(self, stream: Stream) -> None:
        self._owed_credit.discard(stream)
        if stream.uncredited_bytes and not self._is_closed:
            self._session.acknowledge_received_data(stream.uncredited_bytes, stream.number)
            stream.uncredited_bytes = 0

    def _forget(self, number: int) -> None:
        if number in self._streams:
            stream, receiver = self._streams.pop(number)
            self._to_reset.discard(number)
            self._credit(stream)  # To the connection's window.
            receiver.on_closed()

    def _refuse(self, error: ngh2.NGH2Error) -> None:
        _log_broken(error)
        is_flood = isinstance(error, ngh2.DenialOfServiceError)
        code = ErrorCode.ENHANCE_YOUR_CALM if is_flood else ErrorCode.PROTOCOL_ERROR
        self._transport.write(_GOAWAY + code.to_bytes(4))  # A failed session sends nothing more.
        self._drop()

    def _drop(self) -> None:
        """Ends its calls now, since the transport stays open for as long as nobody reads it."""
        self._is_closed, self.stalled_bytes = True, 0
        self._preface_timer.cancel()
        self._transport.close()
        for number in list(self._streams):
            self._forget(number)


def _log_broken(cause: object) -> None:
    logger.warning("Closing a gRPC connection that broke the rules of HTTP/2: %s", cause)
