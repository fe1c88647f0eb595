"""What a model repository adds to the server."""

import logging
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

from ropeway.sequences.repository import Repository, RepositorySettings
from ropeway.server.access import ApiKeys
from ropeway.server.app import Service
from ropeway.server.kserve.grpc_service import serve_grpc
from ropeway.server.kserve.http_routes import MetricsPortGuard, routes
from ropeway.server.kserve.metrics import RepositoryCollector
from ropeway.server.listener import address_of
from ropeway.server.tls import Tls

logger = logging.getLogger(__name__)


def repository_service(
    settings: RepositorySettings,
    grpc_listener: socket.socket | None,
    metrics_listener: socket.socket | None,
    *,
    keys: ApiKeys | None = None,
    tls: Tls | None = None,
) -> Service:
    """With a `metrics_listener`, this must be the server's first service."""
    keys = keys or ApiKeys()
    repository = Repository(replace(settings, callers=[c.id or "" for c in keys.callers]))

    @asynccontextmanager
    async def lifespan() -> AsyncIterator[None]:
        await repository.start()
        async with AsyncExitStack() as transports:
            try:
                if grpc_listener:
                    grpc = serve_grpc(repository, grpc_listener, keys, tls)
                    await transports.enter_async_context(grpc)
                    logger.info("gRPC at %s", address_of(grpc_listener))
                if metrics_listener:
                    logger.info("Metrics at http://%s/metrics", address_of(metrics_listener))
                yield
            finally:
                await repository.close()  # While gRPC is still up, for sequences to end on.

    guard = [MetricsPortGuard(metrics_listener.getsockname()[1])] if metrics_listener else []
    return Service([*guard, *routes(repository)], [RepositoryCollector(repository)], lifespan)
