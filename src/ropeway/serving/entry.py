"""What the registry holds for each model, and what it needs of whatever loads them."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from ropeway.engine.backend import Backend
from ropeway.engine.pipeline import RequestPipeline
from ropeway.serving.residency import Load
from ropeway.serving.spec import ModelSpec


@dataclass(frozen=True, slots=True)
class RunningModel:
    """A model that is loaded."""

    pipeline: RequestPipeline
    backend: Backend
    close: Callable[[], None]
    """Blocks until its memory has been given back. It may be called twice."""
    memory_bytes: int = 0
    """Its weights, and a KV pool whose size was given. Other pools grow as they are used."""


class ModelLoader(Protocol):
    """What starts models for a registry: in this process, or on the replicas."""

    async def load(self, spec: ModelSpec, order: Load) -> RunningModel:
        """Raises `ModelLoadError`, or `NoRoomError` if it would load once another had gone."""

    async def identify(self, spec: ModelSpec) -> bytes | None:
        """The `identity` of a model that need not be loaded. None if its files cannot be read."""


@dataclass(eq=False, slots=True)
class ModelRecord:
    """One model's life in a server, over all its loads."""

    spec: ModelSpec
    running: RunningModel | None = None
    max_model_len: int | None = None
    task: str | None = None
    """These two are as it was last loaded."""
    failure: str | None = None
    """Why its latest load failed."""
    retry_at_s: float = 0.0
    load_counts: Counter[str] = field(default_factory=Counter)
    """By outcome."""


@dataclass(frozen=True, slots=True)
class ModelEntry:
    """A model under one of its names or its adapters', whether or not it is loaded."""

    name: str
    record: ModelRecord
    created_s: int = field(default_factory=lambda: int(time.time()))

    @property
    def spec(self) -> ModelSpec:
        return self.record.spec

    @property
    def adapter(self) -> str | None:
        return None if self.name in self.spec.names else self.name

    @property
    def running(self) -> RunningModel | None:
        return self.record.running

    @property
    def max_model_len(self) -> int | None:
        """None if it has never been loaded, and was given none."""
        return self.record.max_model_len or self.spec.settings.max_model_len
