"""The `ModelLoader` of a router, whose models the replicas load."""

from typing import Any

from ropeway.cluster.fleet import MAX_ATTEMPTS, Fleet, Member, ReplicaLostError
from ropeway.cluster.messages import Identify, LoadedModel, LoadModel, Order, UnloadModel
from ropeway.cluster.remote_backend import RemoteBackend
from ropeway.engine.pipeline import RequestPipeline
from ropeway.serving.entry import RunningModel
from ropeway.serving.residency import Load
from ropeway.serving.spec import ModelSpec


class RemoteLoader:
    """One replica loads a model at once, and each other when it first gets a request for it.

    The router decides when a model is unloaded everywhere. A replica also makes room by itself.
    """

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    async def load(self, spec: ModelSpec, order: Load) -> RunningModel:
        loaded: LoadedModel = await self._ask_any(LoadModel(spec.name, order.has_slot))
        backend = RemoteBackend(self._fleet, spec.name)

        def close() -> None:
            backend.close()
            self._fleet.loop.call_soon_threadsafe(self._unload_everywhere, spec.name)

        return RunningModel(RequestPipeline(loaded.model), backend, close, loaded.memory_bytes)

    async def identify(self, spec: ModelSpec) -> bytes | None:
        identity: bytes | None = await self._ask_any(Identify(spec.name))
        return identity

    async def _ask_any(self, order: Order) -> Any:
        failed: list[Member] = []
        while True:
            member = min(await self._fleet.candidates(failed), key=lambda m: len(m.calls))
            try:
                return await self._fleet.ask(member, order)
            except ReplicaLostError:
                failed.append(member)
                if len(failed) == MAX_ATTEMPTS:
                    raise

    def _unload_everywhere(self, name: str) -> None:
        for member in self._fleet.serving:
            self._fleet.tell(member, UnloadModel(name))
