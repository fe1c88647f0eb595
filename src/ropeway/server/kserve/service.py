"""What a model repository adds to the server."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from ropeway.sequences.repository import Repository, RepositorySettings
from ropeway.server.app import Service
from ropeway.server.kserve.grpc_service import serve_grpc
from ropeway.server.kserve.http_routes import MetricsPortGuard, routes
from ropeway.server.kserve.metrics import RepositoryCollector


def repository_service(
    settings: RepositorySettings, grpc_address: tuple[str, int] | None, metrics_port: int | None
) -> Service:
    """With a `metrics_port`, this must be the server's first service."""
    repository = Repository(settings)

    @asynccontextmanager
    async def lifespan() -> AsyncIterator[None]:
        await repository.start()
        async with AsyncExitStack() as transports:
            try:
                if grpc_address:
                    await transports.enter_async_context(serve_grpc(repository, *grpc_address))
                yield
            finally:
                await repository.close()  # While gRPC is still up, for sequences to end on.

    guard = [] if metrics_port is None else [MetricsPortGuard(metrics_port)]
    return Service([*guard, *routes(repository)], [RepositoryCollector(repository)], lifespan)
