"""The server's own composition, around an engine that a test has made."""

from ropeway.server.composition import compose
from ropeway.server.monitoring.service import engine_monitor
from ropeway.server.service import Service
from ropeway.server.settings import ServerSettings
from ropeway.serving.registry import ModelRegistry
from ropeway.serving.response_store import ResponseStore
from ropeway.tensor_models.settings import RepositorySettings


def registry_of(engine, names, template_arguments=None, state_directory=None):
    registry = ModelRegistry(ResponseStore(state_directory))
    registry.add(engine.pipeline, engine.backend, names, template_arguments or {})
    return registry


def service_of(
    engine, names=("fake",), template_arguments=None, *, state_directory=None, grpc=None, **settings
):
    settings.setdefault("repository", RepositorySettings((), exit_timeout_s=0))
    registry = engine and registry_of(engine, names, template_arguments, state_directory)
    monitor = engine_monitor(engine, names[0]) if engine else Service()
    return compose(ServerSettings(**settings), registry, monitor, state_directory, grpc)
