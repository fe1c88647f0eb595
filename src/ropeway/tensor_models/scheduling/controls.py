"""The START, END, READY and CORRID tensors that the batcher adds to each request."""

from itertools import product

import numpy as np

from ropeway.core.errors import InvalidRequestError
from ropeway.core.sequence import SequenceId
from ropeway.tensor_models.config.messages import (
    ConfigError,
    Message,
    ModelSequenceBatching,
    datatype_of,
)
from ropeway.tensor_models.tensors import (
    NUMPY_DTYPES,
    Shape,
    Tensor,
    Tensors,
    from_array,
    join_strings,
)

_Control = ModelSequenceBatching.Control
_VALUE_LISTS = {"int32_false_true": "INT32", "fp32_false_true": "FP32", "bool_false_true": "BOOL"}
_ID_BYTES = {"UINT64": 8, "INT64": 8, "UINT32": 4, "INT32": 4}


class Controls:
    """The control inputs that a configuration declares, and their values."""

    def __init__(self, config: Message) -> None:
        self._model_name: str = config.name
        self._shape: Shape = (1, 1) if config.max_batch_size else (1,)
        self._id_name = ""
        self._id_datatype = ""
        switches: dict[int, tuple[str, list[Tensor]]] = {}
        seen: set[int] = set()
        for entry in config.sequence_batching.control_input:
            field = f"sequence_batching.control_input '{entry.name}'"
            if len(entry.control) != 1:
                raise ConfigError(field, "must have exactly one 'control'")
            control = entry.control[0]
            if control.kind in seen:
                raise ConfigError(field, f"repeats {_Control.Kind.Name(control.kind)}")
            seen.add(control.kind)
            if control.kind == _Control.CONTROL_SEQUENCE_CORRID:
                self._id_name, self._id_datatype = entry.name, _id_datatype(field, control)
            else:
                switches[control.kind] = entry.name, _false_true(field, control, self._shape)

        def flags(start: bool, end: bool, ready: bool) -> Tensors:
            on = {
                _Control.CONTROL_SEQUENCE_START: start,
                _Control.CONTROL_SEQUENCE_END: end,
                _Control.CONTROL_SEQUENCE_READY: ready,
            }
            return {name: values[on[kind]] for kind, (name, values) in switches.items()}

        self.flags = {(s, e): flags(s, e, True) for s, e in product((False, True), repeat=2)}
        """The switches of a real request, by its (start, end)."""
        no_id = self.identify("" if self._id_datatype == "BYTES" else 0)
        self.padding = flags(False, False, False) | no_id

    @property
    def wants_string_ids(self) -> bool:
        return self._id_datatype == "BYTES"

    def identify(self, sequence_id: SequenceId) -> Tensors:
        """The CORRID tensor of a sequence, if the model has asked for one."""
        if not self._id_name:
            return {}
        if isinstance(sequence_id, str) != self.wants_string_ids:
            given = "STRING" if isinstance(sequence_id, str) else "UINT64"
            wanted = "STRING" if self.wants_string_ids else self._id_datatype
            raise InvalidRequestError(
                f"sequence batching control '{self._id_name}' data-type is '{given}', but model "
                f"'{self._model_name}' expects '{wanted}'. That is the type of the request's "
                f"sequence_id: send {'a string' if self.wants_string_ids else 'an integer'}, or "
                "change the control's data_type",
                "sequence_id",
            )
        if isinstance(sequence_id, str):
            data = join_strings([sequence_id])
        else:
            data = sequence_id.to_bytes(8, "little")[: _ID_BYTES[self._id_datatype]]
        return {self._id_name: (self._id_datatype, self._shape, data)}


def _id_datatype(field: str, control: Message) -> str:
    if any(getattr(control, name) for name in _VALUE_LISTS):
        raise ConfigError(field, "CORRID takes a 'data_type', not a list of false and true values")
    datatype = datatype_of(control)
    if datatype not in (*_ID_BYTES, "BYTES"):
        raise ConfigError(
            field, "'data_type' must be TYPE_UINT64, _INT64, _UINT32, _INT32 or _STRING"
        )
    return datatype


def _false_true(field: str, control: Message, shape: Shape) -> list[Tensor]:
    given = [name for name in _VALUE_LISTS if getattr(control, name)]
    if len(given) != 1:
        raise ConfigError(field, f"must have exactly one of {', '.join(_VALUE_LISTS)}")
    values = getattr(control, given[0])
    if len(values) != 2:
        raise ConfigError(field, f"'{given[0]}' must have exactly 2 entries")
    dtype = NUMPY_DTYPES[_VALUE_LISTS[given[0]]]
    return [from_array(np.full(shape, value, dtype)) for value in values]
