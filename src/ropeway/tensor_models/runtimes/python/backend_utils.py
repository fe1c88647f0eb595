"""What a model gets from `import triton_python_backend_utils`. The names are Triton's."""

import asyncio
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ropeway.tensor_models import tensors
from ropeway.tensor_models.runtimes.python import dlpack
from ropeway.tensor_models.runtimes.python.config_completion import ModelConfig as ModelConfig
from ropeway.tensor_models.runtimes.python.frames import END_FLAG, START_FLAG, Answer, Row
from ropeway.tensor_models.runtimes.python.link import ServerLink
from ropeway.tensor_models.runtimes.python.link import TritonModelException as TritonModelException
from ropeway.tensor_models.runtimes.python.metrics import Metric as Metric
from ropeway.tensor_models.runtimes.python.metrics import MetricFamily as MetricFamily

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = START_FLAG
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = END_FLAG
TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1
TRITONSERVER_REQUEST_RELEASE_ALL = 1
TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = 2
TRITONSERVER_MEMORY_CPU = 0
TRITONSERVER_MEMORY_GPU = 2

TRITON_STRING_TO_NUMPY = {
    "TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}": dtype.type
    for datatype, dtype in tensors.NUMPY_DTYPES.items()
}


def _text(name: object) -> str:
    """Triton's bindings take bytes wherever they take a string."""
    return name.decode() if isinstance(name, bytes) else str(name)


class TritonError:
    UNKNOWN = "UNKNOWN"
    INTERNAL = "INTERNAL"
    NOT_FOUND = "NOT_FOUND"
    INVALID_ARG = "INVALID_ARG"
    UNAVAILABLE = "UNAVAILABLE"
    UNSUPPORTED = "UNSUPPORTED"
    ALREADY_EXISTS = "ALREADY_EXISTS"
    CANCELLED = "CANCELLED"

    def __init__(self, message: str, code: str = INTERNAL) -> None:
        self._message = _text(message)
        self._code = code

    def message(self) -> str:
        return self._message

    def code(self) -> str:
        return self._code


class Logger:
    _logger = logging.getLogger("ropeway.model")
    INFO, WARNING, ERROR, VERBOSE = logging.INFO, logging.WARNING, logging.ERROR, logging.DEBUG
    log_info, log_warn, log_error = _logger.info, _logger.warning, _logger.error
    log_verbose = _logger.debug

    @classmethod
    def log(cls, message: str, level: int = INFO) -> None:
        cls._logger.log(level, message)


class PreferredMemory:
    """Accepted for calls to other models. Every tensor is in CPU memory."""

    def __init__(self, preferred_memory_type: int, preferred_device_id: int = 0) -> None:
        pass


class Tensor:
    __slots__ = ("_array", "_name")

    def __init__(self, name: str, numpy_array: tensors.Array) -> None:
        self._name = name if type(name) is str else _text(name)
        self._array = np.asarray(numpy_array)

    @staticmethod
    def from_dlpack(name: str, dlpack_tensor: object) -> "Tensor":
        return Tensor(name, dlpack.from_capsule(dlpack_tensor))

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> tensors.Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> object:
        return dlpack.to_capsule(self._array)

    def __dlpack__(self, **_: object) -> object:
        return self.to_dlpack()

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()


def _packed(items: Iterable[Tensor]) -> tensors.Tensors:
    return {tensor._name: tensors.from_array(tensor._array) for tensor in items}


def _as_parameters(value: dict[str, Any] | str | None) -> dict[str, Any]:
    """Through JSON, so that the server receives nothing that only the model can unpickle."""
    return dict(json.loads(value if isinstance(value, str) else json.dumps(value))) if value else {}


class InferenceResponse:
    __slots__ = ("_error", "_outputs", "_parameters")

    def __init__(
        self,
        output_tensors: Sequence[Tensor] = (),
        error: TritonError | str | None = None,
        parameters: dict[str, Any] | str | None = None,
    ) -> None:
        self._outputs = list(output_tensors)
        is_text = error is not None and not isinstance(error, TritonError)
        self._error: Any = TritonError(_text(error)) if is_text else error
        self._parameters = _as_parameters(parameters) if parameters else None

    @classmethod
    def _from_answer(cls, answer: Answer) -> "InferenceResponse":
        _, outputs, error, _, parameters = answer
        items = [Tensor(name, tensors.to_array(t)) for name, t in (outputs or {}).items()]
        return cls(items, TritonError(*error) if error else None, parameters)

    def _as_answer(self, key: int, final: bool) -> Answer:
        if self._error is not None:
            return key, None, (self._error.message(), str(self._error.code())), final, None
        return key, _packed(self._outputs), None, final, self._parameters

    def output_tensors(self) -> list[Tensor]:
        return self._outputs

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> Any:
        return self._error

    def parameters(self) -> str:
        return json.dumps(self._parameters or {})


class InferenceRequest:
    """A request to another model, to `exec`. Those that `execute` is handed are a subclass."""

    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Sequence[Tensor] = (),
        requested_output_names: Sequence[str] = (),
        model_name: str = "",
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: None = None,
        parameters: dict[str, Any] | None = None,
    ) -> None:
        self._id = _text(request_id)
        is_text = isinstance(correlation_id, str | bytes)
        self._sequence_id = _text(correlation_id) if is_text else int(correlation_id) % 2**64
        self._inputs = {tensor.name(): tensor for tensor in inputs}
        self._packed_inputs: tensors.Tensors = {}
        self._output_names = tuple(map(_text, requested_output_names))
        self._model = _text(model_name), "" if model_version == -1 else str(model_version)
        self._flags = flags
        self._timeout_us = timeout
        self._parameters = _as_parameters(parameters)

    def _input(self, name: str) -> Tensor | None:
        if name not in self._inputs and name in self._packed_inputs:
            self._inputs[name] = Tensor(name, tensors.to_array(self._packed_inputs[name]))
        return self._inputs.get(name)

    def inputs(self) -> list[Tensor]:
        return [t for name in self._packed_inputs or self._inputs if (t := self._input(name))]

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> int | str:
        return self._sequence_id

    def flags(self) -> int:
        return self._flags

    def set_flags(self, flags: int) -> None:
        self._flags = flags

    def timeout(self) -> int:
        return self._timeout_us

    def trace(self) -> None:
        return None

    def parameters(self) -> str:
        return json.dumps(self._parameters)

    def requested_output_names(self) -> set[str]:
        return set(self._output_names)

    def exec(self, decoupled: bool = False) -> InferenceResponse | Iterator[InferenceResponse]:
        row: Row = (
            0,
            _packed(self.inputs()),
            self._output_names,
            self._id,
            self._sequence_id,
            int(self._flags),
            int(self._timeout_us),
            self._parameters,
        )
        answers = ServerLink.current.ask("call", *self._model, bool(decoupled), row)
        responses = map(InferenceResponse._from_answer, answers)
        return responses if decoupled else next(responses)

    async def async_exec(
        self, decoupled: bool = False
    ) -> InferenceResponse | Iterator[InferenceResponse]:
        return await asyncio.to_thread(self.exec, decoupled)


class ReceivedRequest(InferenceRequest):
    """A request for `execute`, and its response sender. Inputs become arrays on first use."""

    answered = False
    has_sender = False
    rescheduled = False

    def __init__(self, row: Row) -> None:
        (
            self.key,
            self._packed_inputs,
            self._output_names,
            self._id,
            self._sequence_id,
            self._flags,
            self._timeout_us,
            self._parameters,
        ) = row
        self._inputs = {}

    def is_cancelled(self) -> bool:
        return self.key in ServerLink.current.cancelled_keys

    def set_release_flags(self, flags: int) -> None:
        self.rescheduled = flags == TRITONSERVER_REQUEST_RELEASE_RESCHEDULE

    def get_response_sender(self) -> "ReceivedRequest":
        self.has_sender = True
        return self

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        final = flags == TRITONSERVER_RESPONSE_COMPLETE_FINAL
        if self.answered:
            raise TritonModelException("Unable to send response. Response sender has been closed.")
        if response is None and not final:
            raise TritonModelException("Either a response or the final flag must be sent.")
        if not ServerLink.current.decoupled and (response is None or not final):
            raise TritonModelException(
                "A model that is not decoupled sends exactly one response, with the final flag."
            )
        answer = response._as_answer(self.key, final) if response else None
        self.answered = final
        ServerLink.current.send("answers", [answer or (self.key, None, None, True, None)])


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    return inference_request._input(name)


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return next((t for t in inference_response.output_tensors() if t.name() == name), None)


def get_input_config_by_name(model_config: dict[str, Any], name: str) -> Any:
    return next((t for t in model_config.get("input", ()) if t["name"] == name), None)


def get_output_config_by_name(model_config: dict[str, Any], name: str) -> Any:
    return next((t for t in model_config.get("output", ()) if t["name"] == name), None)


def using_decoupled_model_transaction_policy(model_config: dict[str, Any]) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def triton_string_to_numpy(triton_type_string: str) -> Any:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def serialize_byte_tensor(input_tensor: tensors.Array) -> bytes:
    return tensors.join_strings(input_tensor.flat)


def deserialize_bytes_tensor(encoded_tensor: bytes) -> tensors.Array:
    return np.array(tensors.split_strings(bytes(encoded_tensor)), dtype=object)


def get_model_dir() -> str:
    return ServerLink.current.model_dir


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    return (
        next(ServerLink.current.ask("is_ready", _text(model_name), _text(model_version)))[2] is None
    )
