"""The Serve applications: replicas alone, or behind a router that Serve runs too."""

import asyncio
import os
from contextlib import AsyncExitStack, ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from ray import serve
from ray.serve.config import AutoscalingConfig, RequestRouterConfig
from ray.serve.context import _get_global_client
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ropeway.cluster.environment import DIRECT_CALLS
from ropeway.cluster.node_share import needs_gpu, thread_count_of
from ropeway.cluster.replica import Replica, log_to_stderr
from ropeway.cluster.request_router import AddressedRouter
from ropeway.cluster.router import limits_of, open_state_directory, router_service
from ropeway.cluster.scale import Scale
from ropeway.server.asgi.gate import Gate
from ropeway.server.asgi.origins import guard_origins
from ropeway.server.http.listener import is_loopback_host
from ropeway.server.settings import ServerSettings
from ropeway.server.startup import claim_grpc, require_guard
from ropeway.serving.spec import ModelSpec

QUIET_LOG = {"log_level": "WARNING", "enable_access_log": False}
# Serve's own queue is first come, first served. Requests wait in ours, which knows priorities.
_NO_LIMIT = 1_000_000
_HEAD_NODE = {"node:__internal_head__": 0.001}


def replicas(settings: ServerSettings, scale: Scale) -> serve.Application:
    """With no count of threads, a replica takes all of a node's cores, so a node gets only one."""
    threads, options = thread_count_of(settings), dict[str, Any]()
    if threads is None and not needs_gpu(settings):
        options["max_replicas_per_node"] = 1
    if scale.max_replicas == scale.replicas:
        options["num_replicas"] = scale.replicas
    else:
        # A replica's calls are its running and waiting requests, and the router's watch.
        options["autoscaling_config"] = AutoscalingConfig(
            min_replicas=scale.replicas,
            max_replicas=scale.max_replicas,
            target_ongoing_requests=limits_of(settings).max_in_flight + 1,
        )
    routing: dict[str, Any] = {"request_router_class": AddressedRouter}
    deployment = serve.deployment(
        Replica,
        ray_actor_options={
            "num_cpus": threads or 1,
            "num_gpus": int(needs_gpu(settings)),
            "runtime_env": {"env_vars": DIRECT_CALLS},
        },
        request_router_config=RequestRouterConfig(**routing),
        max_ongoing_requests=_NO_LIMIT,
        max_constructor_retry_count=3,
        graceful_shutdown_wait_loop_s=0.5,
        graceful_shutdown_timeout_s=settings.repository.exit_timeout_s,
        logging_config=QUIET_LOG,
        **options,
    )
    return deployment.bind(_with_absolute_paths(settings), scale.max_replicas)


def routed_replicas(settings: ServerSettings, scale: Scale) -> serve.Application:
    """The router runs on the head node, which gives its gRPC port an address that stays."""
    deployment = serve.deployment(
        Router,
        ray_actor_options={
            "num_cpus": 0,
            "resources": _HEAD_NODE,
            "runtime_env": {"env_vars": DIRECT_CALLS},
        },
        max_ongoing_requests=_NO_LIMIT,
        graceful_shutdown_timeout_s=settings.repository.exit_timeout_s,
        logging_config=QUIET_LOG,
    )
    return deployment.bind(replicas(settings, scale), _with_absolute_paths(settings))


class Router:
    """The router's deployment, behind Serve's HTTP proxy. It listens for gRPC itself."""

    async def __init__(  # type: ignore[misc]
        self, replicas: DeploymentHandle[Any], settings: ServerSettings
    ) -> None:
        log_to_stderr(settings.log_level)
        await asyncio.to_thread(_require_guarded_proxy, settings)
        self._running = AsyncExitStack()
        resources = self._running.enter_context(ExitStack())
        grpc = claim_grpc(settings, resources)
        directory = open_state_directory(settings, resources)
        service = await router_service(replicas, settings, directory, grpc)
        await self._running.enter_async_context(service.lifespan())
        gate = Gate(settings.keys)
        gate.open(service)
        self._response = _Delegated(guard_origins(gate, replace(settings, tls=None)))

    async def __call__(self, request: Request) -> Response:
        return self._response

    async def __del__(self) -> None:
        """Serve awaits this before it ends the process."""
        await self._running.aclose()


class _Delegated(Response):
    """Serve's `ingress` wants its application before the replicas have said what they serve."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


def _require_guarded_proxy(settings: ServerSettings) -> None:
    """Serve's config files listen on every interface unless they name a host."""
    client = _get_global_client()  # Serve has no public way to read its own HTTP options.
    assert client is not None
    proxy = client.http_config
    if proxy.host is not None and not is_loopback_host(proxy.host):
        require_guard(f"Serve's proxy, at {proxy.host} port {proxy.port},", settings)


def _with_absolute_paths(settings: ServerSettings) -> ServerSettings:
    """A replica's working directory is its node's."""

    def located(name: str) -> str:
        return str(Path(name).absolute()) if Path(name).exists() else name

    def placed(spec: ModelSpec) -> ModelSpec:
        model = spec.settings
        speculate = located(os.fspath(model.draft_model)) if model.draft_model else model.speculate
        return replace(
            spec, settings=replace(model, model=located(model.name), speculate=speculate)
        )

    folders = [folder.absolute() for folder in settings.repository.folders]
    return replace(
        settings,
        models=list(map(placed, settings.models)),
        repository=replace(settings.repository, folders=folders),
        state_dir=settings.state_dir and settings.state_dir.absolute(),
    )
