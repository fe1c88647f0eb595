"""Bounds what one HTTP connection can hold: uvicorn limits neither a head's size nor a wait."""

from itertools import chain

from ropeway.server.http.joined_writes import JoinedWritesProtocol

MAX_HEAD_BYTES = 64 << 10
# Longer than clients and proxies keep an idle connection (5 to 60 s), so that they close it first
# and never send a request into one that we are closing.
MAX_SILENCE_S = 75


class LimitedConnection(JoinedWritesProtocol):
    """An HTTP/1.1 connection with limits. The server calls `pass_time`, to spare it a timer."""

    _head_bytes = 0
    _unsent_bytes = 0
    _silence_s = 0.0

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
        earlier_bytes, self._unsent_bytes = (
            self._unsent_bytes,
            self.transport.get_write_buffer_size(),
        )
        if self._unsent_bytes:
            is_silent = self._unsent_bytes >= earlier_bytes
        else:
            cycle = self.cycle
            is_answering = cycle is not None and not (cycle.more_body or cycle.response_complete)
            is_silent = not (is_answering or self.flow.read_paused)
        self._silence_s = self._silence_s + elapsed_s if is_silent else 0
        if self._silence_s > MAX_SILENCE_S:
            (self.transport.abort if self._unsent_bytes else self.transport.close)()
