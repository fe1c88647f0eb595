"""The router: a whole Ropeway server, whose backend and tensor models are the fleet's."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, aclosing
from functools import partial
from typing import TYPE_CHECKING, Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ropeway.cluster.fleet import Fleet
from ropeway.cluster.messages import Catalogue, Describe, ShowDashboard
from ropeway.cluster.remote_loader import RemoteLoader
from ropeway.cluster.remote_repository import RemoteRepository
from ropeway.engine.settings import EngineSettings
from ropeway.server.composition import compose
from ropeway.server.dashboard.routes import read_poll, state_response
from ropeway.server.grpc.server import GrpcServer
from ropeway.server.monitoring.metrics import merged
from ropeway.server.service import Service
from ropeway.server.settings import ServerSettings
from ropeway.serving.registry import ModelRegistry
from ropeway.serving.residency import Load
from ropeway.serving.response_store import ResponseStore
from ropeway.storage.directory import StateDirectory

if TYPE_CHECKING:
    from ray.serve.handle import DeploymentHandle


def limits_of(settings: ServerSettings) -> EngineSettings:
    if settings.models:
        return settings.models[0].settings
    return EngineSettings(max_queue_size=settings.repository.max_backlog)


def open_state_directory(settings: ServerSettings, resources: ExitStack) -> StateDirectory | None:
    """For stored responses, and the language models' sequences."""
    if settings.state_dir is None:
        return None
    path, size = settings.state_dir, settings.state_dir_size
    return resources.enter_context(StateDirectory.open(path / "router", size, group=path))


async def router_service(
    replicas: "DeploymentHandle[Any]",
    settings: ServerSettings,
    directory: StateDirectory | None,
    grpc: GrpcServer | None,
    metrics_listener: socket.socket | None = None,
    replica_count: int | None = None,
) -> Service:
    """Call it on the loop that will serve. It waits for a replica to be running.

    With a `replica_count` they are its own: it waits for that many, and they stop with it.
    """
    fleet = Fleet(replicas, limits_of(settings))
    while len(fleet.serving) < (replica_count or 1):
        await fleet.next_joining()
    catalogue: Catalogue = await fleet.ask(fleet.serving[0], Describe())
    registry = await _remote_registry(fleet, settings, directory) if settings.models else None
    state_route = Route("/dashboard/state", partial(_dashboard_state, fleet))
    monitor = Service(
        [state_route], [_FleetCollector(fleet, generates=bool(registry))], lambda: aclosing(fleet)
    )
    repository = partial(RemoteRepository, fleet, catalogue, owns_fleet=bool(replica_count))
    return compose(settings, registry, monitor, directory, grpc, metrics_listener, repository)


async def _remote_registry(
    fleet: Fleet, settings: ServerSettings, directory: StateDirectory | None
) -> ModelRegistry:
    loader = RemoteLoader(fleet)
    registry = ModelRegistry(
        loader,
        # Pages are in the replicas' directories, which a deletion cannot reach while they are down.
        ResponseStore(directory, holds_pages=False),
        max_loaded=settings.max_loaded_models,
        aging_s=settings.repository.aging_s,
    )
    for spec in settings.models:
        order = Load(spec.name, has_slot=True, is_alone=True)
        registry.add(spec, await loader.load(spec, order) if spec.is_pinned else None)
    return registry


async def _dashboard_state(fleet: Fleet, request: Request) -> Response:
    """Of the oldest replica: clocks and batches of several would not fit one timeline."""
    order = ShowDashboard(read_poll(request))
    return state_response(await fleet.ask((await fleet.candidates())[0], order))


class _FleetCollector(Collector):
    """The replicas' engine metrics as last reported, each under a `replica` label."""

    def __init__(self, fleet: Fleet, *, generates: bool) -> None:
        self._fleet = fleet
        self._generates = generates

    def collect(self) -> Iterator[Metric]:
        serving_count = len(self._fleet.serving)
        yield GaugeMetricFamily("ropeway_replicas", "Replicas that take new work.", serving_count)
        if self._generates:
            meaning = "Generations that went on after their replica stopped."
            yield CounterMetricFamily("ropeway_requests_moved", meaning, self._fleet.moved_count)
        reports = ((m.id, m.report) for m in self._fleet.members.values() if m.report)
        yield from merged((m, {"replica": id_}) for id_, report in reports for m in report.metrics)
