"""From a model's folder to its configuration, with Triton's defaults filled in."""

from pathlib import Path

from google.protobuf import json_format, text_format

from ropeway.tensor_models.config.messages import (
    ConfigError,
    Message,
    ModelConfig,
    ModelInstanceGroup,
)

CONFIG_FILE = "config.pbtxt"
ENVIRONMENT_PARAMETER = "EXECUTION_ENV_PATH"
MODEL_DIRECTORY = "$$TRITON_MODEL_DIRECTORY"
_MODEL_FILES = {"onnxruntime": "model.onnx", "python": "model.py"}
_PLATFORM_BACKENDS = {"onnxruntime_onnx": "onnxruntime", "ensemble": ""}
_DEFAULT_IDLE_US = 1_000_000


def read_config(folder: Path, override_json: str | None = None) -> Message:
    """The configuration as written, with its name and backend. The file itself is optional."""
    config = ModelConfig()
    try:
        if override_json is not None:
            json_format.Parse(override_json, config)
        elif (folder / CONFIG_FILE).exists():
            text_format.Parse((folder / CONFIG_FILE).read_text(encoding="utf-8-sig"), config)
    except UnicodeDecodeError as error:
        raise ConfigError("encoding", f"the file must be saved as UTF-8 ({error})") from error
    except (text_format.ParseError, json_format.ParseError) as error:
        raise ConfigError("syntax", str(error)) from error
    if override_json is not None:
        _confine_files(config)
    config.name = config.name or folder.name
    if config.name != folder.name:
        raise ConfigError("name", f"'{config.name}' must equal the folder's name, '{folder.name}'")
    _choose_backend(config, folder)
    return config


def _confine_files(config: Message) -> None:
    """A client's configuration must not have the server run or read a file from elsewhere."""
    names = [("default_model_filename", config.default_model_filename)]
    for state in config.sequence_batching.state:
        names += [("initial_state.data_file", value.data_file) for value in state.initial_state]
    for sample in config.model_warmup:
        names += [("model_warmup", value.input_data_file) for value in sample.inputs.values()]
    if ENVIRONMENT_PARAMETER in config.parameters:
        path = config.parameters[ENVIRONMENT_PARAMETER].string_value
        if not path.startswith(f"{MODEL_DIRECTORY}/"):
            raise ConfigError(ENVIRONMENT_PARAMETER, f"must begin with {MODEL_DIRECTORY}/")
        names.append((ENVIRONMENT_PARAMETER, path))
    for field, name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ConfigError(field, f"'{name}' leads out of the model's folder")


def _choose_backend(config: Message, folder: Path) -> None:
    if config.HasField("ensemble_scheduling") or config.platform == "ensemble":
        if config.backend or config.platform not in ("", "ensemble"):
            raise ConfigError("platform", "an ensemble has platform 'ensemble' and no backend")
        config.platform = "ensemble"
        return
    if config.platform and not config.backend:
        if config.platform not in _PLATFORM_BACKENDS:
            raise ConfigError("platform", _unsupported(config.platform))
        config.backend = _PLATFORM_BACKENDS[config.platform]
    config.backend = config.backend or _backend_from_files(config, folder)
    if config.backend not in _MODEL_FILES:
        raise ConfigError("backend", _unsupported(config.backend))
    if config.backend == "onnxruntime":
        config.platform = config.platform or "onnxruntime_onnx"
    config.default_model_filename = config.default_model_filename or _MODEL_FILES[config.backend]


def _unsupported(name: str) -> str:
    return f"'{name}' is not supported; Ropeway runs 'onnxruntime' and 'python' models"


def _backend_from_files(config: Message, folder: Path) -> str:
    for backend, usual_name in _MODEL_FILES.items():
        name = config.default_model_filename or usual_name
        if Path(name).suffix == Path(usual_name).suffix and any(folder.glob(f"*/{name}")):
            return backend
    raise ConfigError("backend", "not set, and no version folder holds model.onnx or model.py")


def versions_to_serve(config: Message, folder: Path) -> list[int]:
    found = sorted(
        int(path.name)
        for path in folder.iterdir()
        if path.is_dir() and path.name.isdecimal() and path.name == str(int(path.name))
    )
    if not found and config.platform == "ensemble":
        found = [1]  # An ensemble's version folder is empty, and git does not keep those.
    if not found:
        raise ConfigError("version_policy", f"no version folder, such as {folder / '1'}, exists")
    policy = config.version_policy
    if policy.HasField("all"):
        return found
    if not policy.HasField("specific"):
        return found[-(policy.latest.num_versions or 1) :]
    wanted = sorted(set(policy.specific.versions))
    if not wanted or not set(wanted) <= set(found):
        raise ConfigError("version_policy.specific", f"asks for {wanted}, but there are {found}")
    return wanted


def fill_defaults(config: Message) -> None:
    if not config.version_policy.WhichOneof("policy_choice"):
        config.version_policy.latest.num_versions = 1
    if config.platform != "ensemble":
        _fill_instance_groups(config)
    batcher = config.dynamic_batching if config.HasField("dynamic_batching") else None
    if config.HasField("sequence_batching"):
        batching = config.sequence_batching
        batching.max_sequence_idle_microseconds = (
            batching.max_sequence_idle_microseconds or _DEFAULT_IDLE_US
        )
        batcher = batching.oldest if batching.HasField("oldest") else None
    if batcher is not None and not batcher.preferred_batch_size and config.max_batch_size > 0:
        batcher.preferred_batch_size.append(config.max_batch_size)


def _fill_instance_groups(config: Message) -> None:
    if not config.instance_group:
        config.instance_group.add(name=config.name)
    for index, group in enumerate(config.instance_group):
        group.name = group.name or f"{config.name}_{index}"
        group.count = group.count or 1
        group.kind = group.kind or ModelInstanceGroup.KIND_CPU
        group.gpus[:] = (group.gpus[:] or [0]) if group.kind == ModelInstanceGroup.KIND_GPU else []
