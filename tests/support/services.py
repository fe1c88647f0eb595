"""The server's own composition, around an engine that a test has made."""

from ropeway.engine.settings import ModelSettings
from ropeway.server.composition import compose
from ropeway.server.monitoring.engines import LocalEngines
from ropeway.server.monitoring.service import engine_monitor
from ropeway.server.service import Service
from ropeway.server.settings import ServerSettings
from ropeway.serving.registry import ModelRegistry
from ropeway.serving.response_store import ResponseStore
from ropeway.serving.spec import ModelSpec
from ropeway.tensor_models.settings import RepositorySettings


def service_of(
    engine, names=("fake",), template_arguments=None, *, state_directory=None, grpc=None, **settings
):
    settings.setdefault("repository", RepositorySettings((), exit_timeout_s=0))
    registry, monitor = None, Service()
    if engine:
        engines, spec = (
            LocalEngines(),
            ModelSpec(ModelSettings("fake"), names, template_arguments or {}),
        )
        registry = ModelRegistry(engines, ResponseStore(state_directory))
        registry.add(spec, engines.watch(spec.name, engine))
        monitor = engine_monitor(registry, engines)
    return compose(ServerSettings(**settings), registry, monitor, state_directory, grpc)
