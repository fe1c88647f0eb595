"""Bounds what one HTTP connection can hold: uvicorn limits neither a head's size nor a wait."""

import asyncio
from itertools import chain
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 << 10
# Longer than clients and proxies keep an idle connection (5 to 60 s), so that they close it first
# and never send a request into one that we are closing.
MAX_SILENCE_S = 75


class LimitedConnection(HttpToolsProtocol):
    """An HTTP/1.1 connection with limits. The server calls `pass_time`, to spare it a timer."""

    _head_bytes = 0
    _unsent_bytes = 0
    _silence_s = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(cast(asyncio.Transport, _JoiningTransport(transport)))

    def data_received(self, data: bytes) -> None:
        # The parser holds a header back until it ends, so one that never does is caught here.
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response("")

    def on_headers_complete(self) -> None:
        self._head_bytes = len(self.url) + sum(map(len, chain.from_iterable(self.headers)))
        if self._head_bytes > MAX_HEAD_BYTES:
            raise ValueError  # uvicorn answers it with `send_400_response`.
        self._head_bytes = self._silence_s = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = self._silence_s = 0
        super().on_body(body)

    def send_400_response(self, msg: str) -> None:
        if self._head_bytes > MAX_HEAD_BYTES:
            msg = f"The request's URL and headers are larger than {MAX_HEAD_BYTES >> 10} KiB."
        super().send_400_response(msg)

    def resume_writing(self) -> None:
        self._silence_s = 0
        super().resume_writing()

    def pass_time(self, elapsed_s: float) -> None:
        """Drops a client that has neither sent what it owes nor read what it is owed."""
        earlier_bytes = self._unsent_bytes
        self._unsent_bytes = self.transport.get_write_buffer_size()
        if self._unsent_bytes:
            is_silent = self._unsent_bytes >= earlier_bytes
        else:
            is_silent = not (self._is_answering() or self.flow.read_paused)
        self._silence_s = self._silence_s + elapsed_s if is_silent else 0
        if self._silence_s > MAX_SILENCE_S:
            (self.transport.abort if self._unsent_bytes else self.transport.close)()

    def _is_answering(self) -> bool:
        cycle = self.cycle
        return cycle is not None and not (cycle.more_body or cycle.response_complete)


class _JoiningTransport:
    """A transport that holds a response's head until the next write, or the end of this turn.

    uvicorn writes head and body separately. For a small response the second system call, and the
    second wake-up of the client, cost more than all the rest of the request.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._call_soon = asyncio.get_running_loop().call_soon
        self._head = b""
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if self._head:
            data, self._head = self._head + data, b""
        elif data[:9] == b"HTTP/1.1 ":
            self._head = data
            self._call_soon(self._flush)
            return
        self._transport.write(data)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def _flush(self) -> None:
        if self._head and not self.is_closing():
            self.write(b"")
