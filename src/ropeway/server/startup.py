"""Turns settings into listening sockets, a loaded service and a running server."""

import socket
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

from ropeway.core.errors import RopewayError
from ropeway.core.imports import import_numpy_without_threads, importing
from ropeway.server.http.listener import address_of, allow_many_connections, is_loopback, listen
from ropeway.server.settings import Address, ServerSettings

if TYPE_CHECKING:
    from ropeway.server.grpc.server import GrpcServer
    from ropeway.server.service import Service
    from ropeway.storage.directory import StateDirectory

# Between them, these import nearly all that a first answer needs.
_FOR_LANGUAGE_MODELS = ("monitoring.service", "llm.service", "llm.openai.bodies")


class Listeners(NamedTuple):
    """The sockets that a server listens on."""

    http: socket.socket
    grpc: "GrpcServer | None"
    metrics: socket.socket | None

    @property
    def for_http(self) -> list[socket.socket]:
        return [self.http, self.metrics] if self.metrics else [self.http]


def run_server(settings: ServerSettings) -> None:
    """Serves until a signal. All that can be refused quickly comes before the models load."""
    with ExitStack() as resources:
        with importing():
            import_numpy_without_threads()
        listeners, directory = claim_all(settings, resources), None
        if settings.state_dir is not None:
            from ropeway.storage.directory import StateDirectory

            directory = StateDirectory.open(settings.state_dir, settings.state_dir_size)
            resources.enter_context(directory)

        with importing():
            from ropeway.server.asgi.http_server import HttpServer

        def load() -> "Service":
            with importing():
                for name in _FOR_LANGUAGE_MODELS if settings.models else ():
                    import_module(f"ropeway.server.{name}")
            return load_service(settings, listeners, directory, resources)

        HttpServer(settings, grpc=listeners.grpc).load_and_run(listeners.for_http, load)


def claim_all(settings: ServerSettings, resources: ExitStack) -> Listeners:
    allow_many_connections()
    return Listeners(
        claim(settings.http_address, settings, resources),
        claim_grpc(settings, resources),
        settings.metrics_address and claim(settings.metrics_address, settings, resources),
    )


def claim_grpc(settings: ServerSettings, resources: ExitStack) -> "GrpcServer | None":
    if settings.grpc_address is None:
        return None
    listener = claim(settings.grpc_address, settings, resources)

    from ropeway.server.triton.grpc.port import grpc_port

    return grpc_port(listener, settings.tls)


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


def load_service(
    settings: ServerSettings,
    listeners: Listeners,
    directory: "StateDirectory | None",
    resources: ExitStack,
) -> "Service":
    """Loads the models. Close `resources` once the service's lifespan has ended."""
    from ropeway.server.composition import compose
    from ropeway.server.service import Service

    registry, monitor = None, Service()
    if settings.models:
        from ropeway.server.monitoring.engines import LocalEngines
        from ropeway.server.monitoring.service import engine_monitor
        from ropeway.serving.engine_loader import download, pulled_specs
        from ropeway.serving.registry import ModelRegistry
        from ropeway.serving.response_store import ResponseStore

        engines, pattern = LocalEngines(), settings.pulled_like
        registry = ModelRegistry(
            engines,
            ResponseStore(directory),
            max_loaded=settings.max_loaded_models,
            aging_s=settings.repository.aging_s,
            discover=partial(pulled_specs, pattern) if pattern else None,
        )
        for spec in settings.models:
            if running := engines.load_pinned(spec) if spec.is_pinned else None:
                resources.callback(running.close)
            elif not pattern:
                download(spec)
            registry.add(spec, running)
        monitor = engine_monitor(registry, engines)
    return compose(settings, registry, monitor, directory, listeners.grpc, listeners.metrics)
