"""The router: a whole Ropeway server, whose engine and tensor models are the fleet's."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from ropeway.cluster.fleet import Fleet
from ropeway.cluster.messages import Describe, Description, ShowDashboard
from ropeway.cluster.remote_engine import RemoteEngine
from ropeway.cluster.remote_repository import RemoteRepository
from ropeway.engine.settings import EngineSettings
from ropeway.server.app import Service
from ropeway.server.llm.routes import model_routes
from ropeway.server.llm.served_model import ServedModel
from ropeway.server.settings import ServerSettings
from ropeway.server.triton.protocol import protocol_service
from ropeway.server.triton.service import ServedEngine
from ropeway.serving.response_store import ResponseStore
from ropeway.storage.directory import StateDirectory

if TYPE_CHECKING:
    from ray.serve.handle import DeploymentHandle


def limits_of(settings: ServerSettings) -> EngineSettings:
    return settings.language_model or EngineSettings(max_queue_size=settings.repository.max_backlog)


def open_state_directory(settings: ServerSettings) -> StateDirectory | None:
    """For stored responses, and the language model's sequences."""
    if settings.state_dir is None:
        return None
    return StateDirectory.open(
        settings.state_dir / "router", settings.state_dir_size, group=settings.state_dir
    )


async def router_service(
    replicas: "DeploymentHandle[Any]",
    settings: ServerSettings,
    directory: StateDirectory | None,
    grpc_listener: socket.socket | None,
    metrics_listener: socket.socket | None = None,
    *,
    replica_count: int | None = None,
) -> Service:
    """Call it on the loop that will serve. It waits for a replica to be running.

    With a `replica_count` they are its own: it waits for that many, and they stop with it.
    """
    fleet = Fleet(replicas, limits_of(settings))
    while len(fleet.serving) < (replica_count or 1):
        await fleet.next_joining()
    description: Description = await fleet.ask(fleet.serving[0], Describe())
    routes: list[BaseRoute] = [Route("/dashboard/state", partial(_dashboard_state, fleet))]
    engine = served = None
    # Pages are in the replicas' directories, which a deletion cannot reach while they are down.
    responses = ResponseStore(directory, holds_pages=False)
    if description.language_model and settings.language_model:
        engine = RemoteEngine(fleet, description.language_model)
        names = settings.model_names or [settings.language_model.name]
        served = ServedEngine(engine.as_engine(), names, settings.max_sequence_idle_s)
        model = ServedModel(
            engine.as_engine(),
            names,
            settings.template_arguments,
            responses,
            on_continued=engine.chain,
        )
        routes += model_routes(model)
    protocol = protocol_service(
        replace(settings.repository, state_directory=directory),
        grpc_listener,
        metrics_listener,
        settings.keys,
        settings.tls,
        served,
        partial(RemoteRepository, fleet, description.catalogue, owns_fleet=bool(replica_count)),
    )

    @asynccontextmanager
    async def lifespan() -> AsyncIterator[None]:
        try:
            async with AsyncExitStack() as serving, AsyncExitStack() as speaking:
                serving.enter_context(responses.sweeping())
                await speaking.enter_async_context(protocol.lifespan())
                yield
                timeout_s = settings.repository.exit_timeout_s
                draining = asyncio.create_task(engine.close(timeout_s)) if engine else None
                try:
                    await speaking.aclose()  # In this task, so that no signal orphans the saving.
                    if draining:
                        await draining
                finally:
                    if draining:
                        draining.cancel()
        finally:
            await fleet.close()

    collectors = [*protocol.collectors, _FleetCollector(fleet, engine)]
    return Service([*protocol.routes, *routes], collectors, lifespan)


async def _dashboard_state(fleet: Fleet, request: Request) -> Response:
    """Of the oldest replica: clocks and batches of several would not fit one timeline."""
    member = (await fleet.candidates())[0]
    body = await fleet.ask(member, ShowDashboard(request.scope["query_string"]))
    return Response(body, headers={"cache-control": "no-store"}, media_type="application/json")


class _FleetCollector(Collector):
    """The replicas' engine metrics as last reported, each under a `replica` label."""

    def __init__(self, fleet: Fleet, engine: RemoteEngine | None) -> None:
        self._fleet = fleet
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        serving_count = len(self._fleet.serving)
        yield GaugeMetricFamily("ropeway_replicas", "Replicas that take new work.", serving_count)
        if self._engine:
            meaning = "Generations that went on after their replica stopped."
            yield CounterMetricFamily("ropeway_requests_moved", meaning, self._engine.moved_count)
        merged: dict[str, Metric] = {}
        for member in self._fleet.members.values():
            for metric in member.report.metrics if member.report else ():
                if metric.name not in merged:
                    merged[metric.name] = Metric(metric.name, metric.documentation, metric.type)
                for sample in metric.samples:
                    labels = sample.labels | {"replica": member.id}
                    merged[metric.name].add_sample(sample.name, labels, sample.value)
        yield from merged.values()
