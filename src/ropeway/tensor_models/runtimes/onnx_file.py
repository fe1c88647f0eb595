"""The configuration of an ONNX file that is served with no repository, from its graph."""

import logging
import re
from typing import Any

from ropeway.core.errors import ModelLoadError
from ropeway.tensor_models.config.messages import Message, ModelConfig, config_datatype
from ropeway.tensor_models.runtimes.onnx_session import (
    BATCH_AXIS_PREFIX,
    CONSTANT_PREFIX,
    declare_tensors,
    graph_datatype,
    graph_shape,
    open_session,
    shapes_agree,
)
from ropeway.tensor_models.settings import OnnxFile
from ropeway.tensor_models.tensors import NUMPY_DTYPES, show

logger = logging.getLogger(__name__)

_MAX_BATCH_SIZE = 64
_SLOTS = 1024
_UNOPTIMIZED = 2
# What the exporters of PyTorch and TensorFlow call an axis that was given no name.
_MADE_UP_NAME = re.compile(r"unk__\d+|.+_(dynamic_axes|dim)_\d+")


def config_from_graph(file: OnnxFile) -> Message:
    """With no state, nothing says that a first axis is a batch, so requests run one by one."""
    config = ModelConfig(name=file.path.stem, backend="onnxruntime", platform="onnxruntime_onnx")
    config.default_model_filename = file.path.name
    session = open_session(file.path, ModelConfig(optimization={"graph": {"level": _UNOPTIMIZED}}))
    inputs = {node.name: node for node in session.get_inputs()}
    outputs = {node.name: node for node in session.get_outputs()}
    if mistake := _mistake(file, inputs, outputs):
        raise ModelLoadError(
            f"{mistake}.\nThe inputs of {file.path.name}: {_listed(inputs)}"
            f"\nIts outputs: {_listed(outputs)}"
        )
    for name, value in file.constants.items():
        config.parameters[CONSTANT_PREFIX + name].string_value = value
    if file.states:
        _add_sequence_batching(config, file, inputs, outputs)
    declare_tensors(config, session)
    if not config.output:  # The states are all that the graph gives, so they are its answer too.
        for state in config.sequence_batching.state:
            config.output.add(name=state.output_name, data_type=state.data_type, dims=state.dims)
    return config


def _add_sequence_batching(
    config: Message, file: OnnxFile, inputs: dict[str, Any], outputs: dict[str, Any]
) -> None:
    sent = [node for name, node in inputs.items() if name not in {*file.states, *file.constants}]
    returned = [node for name, node in outputs.items() if name not in file.states.values()]
    axes = {name: _batch_axis(inputs[name], sent) for name in file.states}
    if obstacle := _why_not_batched(sent, returned, {inputs[n]: a for n, a in axes.items()}):
        logger.warning("'%s' runs one request at a time: %s", config.name, obstacle)
    else:
        config.max_batch_size = _MAX_BATCH_SIZE
    config.sequence_batching.oldest.max_candidate_sequences = _SLOTS
    config.sequence_batching.max_sequence_idle_microseconds = round(file.max_idle_s * 1e6)
    for name, axis in axes.items():
        _add_state(config, inputs[name], file.states[name], axis)


def _mistake(file: OnnxFile, inputs: dict[str, Any], outputs: dict[str, Any]) -> str | None:
    for name in file.constants:
        if name not in inputs or name in file.states:
            return f"--constant-input: '{name}' must be an input, and not a state"
    for name, source in file.states.items():
        flag = f"--state {name}={source}"
        if name in outputs and source in inputs:
            return f"{flag}: the input comes first, as in --state {source}={name}"
        if name not in inputs:
            return f"{flag}: the graph has no input '{name}'"
        if source not in outputs:
            return f"{flag}: the graph has no output '{source}'"
        if graph_datatype(inputs[name]) not in NUMPY_DTYPES:
            return f"{flag}: {inputs[name].type} is not supported"
        old, new = graph_shape(inputs[name]), graph_shape(outputs[source])
        if inputs[name].type != outputs[source].type or (new and not shapes_agree(old, new)):
            return f"{flag}: the two differ in type or shape"
    return None


def _listed(nodes: dict[str, Any]) -> str:
    return ", ".join(
        f"{name} {graph_datatype(node)}{show([size or '?' for size in node.shape])}"
        for name, node in nodes.items()
    )


def _variable_axes(node: Any) -> dict[int, str]:
    """Their names, by position. "" stands for none."""
    return {
        axis: "" if not size or _MADE_UP_NAME.fullmatch(size) else size
        for axis, size in enumerate(node.shape)
        if not isinstance(size, int)
    }


def _batch_axis(state: Any, sent: list[Any]) -> int | None:
    """The axis that is called a batch, or is named as one of an input, or is the only choice."""
    axes = _variable_axes(state)
    input_axes = sorted(pair for node in sent for pair in _variable_axes(node).items())
    names = [name for name in axes.values() if "batch" in name.lower()]
    for name in (*names, *(name for _, name in input_axes)):
        if name and name in axes.values():
            return next(axis for axis in axes if axes[axis] == name)
    # A batch of inputs needs a batch of states, so the first of its unnamed axes is taken for it.
    if all(0 in _variable_axes(node) for node in sent):
        return next((axis for axis in axes if not axes[axis]), None)
    return None


def _why_not_batched(sent: list[Any], returned: list[Any], axes: dict[Any, int | None]) -> str:
    for node in sent:
        if not node.shape:
            return f"input '{node.name}' is a scalar. If it is fixed, give it with --constant-input"
    for state, axis in axes.items():
        if axis is None:
            return f"state '{state.name}' has no batch axis"
    names = {_variable_axes(state)[axis or 0] for state, axis in axes.items()} - {""}
    for node in (*sent, *returned):
        own = _variable_axes(node)
        if 0 not in own or (own[0] not in names and names & {*own.values()}):
            return f"the first axis of '{node.name}' is not the batch"
    return ""


def _add_state(config: Message, node: Any, output_name: str, batch_axis: int | None) -> None:
    dims = graph_shape(node)
    if batch_axis is not None:
        dims[batch_axis : batch_axis + 1] = [] if config.max_batch_size else [1]
    if batch_axis and config.max_batch_size:
        config.parameters[BATCH_AXIS_PREFIX + node.name].string_value = str(batch_axis)
    data_type, dims = config_datatype(graph_datatype(node)), dims or [1]
    state = config.sequence_batching.state.add(
        input_name=node.name, output_name=output_name, data_type=data_type, dims=dims
    )
    # Any other variable axis is that of a cache, where a row of zeros would be a made-up past.
    sizes = [max(0, size) for size in dims]
    state.initial_state.add(name="zeros", data_type=data_type, dims=sizes, zero_data=True)
    logger.info("State '%s' of '%s' starts as zeros of shape %s", node.name, config.name, sizes)
