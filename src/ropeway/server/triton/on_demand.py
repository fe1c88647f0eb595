"""Puts off importing and starting Triton's protocol until a request asks for it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING

from starlette.routing import BaseRoute, Route, Router, WebSocketRoute
from starlette.types import Receive, Scope, Send

from ropeway.server.http.json_io import json_response
from ropeway.server.service import Service

if TYPE_CHECKING:
    from prometheus_client.core import Metric


def on_demand(make_service: Callable[[], Service]) -> Service:
    """`make_service` is called in a thread, and its routes must all be under `/v2`."""
    deferred = _Deferred(make_service)
    routes = Route("/v2{rest:path}", deferred), WebSocketRoute("/v2{rest:path}", deferred)
    return Service(routes, [deferred], deferred.lifespan)


class _Deferred:
    def __init__(self, make_service: Callable[[], Service]) -> None:
        self._make_service = make_service
        self._service = Service()
        self._running = AsyncExitStack()
        self._router: asyncio.Task[Router] | None = None
        self._has_stopped = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._router is None and self._has_stopped:
            await json_response({"error": "Server is stopping"}, 503)(scope, receive, send)
            return
        router = await self._started()
        await router(scope, receive, send)

    async def routes(self) -> Sequence[BaseRoute]:
        return () if self._has_stopped else (await self._started()).routes

    def collect(self) -> "Iterator[Metric]":
        for collector in self._service.collectors:
            yield from collector.collect()

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with self._running:
            try:
                yield
            finally:
                self._has_stopped = True
                if self._router:
                    await asyncio.wait([self._router])

    async def _started(self) -> Router:
        self._router = self._router or asyncio.create_task(self._start())
        return await asyncio.shield(self._router)

    async def _start(self) -> Router:
        service = await asyncio.to_thread(self._make_service)
        await self._running.enter_async_context(service.lifespan())
        self._service = service
        return Router(service.routes)
