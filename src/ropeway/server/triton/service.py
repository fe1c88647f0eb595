"""What Triton's protocol adds to the server: a model repository, language models, or both."""

import logging
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from ropeway.server.access import ApiKeys
from ropeway.server.http.listener import address_of
from ropeway.server.http.tls import Tls
from ropeway.server.service import Service
from ropeway.server.triton.on_demand import on_demand
from ropeway.tensor_models.settings import RepositorySettings

if TYPE_CHECKING:
    from ropeway.server.grpc.server import GrpcServer
    from ropeway.serving.registry import ModelRegistry
    from ropeway.tensor_models.repository import Repository

logger = logging.getLogger(__name__)


def repository_service(
    settings: RepositorySettings,
    grpc: "GrpcServer | None",
    metrics_listener: socket.socket | None,
    *,
    keys: ApiKeys | None = None,
    tls: Tls | None = None,
    allow_client_shm: bool = False,
    grpc_compression_level: int = 0,
    registry: "ModelRegistry | None" = None,
    max_idle_s: float = 600,
    make_repository: "Callable[[RepositorySettings], Repository] | None" = None,
) -> Service:
    """With a `metrics_listener`, this must be the server's first service."""
    keys = keys or ApiKeys()

    def make() -> Service:
        from ropeway.server.triton.common.classification import Labels
        from ropeway.server.triton.common.extensions import Extensions
        from ropeway.server.triton.common.shared_memory import SharedMemory
        from ropeway.server.triton.grpc.service import grpc_handlers
        from ropeway.server.triton.http.routes import MetricsPortGuard, routes
        from ropeway.server.triton.metrics import RepositoryCollector
        from ropeway.tensor_models.repository import Repository

        callers = {caller.id or "": caller.secret for caller in keys.callers}
        repository = (make_repository or Repository)(
            replace(settings, callers=callers, callers_may_change=keys.file is not None)
        )
        labels = Labels(repository, settings.folders)
        extensions = Extensions(SharedMemory(allow_client_shm), labels)

        @asynccontextmanager
        async def lifespan() -> AsyncIterator[None]:
            if registry:
                await _add_language_models(repository, registry, max_idle_s, keys)
            await repository.start()
            async with AsyncExitStack() as transports:
                try:
                    if grpc:
                        transports.push_async_callback(grpc.close)
                        await grpc.start()
                        level = grpc_compression_level
                        grpc.open(grpc_handlers(repository, extensions, keys, grpc.offload, level))
                        logger.info("gRPC at %s", grpc.address)
                    if metrics_listener:
                        scheme, address = "https" if tls else "http", address_of(metrics_listener)
                        logger.info("Metrics at %s://%s/metrics", scheme, address)
                    yield
                finally:
                    await repository.close()  # While gRPC is still up, for sequences to end on.

        guard = [MetricsPortGuard(metrics_listener.getsockname()[1])] if metrics_listener else []
        return Service(
            [*guard, *routes(repository, extensions)], [RepositoryCollector(repository)], lifespan
        )

    # Most servers of a language model never speak it, and need not wait for protobuf to import.
    has_models = settings.folders or settings.files
    is_wanted = has_models or grpc or metrics_listener or make_repository
    return make() if is_wanted else on_demand(make)


async def _add_language_models(
    repository: "Repository", registry: "ModelRegistry", max_idle_s: float, keys: ApiKeys
) -> None:
    from ropeway.server.triton.language_model import LanguageModel

    for entry in registry:
        identity = await registry.identify(entry) if repository.saves_state else None
        store = repository.store_for(entry.name, identity)
        repository.add(LanguageModel(registry, entry, max_idle_s, keys.caller_of_id, store))
