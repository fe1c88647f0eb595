"""What a model repository adds to the server."""

import logging
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from ropeway.sequences.repository import Repository, RepositorySettings
from ropeway.server.app import Service
from ropeway.server.kserve.grpc_service import serve_grpc
from ropeway.server.kserve.http_routes import MetricsPortGuard, routes
from ropeway.server.kserve.metrics import RepositoryCollector
from ropeway.server.listener import address_of

logger = logging.getLogger(__name__)


def repository_service(
    settings: RepositorySettings,
    grpc_listener: socket.socket | None,
    metrics_listener: socket.socket | None,
) -> Service:
    """With a `metrics_listener`, this must be the server's first service."""
    repository = Repository(settings)

    @asynccontextmanager
    async def lifespan() -> AsyncIterator[None]:
        await repository.start()
        async with AsyncExitStack() as transports:
            try:
                if grpc_listener:
                    await transports.enter_async_context(serve_grpc(repository, grpc_listener))
                if metrics_listener:
                    logger.info("Metrics at http://%s/metrics", address_of(metrics_listener))
                yield
            finally:
                await repository.close()  # While gRPC is still up, for sequences to end on.

    guard = [MetricsPortGuard(metrics_listener.getsockname()[1])] if metrics_listener else []
    return Service([*guard, *routes(repository)], [RepositoryCollector(repository)], lifespan)
