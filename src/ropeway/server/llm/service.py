"""What language models add to the server."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ropeway.server.llm.dialect import import_handler
from ropeway.server.llm.routes import model_routes
from ropeway.server.service import Service
from ropeway.serving.registry import ModelRegistry


def generation_service(registry: ModelRegistry, exit_timeout_s: float) -> Service:
    """Every dialect's routes. When the server stops, open requests get `exit_timeout_s` to end."""

    @asynccontextmanager
    async def lifespan() -> AsyncIterator[None]:
        if not registry.pinned:  # Its start has time to spare, and a first answer has none.
            await asyncio.to_thread(import_handler, "openai.chat:prepare")
        with registry.responses.sweeping():
            try:
                yield
                await registry.drain(exit_timeout_s)
            finally:
                await registry.aclose()

    return Service(
        routes=model_routes(registry),
        lifespan=lifespan,
        is_healthy=lambda: all(backend.is_alive for backend in registry.backends),
    )
