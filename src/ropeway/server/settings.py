"""All that decides how a server runs, as plain values that can be sent to another process."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ropeway.server.access import ApiKeys
from ropeway.server.http.tls import Tls
from ropeway.serving.spec import ModelSpec
from ropeway.tensor_models.settings import RepositorySettings

Address = tuple[str, int]


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerSettings:
    """What `ropeway serve` was asked to run, and where it listens."""

    models: Sequence[ModelSpec] = ()
    pulled_like: ModelSpec | None = None
    """If it serves whatever has been pulled, the pattern for a model that is pulled later."""
    max_loaded_models: int | None = None
    max_sequence_idle_s: float = 600
    repository: RepositorySettings = field(default_factory=lambda: RepositorySettings(()))
    """Its `exit_timeout_s` holds for the language models too."""
    state_dir: Path | None = None
    state_dir_size: int | None = None
    http_address: Address = ("127.0.0.1", 8000)
    grpc_address: Address | None = None
    grpc_compression_level: int = 0
    """zlib's level for inference responses. 0 leaves them as they are."""
    allow_client_shm: bool = False
    metrics_address: Address | None = None
    keys: ApiKeys = field(default_factory=ApiKeys)
    tls: Tls | None = None
    allowed_origins: Sequence[str] = ()
    allowed_hosts: Sequence[str] = ()
    no_api_key: bool = False
    """Lets it listen beyond loopback with neither keys nor client certificates."""
    log_level: int = logging.INFO
