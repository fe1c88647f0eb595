"""Implicit state: outputs that the server hands back as the next request's inputs."""

from pathlib import Path

from ropeway.core.errors import ExecutionError
from ropeway.tensor_models.config.checks import check_type_and_dims
from ropeway.tensor_models.config.messages import ConfigError, Message, datatype_of
from ropeway.tensor_models.tensors import Shape, Tensor, Tensors, filled, matches, show, zeros


class ImplicitState:
    """The states that a configuration declares, and their initial values."""

    def __init__(self, config: Message, initial_state_dir: Path) -> None:
        batch: Shape = (1,) if config.max_batch_size else ()
        self._states: dict[str, tuple[str, str, Shape]] = {}
        """The input name, datatype and shape of each, by output name."""
        self.initial: Tensors = {}
        """What a START request sees, by input name."""
        for entry in config.sequence_batching.state:
            field = f"sequence_batching.state '{entry.input_name}'"
            check_type_and_dims(field, entry)
            shape = (*batch, *entry.dims)
            self._states[entry.output_name] = entry.input_name, datatype_of(entry), shape
            self.initial[entry.input_name] = _initial_value(field, entry, batch, initial_state_dir)

    def carried_from(self, outputs: Tensors) -> Tensors:
        """The states among a response's outputs, by input name. Raises if one does not fit."""
        return {
            input_name: _fitted(name, outputs[name], datatype, shape)
            for name, (input_name, datatype, shape) in self._states.items()
            if name in outputs
        }


def _fitted(name: str, tensor: Tensor, declared_datatype: str, declared_shape: Shape) -> Tensor:
    datatype, shape, data = tensor
    if datatype == declared_datatype:
        if shape == declared_shape or matches(shape, declared_shape):
            return tensor
        # Python models often leave out the batch axis.
        if matches((1, *shape), declared_shape):
            return datatype, (1, *shape), data
    raise ExecutionError(
        f"state output '{name}' is {datatype} {show(shape)}, but the configuration "
        f"declares {declared_datatype} {show(declared_shape)}"
    )


def _initial_value(field: str, state: Message, batch: Shape, folder: Path) -> Tensor:
    datatype = datatype_of(state)
    if not state.initial_state:
        return zeros(datatype, (*batch, *(1 if size == -1 else size for size in state.dims)))
    field += ": initial_state"
    initial, *others = state.initial_state
    if others:
        raise ConfigError(field, "must not be given more than once")
    if not initial.name:
        raise ConfigError(field, "must specify 'name'")
    if initial.data_type != state.data_type:
        raise ConfigError(field, "'data_type' differs from the state's")
    if min(initial.dims, default=0) < 0 or not matches(initial.dims, state.dims):
        raise ConfigError(
            field, f"'dims' {show(initial.dims)} must be fixed sizes that fit {show(state.dims)}"
        )
    shape = *batch, *initial.dims
    if initial.zero_data:
        return zeros(datatype, shape)
    if not initial.data_file:
        raise ConfigError(field, "must specify 'zero_data: true' or 'data_file'")
    try:
        return filled(datatype, shape, (folder / initial.data_file).read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(field, f"'data_file' {initial.data_file}: {error}") from error
