"""What language models add to the server."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from ropeway.engine.engine import InferenceEngine
from ropeway.server.app import Service
from ropeway.server.dashboard.timeline import timeline
from ropeway.server.llm.metrics import EngineCollector
from ropeway.server.llm.routes import model_routes
from ropeway.server.request_log import request_log
from ropeway.serving.registry import ModelRegistry


def generation_service(registry: ModelRegistry, exit_timeout_s: float) -> Service:
    """Every dialect's routes. When the server stops, open requests get `exit_timeout_s` to end."""

    @asynccontextmanager
    async def lifespan() -> AsyncIterator[None]:
        with registry.responses.sweeping():
            try:
                yield
                await registry.drain(exit_timeout_s)
            finally:
                await asyncio.to_thread(registry.unload)

    return Service(
        routes=model_routes(registry),
        lifespan=lifespan,
        is_healthy=lambda: all(backend.is_alive for backend in registry.backends),
    )


def engine_monitor(engine: InferenceEngine, model_name: str) -> Service:
    """The metrics, request log and dashboard lanes of an engine in this process."""

    @asynccontextmanager
    async def lifespan() -> AsyncIterator[None]:
        with request_log(engine.activity, model_name):
            yield

    collectors = [EngineCollector(engine, model_name)]
    return Service(collectors=collectors, lifespan=lifespan, timeline=partial(timeline, engine))
