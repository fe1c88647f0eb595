"""The gRPC port, from the first health check to the last connection."""

import asyncio
import socket
import time
from collections.abc import Callable, Mapping
from functools import partial

from ropeway.server.grpc.call import Call, Handler, Limits
from ropeway.server.grpc.http2 import Http2Connection, Stream
from ropeway.server.http.listener import address_of
from ropeway.server.http.offload import Offload
from ropeway.server.http.request_budget import RequestBudget
from ropeway.server.http.tls import Tls

MakeHandler = Callable[[dict[bytes, bytes], Call], Handler]
"""Takes a call's headers."""

_FLUSH_AT_SHUTDOWN_S = 2.0
_FLUSH_CHECK_S = 0.01


class GrpcServer:
    """A server that can start before its service. Until then calls wait, but for health checks.

    `answers_while_loading` has the encoded response to each of those, by its path.
    """

    def __init__(
        self,
        listener: socket.socket,
        tls: Tls | None,
        limits: Callable[[], Limits],
        answers_while_loading: Mapping[bytes, bytes],
    ) -> None:
        self.address = address_of(listener)
        self._listener = listener
        self._tls = tls
        self._limits = limits
        self._answers_while_loading = answers_while_loading
        self.offload = Offload("grpc")
        self._connections: set[Http2Connection] = set()
        self._server: asyncio.Server | None = None
        self._make_handler: MakeHandler | None = None
        self._has_loaded = asyncio.Event()

    async def start(self) -> None:
        """Begins to accept connections, unless it has already."""
        self._server = self._server or await asyncio.get_running_loop().create_server(
            partial(Http2Connection, self._open_call, self._connections),
            sock=self._listener,
            backlog=2048,
            ssl=self._tls.context("h2") if self._tls else None,
        )

    def open(self, make_handler: MakeHandler) -> None:
        self._make_handler = make_handler
        self._has_loaded.set()

    async def close(self) -> None:
        if self._server:
            self._server.close()
        await asyncio.sleep(0)  # For unary calls to pass on the errors that they have just got.
        deadline_s = time.monotonic() + _FLUSH_AT_SHUTDOWN_S
        while any(c.has_unsent_data for c in self._connections) and time.monotonic() < deadline_s:
            await asyncio.sleep(_FLUSH_CHECK_S)
        for connection in list(self._connections):
            connection.close()

    def _open_call(self, headers: dict[bytes, bytes], stream: Stream) -> Call:
        call = Call(stream, RequestBudget.of_this_loop(), self.offload, self._limits())
        if not call.accept(headers):
            return call
        if self._make_handler:
            call.hand_to(self._make_handler(headers, call))
        elif (answer := self._answers_while_loading.get(headers[b":path"])) is not None:
            call.send(answer)
            call.finish()
        else:
            call.pause_for(partial(self._hand_over_once_loaded, headers, call))
        return call

    async def _hand_over_once_loaded(self, headers: dict[bytes, bytes], call: Call) -> None:
        await self._has_loaded.wait()
        assert self._make_handler is not None
        call.hand_to(self._make_handler(headers, call))
