"""Bounds what one WebSocket can hold, and counts what it has received against the budget."""

import asyncio
from typing import Any

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import CloseCode

from ropeway.core.errors import BackpressureError
from ropeway.server.http.request_budget import Lease, RequestBudget

_MAX_FRAMING_BYTES = 1 << 20  # Or a message could go on for ever in empty fragments.
_MAX_SILENCE_S = 75  # uvicorn pings every 20 s, and a browser answers by itself.


class LimitedWebSocket(WebSocketsSansIOProtocol):
    """A WebSocket with limits. The server calls `pass_time`, to spare it a timer."""

    _unsent_bytes = 0
    _silence_s = 0.0
    _is_midway = False
    """Whether some fragments of a message have come, and its last has not."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._lease = Lease(RequestBudget.of_this_loop())
        """Covers what has arrived, until the application receives it."""

    def connection_lost(self, exc: Exception | None) -> None:
        self._lease.release()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._silence_s = 0
        super().data_received(data)
        if self.transport.is_closing():
            return
        self._count(self._lease.size_bytes + len(data))
        if self._lease.size_bytes > self.config.ws_max_size + _MAX_FRAMING_BYTES:
            self._fail(CloseCode.MESSAGE_TOO_BIG, "the message has too many fragments")
        elif not self.writable.is_set():
            self.transport.pause_reading()  # Each ping that is read adds a pong to what is unsent.

    def resume_writing(self) -> None:
        self._silence_s = 0
        super().resume_writing()
        if not self.read_paused:
            self.transport.resume_reading()

    def handle_text(self, event: Any) -> None:
        self._is_midway = not event.fin
        super().handle_text(event)

    def handle_bytes(self, event: Any) -> None:
        self._is_midway = not event.fin
        super().handle_bytes(event)

    def handle_cont(self, event: Any) -> None:
        self._is_midway = not event.fin
        super().handle_cont(event)

    async def receive(self) -> Any:
        message = await super().receive()
        if self.queue.empty():
            self._count(min(self._lease.size_bytes, len(self.conn.reader.buffer)))
        return message

    def pass_time(self, elapsed_s: float) -> None:
        """Drops a client that has neither answered a ping nor read what it is owed."""
        earlier_bytes = self._unsent_bytes
        self._unsent_bytes = self.transport.get_write_buffer_size()
        # While reading is paused, it is we who have not seen the answer.
        is_silent = self._unsent_bytes >= earlier_bytes if earlier_bytes else not self.read_paused
        self._silence_s = self._silence_s + elapsed_s if is_silent else 0
        if self._silence_s > _MAX_SILENCE_S:
            self.transport.abort()

    def _count(self, size_bytes: int) -> None:
        try:
            if not self.queue.empty():
                self._lease.resize(size_bytes)
            elif self._is_midway or self.conn.reader.buffer:
                self._lease.resize(size_bytes, self._refuse)
            else:
                self._lease.release()
        except BackpressureError as error:
            self._refuse(error)

    def _refuse(self, error: BackpressureError) -> None:
        self._fail(CloseCode.TRY_AGAIN_LATER, str(error))

    def _fail(self, code: CloseCode, reason: str) -> None:
        self._lease.release()
        if not self.transport.is_closing():
            self.conn.fail(code, reason[:123])  # All that a close frame has room for.
            self.transport.write(b"".join(self.conn.data_to_send()))
            self.transport.close()
