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
from ropeway.cluster.messages import Describe, Description, ShowDashboard
from ropeway.cluster.remote_backend import RemoteBackend
from ropeway.cluster.remote_repository import RemoteRepository
from ropeway.engine.pipeline import RequestPipeline
from ropeway.engine.settings import EngineSettings
from ropeway.server.composition import compose
from ropeway.server.dashboard.routes import read_poll, state_response
from ropeway.server.service import Service
from ropeway.server.settings import ServerSettings
from ropeway.serving.registry import ModelRegistry
from ropeway.serving.response_store import ResponseStore
from ropeway.storage.directory import StateDirectory

if TYPE_CHECKING:
    from ray.serve.handle import DeploymentHandle


def limits_of(settings: ServerSettings) -> EngineSettings:
    return settings.language_model or EngineSettings(max_queue_size=settings.repository.max_backlog)


def open_state_directory(settings: ServerSettings, resources: ExitStack) -> StateDirectory | None:
    """For stored responses, and the language model's sequences."""
    if settings.state_dir is None:
        return None
    path, size = settings.state_dir, settings.state_dir_size
    return resources.enter_context(StateDirectory.open(path / "router", size, group=path))


async def router_service(
    replicas: "DeploymentHandle[Any]",
    settings: ServerSettings,
    directory: StateDirectory | None,
    grpc_listener: socket.socket | None,
    metrics_listener: socket.socket | None = None,
    replica_count: int | None = None,
) -> Service:
    """Call it on the loop that will serve. It waits for a replica to be running.

    With a `replica_count` they are its own: it waits for that many, and they stop with it.
    """
    fleet = Fleet(replicas, limits_of(settings))
    while len(fleet.serving) < (replica_count or 1):
        await fleet.next_joining()
    description: Description = await fleet.ask(fleet.serving[0], Describe())
    registry = backend = None
    if description.language_model and settings.language_model:
        # Pages are in the replicas' directories, which a deletion cannot reach while they are down.
        registry = ModelRegistry(ResponseStore(directory, holds_pages=False))
        pipeline, backend = RequestPipeline(description.language_model), RemoteBackend(fleet)
        names = settings.model_names or [settings.language_model.name]
        registry.add(pipeline, backend, names, settings.template_arguments)

    state_route = Route("/dashboard/state", partial(_dashboard_state, fleet))
    monitor = Service([state_route], [_FleetCollector(fleet, backend)], lambda: aclosing(fleet))
    repository = partial(
        RemoteRepository, fleet, description.catalogue, owns_fleet=bool(replica_count)
    )
    return compose(
        settings, registry, monitor, directory, grpc_listener, metrics_listener, repository
    )


async def _dashboard_state(fleet: Fleet, request: Request) -> Response:
    """Of the oldest replica: clocks and batches of several would not fit one timeline."""
    order = ShowDashboard(*read_poll(request))
    return state_response(await fleet.ask((await fleet.candidates())[0], order))


class _FleetCollector(Collector):
    """The replicas' engine metrics as last reported, each under a `replica` label."""

    def __init__(self, fleet: Fleet, backend: RemoteBackend | None) -> None:
        self._fleet = fleet
        self._backend = backend

    def collect(self) -> Iterator[Metric]:
        serving_count = len(self._fleet.serving)
        yield GaugeMetricFamily("ropeway_replicas", "Replicas that take new work.", serving_count)
        if self._backend:
            meaning = "Generations that went on after their replica stopped."
            yield CounterMetricFamily("ropeway_requests_moved", meaning, self._backend.moved_count)
        merged: dict[str, Metric] = {}
        for member in self._fleet.members.values():
            for metric in member.report.metrics if member.report else ():
                if metric.name not in merged:
                    merged[metric.name] = Metric(metric.name, metric.documentation, metric.type)
                for sample in metric.samples:
                    labels = sample.labels | {"replica": member.id}
                    merged[metric.name].add_sample(sample.name, labels, sample.value)
        yield from merged.values()
