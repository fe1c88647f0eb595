"""What a language model adds to the server."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from ropeway.engine.engine import InferenceEngine
from ropeway.server.app import Service
from ropeway.server.dashboard.timeline import timeline
from ropeway.server.llm.metrics import EngineCollector
from ropeway.server.llm.routes import model_routes
from ropeway.server.llm.served_model import ServedModel
from ropeway.server.request_log import request_log
from ropeway.serving.response_store import ResponseStore

if TYPE_CHECKING:
    from ropeway.storage.directory import StateDirectory


def generation_service(
    engine: InferenceEngine,
    model_names: Sequence[str],
    template_arguments: Mapping[str, Any] | None = None,
    *,
    state_directory: "StateDirectory | None" = None,
    exit_timeout_s: float = 0,
) -> Service:
    """When the server stops, open requests get `exit_timeout_s` to end, and the engine closes."""
    responses = ResponseStore(state_directory)

    @asynccontextmanager
    async def lifespan() -> AsyncIterator[None]:
        with request_log(engine.activity, model_names[0]), responses.sweeping():
            try:
                yield
                await asyncio.to_thread(engine.drain, exit_timeout_s)
            finally:
                await asyncio.to_thread(engine.close)

    model = ServedModel(
        engine,
        model_names,
        template_arguments,
        responses,
        require_room=engine.reception.require_room,
    )
    return Service(
        routes=model_routes(model),
        collectors=[EngineCollector(engine, model_names[0])],
        lifespan=lifespan,
        is_healthy=lambda: engine.is_alive,
        timeline=partial(timeline, engine),
    )
