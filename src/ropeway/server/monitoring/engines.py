"""The engines of this process, with their metrics, request logs and dashboard lanes."""

import asyncio
from collections import deque
from contextlib import ExitStack, suppress
from functools import partial
from threading import Event

from ropeway.core.cancellation import run_until
from ropeway.engine.engine import InferenceEngine
from ropeway.server.monitoring.request_log import request_log
from ropeway.serving import engine_loader
from ropeway.serving.entry import RunningModel
from ropeway.serving.residency import Load
from ropeway.serving.spec import ModelSpec
from ropeway.text.tokenizer import Tokenizer

KEPT_TOKENIZERS = 4
"""Of the latest loads. One takes tens of megabytes, and a fifth of a small model's load."""


class LocalEngines:
    """The `ModelLoader` of a plain server or a replica. It watches each engine while it runs."""

    def __init__(self) -> None:
        self.by_name: dict[str, InferenceEngine] = {}
        self._tokenizers = deque[Tokenizer](maxlen=KEPT_TOKENIZERS)

    def watch(self, name: str, engine: InferenceEngine) -> RunningModel:
        running = ExitStack()
        running.enter_context(request_log(engine.activity, name))
        running.enter_context(engine)
        self.by_name[name] = engine
        running.callback(self.by_name.pop, name)
        return RunningModel(engine.pipeline, engine.backend, running.close, engine.memory_bytes)

    def load_pinned(self, spec: ModelSpec) -> RunningModel:
        return self.watch(spec.name, engine_loader.start_engine(spec))

    async def load(self, spec: ModelSpec, order: Load) -> RunningModel:
        cancelled, start = Event(), partial(engine_loader.start_engine_on_demand, spec, order)
        loading = asyncio.create_task(asyncio.to_thread(run_until, cancelled, start))
        try:
            engine = await asyncio.shield(loading)
        except asyncio.CancelledError:
            cancelled.set()
            with suppress(Exception, asyncio.CancelledError):
                await asyncio.to_thread((await loading).close)  # It was past its last matrix.
            raise
        self._tokenizers.append(engine.pipeline.model.tokenizer)  # The next load will find it.
        return self.watch(spec.name, engine)

    async def identify(self, spec: ModelSpec) -> bytes | None:
        return await asyncio.to_thread(engine_loader.read_identity, spec)
