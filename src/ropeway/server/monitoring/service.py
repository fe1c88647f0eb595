"""What an engine in this process adds to the server, besides its backend."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from ropeway.engine.engine import InferenceEngine
from ropeway.server.monitoring.metrics import EngineCollector
from ropeway.server.monitoring.request_log import request_log
from ropeway.server.monitoring.timeline import timeline
from ropeway.server.service import Service


def engine_monitor(engine: InferenceEngine, model_name: str) -> Service:
    """The metrics, request log and dashboard lanes of an engine in this process."""

    @asynccontextmanager
    async def lifespan() -> AsyncIterator[None]:
        with request_log(engine.activity, model_name):
            yield

    collectors = [EngineCollector(engine, model_name)]
    return Service(collectors=collectors, lifespan=lifespan, timeline=partial(timeline, engine))
