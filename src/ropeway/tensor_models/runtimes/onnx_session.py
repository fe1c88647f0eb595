"""Opening an ONNX file, and squaring a configuration with its graph."""

import logging
import os
from pathlib import Path
from typing import Any

from ropeway.compute.cpu.machine import default_thread_count
from ropeway.core.errors import ModelLoadError
from ropeway.tensor_models.config.checks import PARKING_PARAMETER, wanted_gpu
from ropeway.tensor_models.config.messages import (
    ConfigError,
    Message,
    config_datatype,
    datatype_of,
)
from ropeway.tensor_models.tensors import show

logger = logging.getLogger(__name__)

_CUDA = "CUDAExecutionProvider"
BATCH_AXIS_PREFIX = "state_batch_axis."
CONSTANT_PREFIX = "constant_input."
_DEFAULT_MAX_BATCH_SIZE = 4
_SESSION_PARAMETERS = {
    "intra_op_thread_count": "intra_op_num_threads",
    "inter_op_thread_count": "inter_op_num_threads",
    "enable_mem_arena": "enable_cpu_mem_arena",
    "enable_mem_pattern": "enable_mem_pattern",
    "execution_mode": "execution_mode",
}
_DATATYPES = {"FLOAT": "FP32", "FLOAT16": "FP16", "DOUBLE": "FP64", "STRING": "BYTES"}


def open_session(path: Path, config: Message) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # Threads that spin between batches would take the cores that the sockets need.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    levels = onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = {
        -1: levels.ORT_ENABLE_BASIC,
        1: levels.ORT_ENABLE_EXTENDED,
        2: levels.ORT_DISABLE_ALL,
    }.get(config.optimization.graph.level, levels.ORT_ENABLE_ALL)
    for key in config.parameters:
        if option := _SESSION_PARAMETERS.get(key):
            kind = type(getattr(options, option))
            setattr(options, option, kind(integer_parameter(config, key)))
        elif key != PARKING_PARAMETER and not key.startswith((BATCH_AXIS_PREFIX, CONSTANT_PREFIX)):
            logger.warning("'%s': parameters '%s' has no effect", config.name, key)
    # Its own default, 0, is every core of the host, whatever the container's quota.
    options.intra_op_num_threads = options.intra_op_num_threads or default_thread_count()
    options.inter_op_num_threads = options.inter_op_num_threads or default_thread_count()
    file = path / "model.onnx" if path.is_dir() else path
    gpu, providers = wanted_gpu(config), list[object](["CPUExecutionProvider"])
    if gpu is not None and _CUDA in onnxruntime.get_available_providers():
        providers.insert(0, (_CUDA, {"device_id": gpu}))
    try:
        session = onnxruntime.InferenceSession(file, options, providers=providers)
    except Exception as error:  # ONNX Runtime's exceptions have no base of their own.
        raise ModelLoadError(f"ONNX Runtime cannot load {file}: {error}") from error
    if gpu is not None and _CUDA not in session.get_providers():
        remedy = "Replace the onnxruntime package with onnxruntime-gpu"
        if len(providers) > 1:
            remedy = "ONNX Runtime could not start CUDA; its own log says why"
        logger.warning("'%s' asks for KIND_GPU, but runs on the CPU. %s", config.name, remedy)
    return session


def integer_parameter(config: Message, key: str) -> int:
    text = config.parameters[key].string_value.strip().lower()
    text = {"true": "1", "false": "0"}.get(text, text)
    if not text.isdecimal():
        raise ConfigError(f"parameters '{key}'", f"'{text}' is not a whole number")
    return int(text)


def keys_under(config: Message, prefix: str) -> dict[str, str]:
    """The parameters whose keys begin with `prefix`, as {the rest of the key: the key}."""
    return {key.removeprefix(prefix): key for key in config.parameters if key.startswith(prefix)}


def batch_axes(config: Message) -> dict[str, int]:
    """Where the graph batches the states that have a `state_batch_axis`, by both their names."""
    states = {state.input_name: state for state in config.sequence_batching.state}
    axes = {}
    for name, key in keys_under(config, BATCH_AXIS_PREFIX).items():
        if name not in states or not config.max_batch_size:
            raise ConfigError(
                f"parameters '{key}'", "needs a state of that input_name, and a max_batch_size"
            )
        axis = integer_parameter(config, key)
        if axis > len(states[name].dims):
            raise ConfigError(f"parameters '{key}'", f"the state has no axis {axis}")
        axes[name] = axes[states[name].output_name] = axis
    return axes


def is_scalar_state(config: Message, state: Message, node: Any) -> bool:
    """Whether it has only a batch axis in the graph. A state has no `reshape` to say so."""
    return bool(config.max_batch_size) and list(state.dims) == [1] and len(node.shape) == 1


def graph_datatype(node: Any) -> str:
    name: str = node.type.removeprefix("tensor(").removesuffix(")").upper()
    return _DATATYPES.get(name, name)


def graph_shape(node: Any) -> list[int]:
    return [size if isinstance(size, int) else -1 for size in node.shape]


def _supplied_by_server(config: Message) -> set[str]:
    batching = config.sequence_batching
    return {
        *(control.name for control in batching.control_input),
        *(state.input_name for state in batching.state),
        *(name for spec in config.batch_input for name in spec.target_name),
        *keys_under(config, CONSTANT_PREFIX),
    }


def complete_config(config: Message, session: Any) -> None:
    """Take from the graph the inputs or outputs that the configuration leaves out."""
    inputs, outputs = _client_nodes(config, session)
    can_batch = all(graph_shape(node)[:1] == [-1] for node in (*inputs, *outputs))
    if can_batch and not (config.max_batch_size or config.input or config.output):
        config.max_batch_size = _DEFAULT_MAX_BATCH_SIZE
        if not config.WhichOneof("scheduling_choice"):
            config.dynamic_batching.SetInParent()
    declare_tensors(config, session)


def _client_nodes(config: Message, session: Any) -> tuple[list[Any], list[Any]]:
    state_outputs = {state.output_name for state in config.sequence_batching.state}
    supplied = _supplied_by_server(config)
    inputs = [node for node in session.get_inputs() if node.name not in supplied]
    return inputs, [node for node in session.get_outputs() if node.name not in state_outputs]


def declare_tensors(config: Message, session: Any) -> None:
    inputs, outputs = _client_nodes(config, session)
    for declared, nodes in ((config.input, inputs), (config.output, outputs)):
        for node in [] if declared else nodes:
            dims = graph_shape(node)[1 if config.max_batch_size else 0 :]
            try:
                tensor = declared.add(
                    name=node.name,
                    data_type=config_datatype(graph_datatype(node)),
                    dims=dims or [1],
                )
            except ValueError:
                raise ConfigError(f"'{node.name}'", f"{node.type} is not supported") from None
            if not dims:
                tensor.reshape.SetInParent()


def check_against_graph(config: Message, session: Any) -> None:
    inputs = {node.name: node for node in session.get_inputs()}
    outputs = {node.name: node for node in session.get_outputs()}
    supplied = _supplied_by_server(config)
    if missing := sorted(inputs.keys() - supplied - {tensor.name for tensor in config.input}):
        raise ConfigError("input", f"the graph also needs {', '.join(missing)}")
    inputs |= {node.name: node for node in session.get_overridable_initializers()}
    for name in sorted(supplied):
        _node("sequence_batching, batch_input or parameters", name, inputs)
    for entry in config.sequence_batching.control_input:
        for control in entry.control:
            if control.kind == control.CONTROL_SEQUENCE_CORRID and control.data_type:
                node = inputs[entry.name]
                _check_tensor(config, "sequence_batching.control_input", control, node, None)
    axes = batch_axes(config)
    for state in config.sequence_batching.state:
        field = "sequence_batching.state"
        for node in (inputs[state.input_name], _node(field, state.output_name, outputs)):
            _check_tensor(config, field, state, node, None)
        _check_state_shape(config, state, inputs[state.input_name], axes.get(state.input_name, 0))
    unshaped = {tensor.name for tensor in config.input if tensor.allow_ragged_batch}
    unshaped.update(name for spec in config.batch_output for name in spec.target_name)
    unshaped.update(state.output_name for state in config.sequence_batching.state)
    for field, nodes in (("input", inputs), ("output", outputs)):
        for tensor in getattr(config, field):
            dims = list(tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims)
            node = _node(field, tensor.name, nodes)
            _check_tensor(config, field, tensor, node, None if tensor.name in unshaped else dims)


def _node(field: str, name: str, nodes: dict[str, Any]) -> Any:
    if name not in nodes:
        raise ConfigError(field, f"the graph has no '{name}', only {', '.join(nodes)}")
    return nodes[name]


def _check_tensor(
    config: Message, field: str, tensor: Message, node: Any, dims: list[int] | None
) -> None:
    field = f"{field} '{node.name}'"
    if datatype_of(tensor) != graph_datatype(node):
        raise ConfigError(
            field, f"'data_type' is {datatype_of(tensor)}, but the graph has {graph_datatype(node)}"
        )
    actual = graph_shape(node)
    if dims is None or not actual:  # A graph may leave even the rank open.
        return
    declared = [-1, *dims] if config.max_batch_size else dims
    if not shapes_agree(declared, actual):
        raise ConfigError(field, _mismatch(declared, actual))


def _check_state_shape(config: Message, state: Message, node: Any, batch_axis: int) -> None:
    field = f"sequence_batching.state '{node.name}'"
    actual, declared = graph_shape(node), list(state.dims)
    if not actual or is_scalar_state(config, state, node):
        return
    advice, batch_size = "", -1
    if config.max_batch_size:
        declared.insert(batch_axis, -1)
        batch_size = actual[batch_axis] if batch_axis < len(actual) else -1
    if batch_size != -1 and -1 in actual:  # As in an LSTM: [layers, batch, hidden].
        axis = actual.index(-1)
        advice = (
            f". If its axis {axis} is the batch, set 'dims' to "
            f"{show(actual[:axis] + actual[axis + 1 :])} and add: parameters "
            f'{{ key: "{BATCH_AXIS_PREFIX}{node.name}" value {{ string_value: "{axis}" }} }}'
        )
    if batch_size > 1 or not shapes_agree(declared, actual):
        raise ConfigError(field, _mismatch(declared, actual) + advice)
    if advice and config.max_batch_size > 1:
        logger.warning("'%s': %s has room for one row only%s", config.name, field, advice)


def shapes_agree(one: list[int], other: list[int]) -> bool:
    return len(one) == len(other) and all(
        -1 in sizes or sizes[0] == sizes[1] for sizes in zip(one, other, strict=True)
    )


def _mismatch(declared: list[int], actual: list[int]) -> str:
    shapes = f"{show(declared)}, but the graph has {show(actual)}"
    return f"'dims' and max_batch_size make the shape {shapes}"
