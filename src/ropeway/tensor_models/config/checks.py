"""What makes a configuration wrong, and which of its settings have no effect here."""

from collections import Counter
from collections.abc import Iterable, Iterator
from math import prod

from ropeway.tensor_models.config.messages import ConfigError, DataType, Message, ModelInstanceGroup

PARKING_PARAMETER = "park_idle_sequences"
_REFUSED = {
    "model_repository_agents": "repository agents are not supported",
    "model_operations": "custom operation libraries are not supported",
    "runtime": "custom backend runtimes are not supported",
}
_WITHOUT_EFFECT = (
    "batch_input",
    "batch_output",
    "cc_model_filenames",
    "dynamic_batching.default_queue_policy.timeout_action",
    "dynamic_batching.priority_queue_policy",
    "ensemble_scheduling.max_inflight_requests",
    "ensemble_scheduling.step.model_namespace",
    "input.is_non_linear_format_io",
    "input.is_shape_tensor",
    "instance_group.host_policy",
    "instance_group.passive",
    "instance_group.profile",
    "instance_group.rate_limiter",
    "instance_group.secondary_devices",
    "metric_tags",
    "model_metrics",
    "optimization.cuda",
    "optimization.eager_batching",
    "optimization.execution_accelerators",
    "optimization.gather_kernel_buffer_threshold",
    "optimization.graph",
    "optimization.input_pinned_memory",
    "optimization.output_pinned_memory",
    "optimization.priority",
    "output.is_non_linear_format_io",
    "output.is_shape_tensor",
    "response_cache.enable",
    "sequence_batching.state.use_growable_memory",
    "sequence_batching.state.use_same_buffer_for_input_output",
)
_ONNX_ONLY = {"batch_input", "batch_output", "optimization.graph"}


def warnings_about(config: Message) -> Iterator[str]:
    """One line for each setting, in the configuration as written, that will not be honoured."""
    for field in _WITHOUT_EFFECT:
        honoured = field in _ONNX_ONLY and config.backend == "onnxruntime"
        if not honoured and _is_set(config, field):
            yield f"{field} is not supported and has no effect"
    if wanted_gpu(config) is not None and config.backend != "onnxruntime":
        yield "instance_group asks for KIND_GPU; its instances get their tensors on the CPU"
    if config.model_warmup and config.platform == "ensemble":
        yield "model_warmup has no effect in an ensemble: give it to the steps"


def wanted_gpu(config: Message) -> int | None:
    """The first that its instance groups name, or 0 for any."""
    groups = [g for g in config.instance_group if g.kind == ModelInstanceGroup.KIND_GPU or g.gpus]
    return next((gpu for group in groups for gpu in group.gpus), 0) if groups else None


def wants_parking(config: Message) -> bool:
    if PARKING_PARAMETER not in config.parameters:
        return False
    text = config.parameters[PARKING_PARAMETER].string_value.strip().lower()
    if text not in ("true", "false", "1", "0"):
        raise ConfigError(f"parameters '{PARKING_PARAMETER}'", f"'{text}' is not true or false")
    return text in ("true", "1")


def has_state_to_save(config: Message) -> bool:
    """An iterative sequence is a single request, so it has no next one to go on with."""
    batching = config.sequence_batching
    return bool(batching.state) and not batching.iterative_sequence


def _is_set(message: Message, path: str) -> bool:
    name, _, rest = path.partition(".")
    for field, value in message.ListFields():
        if field.name == name:
            items = value if field.is_repeated else [value]
            return not rest or any(_is_set(item, rest) for item in items)
    return False


def check_config(config: Message) -> None:
    """Raise ConfigError for the first wrong field. Controls and states check their own."""
    for field, cause in _REFUSED.items():
        if _is_set(config, field):
            raise ConfigError(field, cause)
    if config.max_batch_size < 0:
        raise ConfigError("max_batch_size", "must not be negative")
    if any(group.count < 0 for group in config.instance_group):
        raise ConfigError("instance_group.count", "must not be negative")
    for kind in ("input", "output"):
        tensors = getattr(config, kind)
        require_unique(kind, (tensor.name for tensor in tensors))
        for tensor in tensors:
            _check_tensor(f"{kind} '{tensor.name}'", tensor)
    if config.HasField("dynamic_batching"):
        _check_dynamic_batching(config)
    if config.HasField("sequence_batching"):
        _check_sequence_batching(config)
    if wants_parking(config) and not has_state_to_save(config):
        raise ConfigError(
            f"parameters '{PARKING_PARAMETER}'",
            "needs a sequence_batching.state, and no iterative_sequence",
        )


def require_unique(field: str, names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if not name:
            raise ConfigError(field, "every entry must have a name")
        if count > 1:
            raise ConfigError(field, f"'{name}' is named more than once")


def check_type_and_dims(field: str, tensor: Message) -> None:
    if not tensor.data_type or tensor.data_type not in DataType.values():
        raise ConfigError(field, "must specify 'data_type'")
    if not tensor.dims:
        raise ConfigError(field, "must specify 'dims'")
    if any(size < -1 for size in tensor.dims):
        raise ConfigError(field, "'dims' must hold sizes, or -1 for a variable size")


def _check_tensor(field: str, tensor: Message) -> None:
    check_type_and_dims(field, tensor)
    if not tensor.HasField("reshape"):
        return
    dims, shape = list(tensor.dims), list(tensor.reshape.shape)
    if dims.count(-1) != shape.count(-1) or prod(dims) != prod(shape):
        raise ConfigError(field, f"'reshape' {shape} has a different size from 'dims' {dims}")


def _check_preferred_sizes(field: str, batcher: Message, max_batch_size: int) -> None:
    for size in batcher.preferred_batch_size:
        if not 0 < size <= max_batch_size:
            raise ConfigError(
                f"{field}.preferred_batch_size",
                f"{size} must be positive and at most max_batch_size, {max_batch_size}",
            )


def _check_dynamic_batching(config: Message) -> None:
    batcher = config.dynamic_batching
    _check_preferred_sizes("dynamic_batching", batcher, config.max_batch_size)
    levels = batcher.priority_levels
    if levels and not 1 <= batcher.default_priority_level <= levels:
        raise ConfigError("dynamic_batching.default_priority_level", f"must be from 1 to {levels}")


def _check_sequence_batching(config: Message) -> None:
    batching = config.sequence_batching
    if config.response_cache.enable:
        raise ConfigError("response_cache", "cannot be enabled together with sequence_batching")
    if not 0 <= batching.direct.minimum_slot_utilization <= 1:
        raise ConfigError(
            "sequence_batching.direct.minimum_slot_utilization", "must be between 0 and 1"
        )
    _check_preferred_sizes("sequence_batching.oldest", batching.oldest, config.max_batch_size)
    require_unique(
        "input, control_input and state",
        [
            *(tensor.name for tensor in config.input),
            *(control.name for control in batching.control_input),
            *(state.input_name for state in batching.state),
        ],
    )
    require_unique("sequence_batching.state", (state.output_name for state in batching.state))
