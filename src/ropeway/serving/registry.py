"""The registry of the language models that one server serves."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ropeway.engine.backend import Backend
from ropeway.engine.engine import InferenceEngine
from ropeway.engine.pipeline import RequestPipeline
from ropeway.engine.settings import ModelSettings
from ropeway.serving.errors import ModelNotFoundError
from ropeway.serving.response_store import ResponseStore
from ropeway.serving.served_model import ServedModel


class ModelRegistry:
    """Served models by name. It owns their backends, from loading to unloading."""

    def __init__(self, responses: ResponseStore) -> None:
        self.responses = responses
        self.backends: list[Backend] = []
        self._models: dict[str, ServedModel] = {}

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models.values())

    def load(
        self, settings: ModelSettings, names: Sequence[str], template_arguments: Mapping[str, Any]
    ) -> InferenceEngine:
        """Starts an engine in this process, and serves it."""
        engine = InferenceEngine.from_pretrained(**vars(settings))
        self.add(engine.pipeline, engine.backend, names, template_arguments)
        return engine

    def add(
        self,
        pipeline: RequestPipeline,
        backend: Backend,
        names: Sequence[str],
        template_arguments: Mapping[str, Any],
    ) -> None:
        """Serves a backend that is running, under each of `names`."""
        self.backends.append(backend)
        for name in names:
            model = ServedModel(name, pipeline, backend, template_arguments, self.responses)
            self._models[name] = model

    def find(self, name: str | None) -> ServedModel:
        """A request that names no model gets the first."""
        if model := self._models.get(name) if name else next(iter(self), None):
            return model
        served = ", ".join(map(repr, self._models))
        raise ModelNotFoundError(
            f"The model {(name or '')[:200]!r} does not exist. This server has {served}.", "model"
        )

    async def drain(self, timeout_s: float) -> None:
        """Together, so that each stops admitting now, and their deadlines do not add up."""
        await asyncio.gather(*(asyncio.to_thread(b.drain, timeout_s) for b in self.backends))

    def unload(self) -> None:
        """Closes every backend. The names stay, so that a late request is told why it failed."""
        for backend in self.backends:
            backend.close()
