"""Runs the application on uvicorn."""

import logging
import socket
from collections.abc import Sequence
from contextlib import AsyncExitStack
from types import FrameType

import uvicorn

from ropeway.server.app import Service, create_app
from ropeway.server.joined_writes import JoinedWritesProtocol
from ropeway.server.listener import address_of

logger = logging.getLogger(__name__)

# Longer than clients and proxies keep an idle connection (5 to 60 s), so that they close it first
# and never send a request into one that we are closing.
_KEEP_ALIVE_S = 75
# Requests have been ended by the time this runs; it only waits for their last bytes to leave.
_FLUSH_AT_SHUTDOWN_S = 2


class HttpServer(uvicorn.Server):
    """`run(sockets)` serves until SIGINT, SIGTERM or `should_exit = True`, then returns."""

    def __init__(self, services: Sequence[Service]) -> None:
        super().__init__(
            uvicorn.Config(
                create_app(services),
                loop="uvloop",
                http=JoinedWritesProtocol,
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=_KEEP_ALIVE_S,
                timeout_graceful_shutdown=_FLUSH_AT_SHUTDOWN_S,
            )
        )
        self._services = services
        self._lifespans = AsyncExitStack()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        async with AsyncExitStack() as lifespans:
            for service in self._services:
                await lifespans.enter_async_context(service.lifespan())
            await super().startup(sockets)
            self._lifespans = lifespans.pop_all()
        for listener in (sockets or [])[:1]:
            logger.info("Ready at http://%s", address_of(listener))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("Shutting down")
        await self._lifespans.aclose()
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn would raise the signal again once it has stopped, and so exit with a failure.
        self.force_exit = self.should_exit
        self.should_exit = True
