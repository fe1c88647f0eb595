"""Turns settings into listening sockets, loaded services and a running server."""

import logging
import socket
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from ropeway.server.listener import address_of, allow_many_connections, is_loopback, listen
from ropeway.server.settings import Address, ServerSettings

if TYPE_CHECKING:
    from ropeway.server.app import Service
    from ropeway.storage.directory import StateDirectory

logger = logging.getLogger(__name__)


def run_server(settings: ServerSettings) -> None:
    """Serves until a signal. All that can be refused quickly comes before the models load."""
    with ExitStack() as resources:
        allow_many_connections()
        http = claim(settings.http_address, settings, resources)
        grpc = settings.grpc_address and claim(settings.grpc_address, settings, resources)
        metrics = settings.metrics_address and claim(settings.metrics_address, settings, resources)
        _open_state_directory(settings, resources)

        from ropeway.server.http_server import HttpServer

        server = HttpServer(
            keys=settings.keys, tls=settings.tls, allowed_origins=settings.allowed_origins
        )
        server.load_and_run(
            [http, metrics] if metrics else [http],
            lambda: load_services(settings, resources, grpc, metrics),
        )


def claim(address: Address, settings: ServerSettings, resources: ExitStack) -> socket.socket:
    """Listens, with a warning if that opens the server to anyone on the network."""
    listener = resources.enter_context(listen(*address))
    is_guarded = settings.keys or (settings.tls and settings.tls.client_authority_file)
    if not (is_guarded or is_loopback(listener)):
        logger.warning(
            "Anyone who can reach %s can use this server. Give it an --api-key",
            address_of(listener),
        )
    return listener


def load_services(
    settings: ServerSettings,
    resources: ExitStack,
    grpc_listener: socket.socket | None = None,
    metrics_listener: socket.socket | None = None,
) -> "list[Service]":
    """Loads the models. Close `resources` once the services' lifespans have ended."""
    from ropeway.server.kserve.service import ServedEngine, repository_service

    directory = _open_state_directory(settings, resources)
    services, served = [], None
    if model := settings.language_model:
        from ropeway.server.generation_service import generation_service

        engine = resources.enter_context(
            model.load(state_dir=settings.state_dir, state_dir_size=settings.state_dir_size)
        )
        names = settings.model_names or [model.model]
        served = ServedEngine(engine, names, settings.max_sequence_idle_s)
        services.append(
            generation_service(
                engine,
                names,
                settings.template_arguments,
                state_directory=directory,
                exit_timeout_s=settings.repository.exit_timeout_s,
            )
        )
    repository = repository_service(
        replace(settings.repository, state_directory=directory),
        grpc_listener,
        metrics_listener,
        keys=settings.keys,
        tls=settings.tls,
        language_model=served,
    )
    return [repository, *services]  # It goes first, to keep the metrics port to `/metrics`.


def _open_state_directory(
    settings: ServerSettings, resources: ExitStack
) -> "StateDirectory | None":
    if settings.state_dir is None:
        return None
    from ropeway.storage.directory import StateDirectory

    return resources.enter_context(StateDirectory.open(settings.state_dir, settings.state_dir_size))
