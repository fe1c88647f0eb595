"""Runs the application on uvicorn, from the first health check to the end of draining."""

import asyncio
import logging
import signal
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AsyncExitStack, suppress
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any, cast

import uvicorn

from ropeway.server.asgi.gate import Gate
from ropeway.server.asgi.origins import guard_origins
from ropeway.server.http.connection import MAX_SILENCE_S, LimitedConnection
from ropeway.server.http.listener import address_of
from ropeway.server.http.shortcut import ShortcutConnection
from ropeway.server.service import Service
from ropeway.server.settings import ServerSettings
from ropeway.server.triton.common.limits import MAX_REQUEST_BYTES

if TYPE_CHECKING:
    from ropeway.server.grpc.server import GrpcServer

logger = logging.getLogger(__name__)

# Requests have been ended by the time this runs; it only waits for their last bytes to leave.
_FLUSH_AT_SHUTDOWN_S = 2
_TICK_S = 0.1  # How often uvicorn looks at `should_exit`, and calls `on_tick`.
_TICKS_PER_SWEEP = 10


class _StopRequested(KeyboardInterrupt):
    """Python may exit with SIGINT after a plain one, though caught, if it arose within `exec`."""


def _stop_signals() -> list[signal.Signals]:
    hangs_up = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN  # `nohup` has it ignored.
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hangs_up else [])]


def interrupt_on_stop_signals() -> None:
    def interrupt(number: int, frame: FrameType | None) -> None:
        raise _StopRequested

    for stop_signal in _stop_signals():
        signal.signal(stop_signal, interrupt)


def _websocket(**arguments: Any) -> asyncio.Protocol:
    """Stands for the class, which few servers need, so that none waits for it to be imported."""
    from ropeway.server.http.websocket import LimitedWebSocket

    return LimitedWebSocket(**arguments)


class HttpServer(uvicorn.Server):
    """`run(sockets)` serves until a stop signal or `should_exit = True`, drains, and returns.

    Leave `service` out to use `load_and_run`. `grpc` starts early, to answer health checks too.
    """

    def __init__(
        self,
        settings: ServerSettings,
        service: Service | None = None,
        grpc: "GrpcServer | None" = None,
    ) -> None:
        self._grpc = grpc
        self._gate = Gate(settings.keys)
        super().__init__(
            uvicorn.Config(
                guard_origins(self._gate, settings),
                interface="asgi3",
                loop="uvloop",
                http=cast(type[asyncio.Protocol], partial(ShortcutConnection, {})),
                ws=cast(type[asyncio.Protocol], _websocket),
                ws_max_size=MAX_REQUEST_BYTES,
                ws_ping_timeout=None,  # It would run on while we pause reading. See `pass_time`.
                ws_per_message_deflate=False,
                lifespan="off",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=MAX_SILENCE_S,
                timeout_graceful_shutdown=_FLUSH_AT_SHUTDOWN_S + 1,
            )
        )
        self.config.load()
        self.config.ssl = settings.tls.context("http/1.1") if settings.tls else None
        self.is_ready = False
        self.loop = Future[asyncio.AbstractEventLoop]()
        """For the loading thread to reach."""
        self._service = Future[Service | None]()
        if service is not None:
            self._service.set_result(service)
        self._lifespan = AsyncExitStack()
        self._opening: asyncio.Task[None] | None = None

    def load_and_run(self, sockets: list[socket.socket], load: Callable[[], Service]) -> None:
        """Answers health checks while `load` runs. Call it on the main thread.

        The loop gets a thread of its own, because only the main one can be interrupted, and a
        download must stop when it is told to.
        """
        with ThreadPoolExecutor(1, "ropeway-http") as thread:
            running = thread.submit(self.run, sockets)
            service = None
            try:
                with suppress(KeyboardInterrupt):
                    interrupt_on_stop_signals()
                    service = load()
            finally:
                for stop_signal in _stop_signals():
                    signal.signal(stop_signal, self.handle_exit)
                self._service.set_result(service)
            # Another thread may be the one that a signal wakes, and only this one runs handlers.
            while wait([running], _TICK_S).not_done:
                pass
            running.result()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self.loop.set_result(asyncio.get_running_loop())
        await super().startup(sockets)
        if self._grpc:
            await self._grpc.start()
        self._opening = asyncio.create_task(self._open(sockets or []))

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_SWEEP == 0:
            for connection in list(self.server_state.connections):
                cast(LimitedConnection, connection).pass_time(_TICKS_PER_SWEEP * _TICK_S)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        assert self._opening is not None
        if self.is_ready:
            logger.info("Shutting down when running requests have ended. Signal again to end them")
        await self._unless_forced(self._opening)
        self._gate.close()
        closing = asyncio.create_task(self._lifespan.aclose())
        await self._unless_forced(closing)
        if self._grpc and not self.is_ready:  # Otherwise its service has closed it.
            await self._grpc.close()
        asyncio.get_running_loop().call_later(_FLUSH_AT_SHUTDOWN_S, self._drop_connections)
        await super().shutdown(sockets)
        for task in (self._opening, closing):
            if not task.cancelled():
                task.result()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn would raise the signal again once it has stopped, and so exit with a failure.
        if sig != signal.SIGHUP:  # A closing terminal sends two, and systemd one after SIGTERM.
            self.force_exit = self.should_exit
        self.should_exit = True

    async def _open(self, sockets: Sequence[socket.socket]) -> None:
        try:
            service = await asyncio.wrap_future(self._service)
            if service is None:
                return
            await self._lifespan.enter_async_context(service.lifespan())
            self._gate.open(service)
            self.is_ready = True
            scheme = "https" if self.config.ssl else "http"
            for listener in sockets[:1]:
                logger.info("Ready at %s://%s", scheme, address_of(listener))
        finally:
            self.should_exit |= not self.is_ready

    def _drop_connections(self) -> None:
        """A client that is not reading never answers TLS's goodbye, which is no error of ours."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    async def _unless_forced(self, task: asyncio.Task[None]) -> None:
        """Waits for the task. A second signal cancels it, and it still finishes saving."""
        while not (task.done() or self.force_exit):
            await asyncio.wait([task], timeout=_TICK_S)
        await asyncio.sleep(0)  # One that has not begun would be cancelled before its `finally`.
        task.cancel()
        await asyncio.wait([task])
