"""Turns settings into listening sockets, loaded services and a running server."""

import socket
from contextlib import ExitStack
from typing import TYPE_CHECKING

from ropeway.core.errors import RopewayError
from ropeway.server.http.listener import address_of, allow_many_connections, is_loopback, listen
from ropeway.server.settings import Address, ServerSettings

if TYPE_CHECKING:
    from ropeway.server.service import Service
    from ropeway.storage.directory import StateDirectory


def run_server(settings: ServerSettings) -> None:
    """Serves until a signal. All that can be refused quickly comes before the models load."""
    with ExitStack() as resources:
        allow_many_connections()
        http = claim(settings.http_address, settings, resources)
        grpc = settings.grpc_address and claim(settings.grpc_address, settings, resources)
        metrics = settings.metrics_address and claim(settings.metrics_address, settings, resources)
        _open_state_directory(settings, resources)

        from ropeway.server.asgi.http_server import HttpServer
        from ropeway.server.asgi.origins import AllowedHosts

        server = HttpServer(
            keys=settings.keys,
            tls=settings.tls,
            allowed_origins=settings.allowed_origins,
            allowed_hosts=AllowedHosts.of(settings),
        )
        server.load_and_run(
            [http, metrics] if metrics else [http],
            lambda: load_services(settings, resources, grpc, metrics),
        )


def claim(address: Address, settings: ServerSettings, resources: ExitStack) -> socket.socket:
    """Listens, unless that would open the server to anyone on the network by accident."""
    listener = resources.enter_context(listen(*address))
    if not is_loopback(listener):
        require_guard(address_of(listener), settings)
    return listener


def require_guard(address: str, settings: ServerSettings) -> None:
    """Raises unless the settings let the server listen on this address, which is not loopback."""
    has_client_certificates = settings.tls and settings.tls.client_authority_file
    if not (settings.keys or has_client_certificates or settings.no_api_key):
        raise RopewayError(
            f"Anyone who can reach {address} could use this server. Give it an --api-key, or "
            "--no-api-key if the network admits only those who may."
        )


def load_services(
    settings: ServerSettings,
    resources: ExitStack,
    grpc_listener: socket.socket | None = None,
    metrics_listener: socket.socket | None = None,
) -> "list[Service]":
    """Loads the models. Close `resources` once the services' lifespans have ended."""
    from ropeway.server.composition import compose
    from ropeway.server.service import Service

    directory = _open_state_directory(settings, resources)
    registry, monitor = None, Service()
    if model := settings.language_model:
        from ropeway.server.monitoring.service import engine_monitor
        from ropeway.serving.registry import ModelRegistry
        from ropeway.serving.response_store import ResponseStore

        registry = ModelRegistry(ResponseStore(directory))
        resources.callback(registry.unload)
        names = settings.model_names or [model.name]
        monitor = engine_monitor(registry.load(model, names, settings.template_arguments), names[0])
    return [compose(settings, registry, monitor, directory, grpc_listener, metrics_listener)]


def _open_state_directory(
    settings: ServerSettings, resources: ExitStack
) -> "StateDirectory | None":
    if settings.state_dir is None:
        return None
    from ropeway.storage.directory import StateDirectory

    return resources.enter_context(StateDirectory.open(settings.state_dir, settings.state_dir_size))
