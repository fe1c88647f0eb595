"""What Triton's protocol adds to the server: a model repository, the language model, or both."""

import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ropeway.server.access import ApiKeys
from ropeway.server.app import Service
from ropeway.server.http.tls import Tls
from ropeway.server.triton.on_demand import on_demand
from ropeway.tensor_models.settings import RepositorySettings

if TYPE_CHECKING:
    from ropeway.engine.engine import InferenceEngine


@dataclass(frozen=True, slots=True)
class ServedEngine:
    engine: "InferenceEngine"
    names: Sequence[str]
    max_idle_s: float


def repository_service(
    settings: RepositorySettings,
    grpc_listener: socket.socket | None,
    metrics_listener: socket.socket | None,
    *,
    keys: ApiKeys | None = None,
    tls: Tls | None = None,
    language_model: ServedEngine | None = None,
) -> Service:
    """With a `metrics_listener`, this must be the server's first service."""

    def make() -> Service:
        from ropeway.server.triton.protocol import protocol_service

        return protocol_service(
            settings, grpc_listener, metrics_listener, keys or ApiKeys(), tls, language_model
        )

    # Most servers of a language model never speak it, and need not wait for protobuf to import.
    return make() if settings.folders or grpc_listener or metrics_listener else on_demand(make)
