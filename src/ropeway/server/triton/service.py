"""What Triton's protocol adds to the server: a model repository, language models, or both."""

import socket
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from ropeway.server.access import ApiKeys
from ropeway.server.http.tls import Tls
from ropeway.server.service import Service
from ropeway.server.triton.on_demand import on_demand
from ropeway.tensor_models.settings import RepositorySettings

if TYPE_CHECKING:
    from ropeway.serving.served_model import ServedModel
    from ropeway.tensor_models.repository import Repository


def repository_service(
    settings: RepositorySettings,
    grpc_listener: socket.socket | None,
    metrics_listener: socket.socket | None,
    *,
    keys: ApiKeys | None = None,
    tls: Tls | None = None,
    language_models: "Iterable[ServedModel]" = (),
    max_idle_s: float = 600,
    make_repository: "Callable[[RepositorySettings], Repository] | None" = None,
) -> Service:
    """With a `metrics_listener`, this must be the server's first service."""

    def make() -> Service:
        from ropeway.server.triton.protocol import protocol_service

        return protocol_service(
            settings,
            grpc_listener,
            metrics_listener,
            keys or ApiKeys(),
            tls,
            language_models,
            max_idle_s,
            make_repository,
        )

    # Most servers of a language model never speak it, and need not wait for protobuf to import.
    is_wanted = settings.folders or grpc_listener or metrics_listener or make_repository
    return make() if is_wanted else on_demand(make)
