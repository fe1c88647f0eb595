"""What the server says about itself and its models, in the JSON form. gRPC converts from it."""

from importlib.metadata import distributions
from typing import Any

from ropeway.core.errors import EngineClosedError
from ropeway.tensor_models.errors import UnknownModelError
from ropeway.tensor_models.repository import Repository
from ropeway.tensor_models.signature import TensorSpec

_EXTENSIONS = (
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "model_repository(unload_dependents)",
    "parameters",
    "schedule_policy",
    "sequence",
    "statistics",
)


def server_metadata(has_shared_memory: bool) -> dict[str, Any]:
    version = next((installed.version for installed in distributions(name="ropeway")), "source")
    extensions = [*_EXTENSIONS, *(["system_shared_memory"] if has_shared_memory else [])]
    return {"name": "ropeway", "version": version, "extensions": extensions}


def is_model_ready(repository: Repository, name: str, version: str) -> bool:
    try:
        return repository.find(name, version).is_ready
    except (UnknownModelError, EngineClosedError):
        return False


def model_metadata(repository: Repository, name: str, version: str) -> dict[str, Any]:
    model = repository.find(name, version)
    return {
        "name": name,
        "versions": [version] if version else [m.version for m in repository.versions(name)],
        "platform": model.config.platform or model.config.backend,
        "inputs": _tensors(model.signature.inputs),
        "outputs": _tensors(model.signature.outputs),
    }


def _tensors(specs: dict[str, TensorSpec]) -> list[dict[str, Any]]:
    return [
        {"name": name, "datatype": spec.datatype, "shape": list(spec.client_shape)}
        for name, spec in specs.items()
    ]


def model_statistics(repository: Repository, name: str, version: str) -> dict[str, Any]:
    """Of one version, of every version of one model, or of every model."""
    models = list(repository.models())
    if name:
        chosen = repository.find(name, version)
        models = [chosen] if version else repository.versions(name)
    return {
        "model_stats": [
            {"name": model.name, "version": model.version, **model.statistics.as_json()}
            for model in models
        ]
    }
