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
from ropeway.cluster.scale import Scale
from ropeway.compute.cpu.machine import default_thread_count
from ropeway.core.errors import ModelLoadError, RopewayError
from ropeway.models.loading.opening import open_checkpoint
from ropeway.server.asgi.http_server import HttpServer, interrupt_on_stop_signals
from ropeway.server.service import Service
from ropeway.server.settings import ServerSettings
from ropeway.server.startup import claim_all

if TYPE_CHECKING:
    from ray.serve.handle import DeploymentHandle


def run_cluster(settings: ServerSettings, scale: Scale) -> None:
    """Nothing here imports Ray before its environment is set."""
    for name, value in environment.DRIVER.items():
        os.environ.setdefault(name, value)
    with ExitStack() as resources:
        listeners, server = claim_all(settings, resources), HttpServer(settings)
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
        threads, gpu_count = 1, 0
        if model := settings.language_model:
            # One download for all, and a wrong name is found before Ray has tried it many times.
            open_checkpoint(model.model, model.quantize)
            gpu_count = scale.replicas if model.device == "cuda" else 0
            threads = model.threads or max(1, default_thread_count() // scale.max_replicas)
            settings = replace(settings, language_model=replace(model, threads=threads))
        with environment.private_ray(threads * scale.max_replicas, gpu_count):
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
