"""What a language model adds to the server."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

from ropeway.generation.engine import InferenceEngine
from ropeway.server.app import Service
from ropeway.server.engine_metrics import EngineCollector
from ropeway.server.routes import model_routes
from ropeway.server.served_model import ServedModel


def generation_service(
    engine: InferenceEngine,
    model_names: Sequence[str],
    template_arguments: Mapping[str, Any] | None = None,
) -> Service:
    """The service closes the engine when the server stops."""

    @asynccontextmanager
    async def lifespan() -> AsyncIterator[None]:
        try:
            yield
        finally:
            await asyncio.to_thread(engine.close)

    return Service(
        routes=model_routes(ServedModel(engine, model_names, template_arguments)),
        collectors=[EngineCollector(engine, model_names[0])],
        lifespan=lifespan,
        is_healthy=lambda: engine.is_alive,
    )
