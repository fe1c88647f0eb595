"""Joins a server's protocols into one service, for the plain server and the router alike."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from ropeway.server.key_file import following_key_file
from ropeway.server.service import Service
from ropeway.server.settings import ServerSettings
from ropeway.server.triton.service import repository_service
from ropeway.tensor_models.settings import RepositorySettings

if TYPE_CHECKING:
    from ropeway.server.grpc.server import GrpcServer
    from ropeway.serving.registry import ModelRegistry
    from ropeway.storage.directory import StateDirectory
    from ropeway.tensor_models.repository import Repository


def compose(
    settings: ServerSettings,
    registry: "ModelRegistry | None",
    monitor: Service,
    directory: "StateDirectory | None",
    grpc: "GrpcServer | None" = None,
    metrics_listener: socket.socket | None = None,
    make_repository: "Callable[[RepositorySettings], Repository] | None" = None,
) -> Service:
    """`monitor` reports on the backends, so it starts before the protocols and stops after them."""
    dialects = Service()
    if registry:
        from ropeway.server.llm.service import generation_service

        dialects = generation_service(registry, settings.repository.exit_timeout_s)
    triton = repository_service(
        replace(settings.repository, state_directory=directory),
        grpc,
        metrics_listener,
        keys=settings.keys,
        tls=settings.tls,
        allow_client_shm=settings.allow_client_shm,
        grpc_compression_level=settings.grpc_compression_level,
        registry=registry,
        max_idle_s=settings.max_sequence_idle_s,
        make_repository=make_repository,
    )

    @asynccontextmanager
    async def lifespan() -> AsyncIterator[None]:
        async with (
            following_key_file(settings.keys),
            monitor.lifespan(),
            AsyncExitStack() as generating,
            AsyncExitStack() as serving,
        ):
            await generating.enter_async_context(dialects.lifespan())
            await serving.enter_async_context(triton.lifespan())
            yield
            draining = asyncio.create_task(generating.aclose())
            try:
                await serving.aclose()  # In this task, so that no signal orphans the saving.
                await draining
            except Exception:
                await draining  # A failure to save is no reason to cut generation short.
                raise
            finally:
                draining.cancel()
                await asyncio.wait([draining])

    return Service(
        # Triton's go first, to keep the metrics port to `/metrics`.
        routes=[*triton.routes, *dialects.routes, *monitor.routes],
        collectors=[*triton.collectors, *monitor.collectors],
        lifespan=lifespan,
        is_healthy=dialects.is_healthy,
        timeline=monitor.timeline,
    )
