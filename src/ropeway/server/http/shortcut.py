"""Shortcuts past the parser and the ASGI stack, for requests whose head has been seen before.

A client that streams sends the same few heads over and over. Whether the origin and the key pass,
and which route is meant, follow from the head and the port alone. So once a request has come the
whole way to a route, the route may offer to take later ones with the very same bytes for a head
straight from the socket. Any other head goes the whole way. The one verdict that can change is a
key's, so a shortcut must see that its caller has not been revoked.
"""

import asyncio
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, Protocol, TypeAlias

from starlette.types import ASGIApp

from ropeway.server.http.connection import LimitedConnection
from ropeway.server.http.offload import SMALL_BYTES

OFFER = "ropeway.offer_shortcut"
"""The key, in the scope of a request whose head can be remembered, of a function to offer with."""

_MAX_HEADS = 1024
_MAX_HEAD_BYTES = 4096
_HEAD_END = b"\r\n\r\n"
# With any of these, there is more to do than to take a body and give one.
_INVOLVED_HEADERS = frozenset(
    {b"content-encoding", b"expect", b"origin", b"transfer-encoding", b"upgrade"}
)


class Responder(Protocol):
    """How a shortcut answers a request that it has taken: by one call, after it has returned."""

    def answer(self, header_lines: bytes, body: bytes) -> None:
        """Sends a 200. Each line has its line break, and the content length is added."""

    def answer_with(self, app: ASGIApp) -> None:
        """Has an application answer, which must not act on the request again."""


Shortcut: TypeAlias = Callable[[bytes, Responder], Callable[[], object] | None]
"""Takes a body. Returns what to call if the client leaves, or None, having done nothing, to send
the request the whole way."""


class _Known(NamedTuple):
    shortcut: Shortcut
    request_bytes: int


KnownHeads: TypeAlias = dict[tuple[object, bytes], _Known]
"""One server's, by the address that it was called at and the head. Oldest first."""


class ShortcutConnection(LimitedConnection):
    """A connection that looks a request's head up before it parses it."""

    _is_parsing = False
    _new_head = b""
    """Of the request that the parser is about to read."""
    _incomplete = b""
    """A request with a known head, whose body is still arriving."""
    _taken = b""
    """The request that a shortcut has yet to answer."""
    _pipelined = b""
    _on_leave: Callable[[], object]
    _closes_after = False

    def __init__(self, known_heads: KnownHeads, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._known_heads = known_heads

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._write = transport.write

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._taken:
            self._on_leave()

    def data_received(self, data: bytes) -> None:
        if self._taken or self._pipelined:
            self._pipelined += data
            self.flow.pause_reading()
            return
        if self._incomplete:
            data, self._incomplete, self._silence_s = self._incomplete + data, b"", 0
        elif self._is_parsing or self.flow.write_paused or not self._is_parser_done():
            super().data_received(data)
            return
        head = data[: data.find(_HEAD_END, 0, _MAX_HEAD_BYTES) + len(_HEAD_END)]
        known = self._known_heads.get((self.server, head))
        if known is None:
            self._new_head = head
        elif len(data) < known.request_bytes:
            self._incomplete = data
            self._unset_keepalive_if_required()
            return
        elif len(data) == known.request_bytes and (
            on_leave := known.shortcut(data[len(head) :], self)
        ):
            self._taken, self._on_leave, self._silence_s = data, on_leave, 0
            self._unset_keepalive_if_required()
            return
        super().data_received(data)
        self._new_head = b""

    def answer(self, header_lines: bytes, body: bytes) -> None:
        if self._finish():
            common = _lines(*self.server_state.default_headers)
            closing = b"connection: close\r\n" if self._closes_after else b""
            form = b"HTTP/1.1 200 OK\r\n%b%bcontent-length: %d\r\n%b\r\n%b"
            self._write(form % (common, header_lines, len(body), closing, body))
            if self._closes_after:
                self.transport.close()

    def answer_with(self, app: ASGIApp) -> None:
        if request := self._finish():
            usual, self.app = self.app, app
            super().data_received(request)
            self.app = usual
            if self._closes_after:
                super().shutdown()

    def shutdown(self) -> None:
        if self._incomplete:
            data, self._incomplete = self._incomplete, b""
            super().data_received(data)
        if self._taken:
            self._closes_after = True
        else:
            super().shutdown()

    def on_message_begin(self) -> None:
        self._is_parsing = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        head, self._new_head = self._new_head, b""
        if head.startswith(b"POST "):
            self._invite_offer(head)
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._is_parsing = False
        super().on_message_complete()

    def _is_answering(self) -> bool:
        return bool(self._taken) or super()._is_answering()

    def _is_parser_done(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _invite_offer(self, head: bytes) -> None:
        headers, known_heads, key = dict(self.headers), self._known_heads, (self.server, head)
        body_bytes = int(headers.get(b"content-length", 0))
        if (
            0 < body_bytes <= SMALL_BYTES
            and head.count(b"\n") == len(self.headers) + 2  # So it is what the parser has read.
            and _INVOLVED_HEADERS.isdisjoint(headers)
            and self.parser.get_http_version() == "1.1"
            and self.parser.should_keep_alive()
        ):

            def offer(shortcut: Shortcut) -> None:
                known_heads[key] = _Known(shortcut, len(head) + body_bytes)
                if len(known_heads) > _MAX_HEADS:
                    del known_heads[next(iter(known_heads))]

            self.scope[OFFER] = offer  # type: ignore[literal-required]

    def _finish(self) -> bytes:
        """The request that was taken, unless its client has left."""
        request, self._taken = self._taken, b""
        if self.transport.is_closing():
            return b""
        if self._pipelined:
            self.loop.call_soon(self._read_pipelined)
        return request

    def _read_pipelined(self) -> None:
        data, self._pipelined = self._pipelined, b""
        if not self.transport.is_closing():
            self.flow.resume_reading()
            super().data_received(data)


@lru_cache(maxsize=1)
def _lines(*headers: tuple[bytes, bytes]) -> bytes:
    return b"".join([b"%b: %b\r\n" % header for header in headers])
