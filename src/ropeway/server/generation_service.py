"""What a language model adds to the server."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from ropeway.generation.engine import InferenceEngine
from ropeway.server.app import Service
from ropeway.server.engine_metrics import EngineCollector
from ropeway.server.openai.routes import OpenAIRoutes


def generation_service(engine: InferenceEngine, model_names: Sequence[str]) -> Service:
    """The service closes the engine when the server stops."""

    @asynccontextmanager
    async def lifespan() -> AsyncIterator[None]:
        try:
            yield
        finally:
            await asyncio.to_thread(engine.close)

    return Service(
        routes=OpenAIRoutes(engine, model_names).routes(),
        collectors=[EngineCollector(engine, model_names[0])],
        lifespan=lifespan,
        is_healthy=lambda: engine.is_alive,
    )
