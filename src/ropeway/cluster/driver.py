"""`ropeway serve --replicas`: deploys the replicas, and is their router until a signal."""

import asyncio
import logging
import os
import re
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ropeway.cluster import environment
from ropeway.cluster.node_share import needs_gpu, thread_count_of
from ropeway.cluster.scale import Scale
from ropeway.compute.cpu.machine import default_thread_count
from ropeway.core.errors import ModelLoadError, RopewayError
from ropeway.models.loading.opening import open_checkpoint
from ropeway.server.asgi.http_server import HttpServer, interrupt_on_stop_signals
from ropeway.server.service import Service
from ropeway.server.settings import ServerSettings
from ropeway.server.startup import claim_all
from ropeway.serving.engine_loader import download

if TYPE_CHECKING:
    from ray.serve.handle import DeploymentHandle


def run_cluster(settings: ServerSettings, scale: Scale) -> None:
    """Nothing here imports Ray before its environment is set."""
    for name, value in environment.DRIVER.items():
        os.environ.setdefault(name, value)
    with ExitStack() as resources:
        listeners = claim_all(settings, resources)
        server = HttpServer(settings, grpc=listeners.grpc)
        # The same command, run again after a kill, takes over the replicas that were left behind.
        name = f"ropeway-{socket.gethostname()}-{listeners.http.getsockname()[1]}"

        def load() -> Service:
            placed = resources.enter_context(_connected(settings, scale))
            # Ray has put in a handler that takes it for a crash, and aborts in mid-cleanup.
            interrupt_on_stop_signals()
            from ropeway.cluster.router import open_state_directory, router_service

            directory = open_state_directory(settings, resources)
            replicas = resources.enter_context(_deployed(name, placed, scale))
            making = router_service(
                replicas, settings, directory, listeners.grpc, listeners.metrics, scale.replicas
            )
            service = asyncio.run_coroutine_threadsafe(making, server.loop.result()).result()
            return _deleting_afterwards(service, name)

        server.load_and_run(listeners.for_http, load)


@contextmanager
def _connected(settings: ServerSettings, scale: Scale) -> Iterator[ServerSettings]:
    """Yields the settings for a replica: on one machine, they share its cores."""
    if scale.ray_address is None:
        share, models = max(1, default_thread_count() // scale.max_replicas), []
        for spec in settings.models:
            model = spec.settings
            # One download for all, and a wrong name is found before Ray has tried it many times.
            if spec.is_pinned:
                open_checkpoint(model.model, model.quantize, options=model)
            else:
                download(spec)
            models.append(replace(spec, settings=replace(model, threads=model.threads or share)))
        settings = replace(settings, models=models)
        cpu_count = (thread_count_of(settings) or share) * scale.max_replicas
        with environment.private_ray(cpu_count, scale.replicas if needs_gpu(settings) else 0):
            yield settings
        return
    import ray

    try:
        ray.init(scale.ray_address, logging_level=logging.WARNING)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise RopewayError(f"Cannot join Ray at {scale.ray_address}: {error}") from error
    try:
        yield settings
    finally:
        ray.shutdown()


@contextmanager
def _deployed(
    name: str, settings: ServerSettings, scale: Scale
) -> "Iterator[DeploymentHandle[Any]]":
    from ray import serve

    from ropeway.cluster.deployments import QUIET_LOG, replicas

    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    serve.start(proxy_location="Disabled", logging_config=QUIET_LOG)
    try:
        try:
            handle = serve.run(replicas(settings, scale), name=name, route_prefix=None)
        except RuntimeError as error:
            application = serve.status().applications.get(name)
            failures = application.deployments.values() if application else ()
            tracebacks = "\n".join(failure.message for failure in failures)
            ours = re.findall(r"^ropeway\.[\w.]+Error: (.+)", tracebacks, re.M | re.S)
            raise ModelLoadError(ours[-1].strip() if ours else str(error)) from error
        yield handle
    finally:
        serve.delete(name)


def _deleting_afterwards(service: Service, name: str) -> Service:
    """While the router's loop still runs: Serve logs errors for news that it cannot deliver."""
    from ray import serve

    @asynccontextmanager
    async def lifespan() -> AsyncIterator[None]:
        async with service.lifespan():
            yield
        await asyncio.to_thread(serve.delete, name)

    return replace(service, lifespan=lifespan)
