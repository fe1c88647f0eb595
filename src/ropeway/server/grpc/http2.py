"""The server's side of an HTTP/2 connection (RFC 9113), as far as gRPC uses it.

It has no push and no priorities, and leaves header compression to `hpack`. The libraries were
measured first: grpcio's server passes each message through two more threads, and `h2` spends as
long on a frame as we do on the rest of the request. With either, a lone sequence waited a fifth
longer than on Triton.
"""

import asyncio
import logging
import socket
import struct
from collections.abc import Callable
from typing import Protocol, cast

import hpack

logger = logging.getLogger(__name__)

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_FRAME_HEAD = struct.Struct(">IBI")  # The length's three bytes with the type, flags, stream.
_SETTING = struct.Struct(">HI")
_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _GOAWAY, _WINDOW_UPDATE, _CONTINUATION = (
    0, 1, 3, 4, 6, 7, 8, 9,
)  # fmt: skip
_END_STREAM, _ACK, _END_HEADERS, _PADDED, _HAS_PRIORITY = 0x1, 0x1, 0x4, 0x8, 0x20
_MAX_STREAMS_SETTING, _WINDOW_SETTING = 3, 4
_NO_ERROR, _PROTOCOL_ERROR, _REFUSED_STREAM = (code.to_bytes(4) for code in (0, 1, 7))
_31_BITS = 2**31 - 1
_DEFAULT_WINDOW_BYTES = 65_535
_MAX_FRAME_BYTES = 16_384  # The protocol's default, which every peer accepts.

_MAX_HEADER_BYTES = 64 << 10
_WINDOW_BYTES = 4 << 20
# Calls can wait in a backlog for others on the same connection, so the usual 100 could deadlock.
_MAX_STREAMS = 10_000
_PREFACE_TIMEOUT_S = 30.0


def header_block(headers: dict[str, str]) -> bytes:
    """Encoded without the compression table, so that it is valid on any connection at any time."""
    encoder = hpack.Encoder()
    if ":status" in headers:  # Some decoders take a change of the table's size only in a head.
        encoder.header_table_size = 0
    return encoder.encode([(name, value, True) for name, value in headers.items()], huffman=False)


class Receiver(Protocol):
    def on_data(self, data: bytes) -> None: ...

    def on_last_data(self) -> None: ...

    def on_closed(self) -> None:
        """The stream is over, whichever side ended it."""


class Stream:
    """One stream. Fill in `head`, `unsent` and last `trailers`, with `flush_soon` after each."""

    def __init__(self, connection: "Http2Connection", number: int, window_bytes: int) -> None:
        self.head = b""
        self.unsent = bytearray()
        self.trailers: bytes | None = None
        self.number = number
        self.window_bytes = window_bytes
        self.uncredited_bytes = 0
        self.client_is_done = False
        self.is_paused = False
        """While set, the client gets no credit to send more."""
        self.stalled_bytes = 0
        """What the last flush had to leave in `unsent`."""
        self.connection = connection

    def flush_soon(self) -> None:
        self.connection.flush_soon(self)


class _ProtocolError(Exception):
    pass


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
        self._decoder = hpack.Decoder(_MAX_HEADER_BYTES)
        self._streams: dict[int, tuple[Stream, Receiver]] = {}
        self._to_flush: dict[int, Stream] = {}
        self._unread = b""
        self._frames: list[bytes] = []
        self._has_preface = False
        self._open_headers: tuple[int, int, bytes] | None = None
        self._last_stream = 0
        self._window_bytes = self._new_stream_window_bytes = _DEFAULT_WINDOW_BYTES
        self._uncredited_bytes = 0
        self._is_stalled = False
        """Whether some stream has data that a window, or the socket, had no room for."""
        self._socket_is_full = False
        self.stalled_bytes = 0
        """Over all streams."""

    @property
    def has_unsent_data(self) -> bool:
        return bool(self._to_flush or self.stalled_bytes or self._transport.get_write_buffer_size())

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        # Or a client that loses its power or its network would keep its calls open for ever.
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._preface_timer = self._loop.call_later(_PREFACE_TIMEOUT_S, self.close)
        self._connections.add(self)
        settings = (_MAX_STREAMS_SETTING, _MAX_STREAMS), (_WINDOW_SETTING, _WINDOW_BYTES)
        self._send(_SETTINGS, 0, 0, b"".join(_SETTING.pack(*setting) for setting in settings))
        self._send(_WINDOW_UPDATE, 0, 0, _WINDOW_BYTES.to_bytes(4))
        self._write()

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.discard(self)
        self._preface_timer.cancel()
        self._forget_all()

    def close(self, code: bytes = _NO_ERROR) -> None:
        self._flush()
        self._send(_GOAWAY, 0, 0, self._last_stream.to_bytes(4) + code)
        self._write()
        self._transport.close()
        self._forget_all()  # Now, since the transport stays open for as long as nobody reads it.

    def pause_writing(self) -> None:
        self._socket_is_full = True
        self._transport.pause_reading()

    def resume_writing(self) -> None:
        self._socket_is_full = False
        self._transport.resume_reading()
        self._retry_stalled()

    def data_received(self, data: bytes) -> None:
        try:
            self._unread = self._read_frames(self._unread + data)
        except (_ProtocolError, hpack.HPACKError, struct.error) as error:
            logger.warning("Closing a gRPC connection that broke the rules of HTTP/2: %s", error)
            self.close(_PROTOCOL_ERROR)
        if self._frames:
            self._write()

    def flush_soon(self, stream: Stream) -> None:
        if not self._to_flush:
            self._loop.call_soon(self._flush)
        self._to_flush[stream.number] = stream

    def _read_frames(self, data: bytes) -> bytes:
        """Returns what is left: the beginning of a frame."""
        at = 0
        if not self._has_preface:
            if not _PREFACE.startswith(data[: len(_PREFACE)]):
                raise _ProtocolError("no preface; is this an HTTP/1 or TLS client?")
            if len(data) < len(_PREFACE):
                return data
            self._has_preface, at = True, len(_PREFACE)
            self._preface_timer.cancel()
        while (start := at + _FRAME_HEAD.size) <= len(data):
            length_and_kind, flags, number = _FRAME_HEAD.unpack_from(data, at)
            end = start + (length_and_kind >> 8)
            if end - start > _MAX_FRAME_BYTES:
                raise _ProtocolError("a frame is too large")
            if end > len(data):
                break
            self._on_frame(length_and_kind & 0xFF, flags, number & _31_BITS, data[start:end])
            at = end
        return data[at:]

    def _on_frame(self, kind: int, flags: int, number: int, payload: bytes) -> None:
        if self._open_headers or kind == _CONTINUATION:
            first_flags, first_number, block = self._open_headers or (0, -1, b"")
            if kind != _CONTINUATION or number != first_number:
                raise _ProtocolError("a header block is interrupted")
            self._on_headers(first_flags | flags & _END_HEADERS, number, block + payload)
        elif kind == _DATA:
            self._on_data(flags, number, payload)
        elif kind == _WINDOW_UPDATE:
            if number in self._streams:
                self._streams[number][0].window_bytes += int.from_bytes(payload) & _31_BITS
            elif not number:
                self._window_bytes += int.from_bytes(payload) & _31_BITS
            self._retry_stalled()
        elif kind == _HEADERS:
            priority_bytes = 5 if flags & _HAS_PRIORITY else 0
            self._on_headers(flags, number, _unpadded(flags, payload)[priority_bytes:])
        elif kind == _RESET:
            self._forget(number)
        elif kind == _SETTINGS and not flags & _ACK:
            self._on_settings(payload)
        elif kind == _PING and not flags & _ACK:
            self._send(_PING, _ACK, 0, payload)

    def _on_settings(self, payload: bytes) -> None:
        for setting, value in _SETTING.iter_unpack(payload):
            if setting == _WINDOW_SETTING:
                for stream, _ in self._streams.values():
                    stream.window_bytes += value - self._new_stream_window_bytes
                self._new_stream_window_bytes = value
        self._send(_SETTINGS, _ACK, 0, b"")
        self._retry_stalled()

    def _on_headers(self, flags: int, number: int, block: bytes) -> None:
        if len(block) > _MAX_HEADER_BYTES:
            raise _ProtocolError("the headers are too large")
        if number % 2 == 0:
            raise _ProtocolError("a client's streams have odd numbers")
        self._open_headers = None if flags & _END_HEADERS else (flags, number, block)
        if self._open_headers:
            return
        headers = cast(list[tuple[bytes, bytes]], self._decoder.decode(block, raw=True))
        if number > self._last_stream:
            self._last_stream = number
            if len(self._streams) >= _MAX_STREAMS:
                self._send(_RESET, 0, number, _REFUSED_STREAM)
                return
            stream = Stream(self, number, self._new_stream_window_bytes)
            self._streams[number] = stream, self._open_stream(dict(headers), stream)
        self._on_data(flags & _END_STREAM, number, b"")

    def _on_data(self, flags: int, number: int, payload: bytes) -> None:
        self._uncredited_bytes += len(payload)
        if self._uncredited_bytes > _WINDOW_BYTES // 2:
            self._send(_WINDOW_UPDATE, 0, 0, self._uncredited_bytes.to_bytes(4))
            self._uncredited_bytes = 0
        if number not in self._streams:
            return  # It was sent before the client heard that we had closed the stream.
        stream, receiver = self._streams[number]
        stream.uncredited_bytes += len(payload)
        if stream.client_is_done or stream.uncredited_bytes > _WINDOW_BYTES:
            raise _ProtocolError("data past the end of a stream, or of its window")
        if stream.uncredited_bytes > _WINDOW_BYTES // 2:
            self.flush_soon(stream)
        receiver.on_data(_unpadded(flags, payload))
        if flags & _END_STREAM:
            stream.client_is_done = True
            receiver.on_last_data()

    def _retry_stalled(self) -> None:
        if self._is_stalled:
            self._is_stalled = False
            for stream, _ in self._streams.values():
                if stream.unsent:
                    self.flush_soon(stream)

    def _flush(self) -> None:
        streams, self._to_flush = self._to_flush, {}
        for number, stream in streams.items():
            if number in self._streams:
                self._flush_stream(stream)
        self._write()

    def _flush_stream(self, stream: Stream) -> None:
        number, unsent = stream.number, stream.unsent
        if stream.head:
            self._send(_HEADERS, _END_HEADERS, number, stream.head)
            stream.head = b""
        while unsent:
            size = min(len(unsent), stream.window_bytes, self._window_bytes, _MAX_FRAME_BYTES)
            if size <= 0 or self._socket_is_full:
                self._is_stalled = True
                break
            self._send(_DATA, 0, number, unsent[:size])
            del unsent[:size]
            stream.window_bytes -= size
            self._window_bytes -= size
        self.stalled_bytes += len(unsent) - stream.stalled_bytes
        stream.stalled_bytes = len(unsent)
        if unsent:
            return  # With no new credit, so a client that does not read soon cannot send.
        if stream.trailers:
            self._send(_HEADERS, _END_HEADERS | _END_STREAM, number, stream.trailers)
            if not stream.client_is_done:
                self._send(_RESET, 0, number, _NO_ERROR)
            self._forget(number)
        elif stream.uncredited_bytes > _WINDOW_BYTES // 2 and not stream.is_paused:
            self._send(_WINDOW_UPDATE, 0, number, stream.uncredited_bytes.to_bytes(4))
            stream.uncredited_bytes = 0

    def _forget(self, number: int) -> None:
        if number in self._streams:
            stream, receiver = self._streams.pop(number)
            self.stalled_bytes -= stream.stalled_bytes
            receiver.on_closed()

    def _forget_all(self) -> None:
        for number in list(self._streams):
            self._forget(number)

    def _send(self, kind: int, flags: int, number: int, payload: bytes | bytearray) -> None:
        self._frames.append(_FRAME_HEAD.pack(len(payload) << 8 | kind, flags, number) + payload)

    def _write(self) -> None:
        frames, self._frames = self._frames, []
        if not self._transport.is_closing():
            self._transport.write(b"".join(frames))


def _unpadded(flags: int, payload: bytes) -> bytes:
    if not flags & _PADDED:
        return payload
    if not payload or payload[0] >= len(payload):
        raise _ProtocolError("a frame is shorter than its padding")
    return payload[1 : len(payload) - payload[0]]
