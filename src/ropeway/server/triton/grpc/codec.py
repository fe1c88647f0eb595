"""Inference requests and responses as gRPC messages."""

from functools import lru_cache
from typing import Any

import numpy as np

from ropeway.core.errors import InvalidRequestError, RopewayError
from ropeway.server.http.offload import SMALL_BYTES
from ropeway.server.triton.common import limits
from ropeway.server.triton.common.calls import message_of
from ropeway.server.triton.common.extensions import TensorOptions
from ropeway.server.triton.common.form import MAX_FORM_BYTES, MAX_FORMS, RequestForm
from ropeway.server.triton.common.parameters import apply_parameters
from ropeway.tensor_models.config.messages import Message, protocol
from ropeway.tensor_models.model import Model
from ropeway.tensor_models.request import Request, Response
from ropeway.tensor_models.signature import count_strings
from ropeway.tensor_models.tensors import NUMPY_DTYPES, Shape, Tensors, join_strings

_COMPLAINT = "invalid value type for"
_CONTENTS_FIELDS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{name: f"{name.lower()}_contents" for name in ("INT64", "UINT64", "FP32", "FP64", "BYTES")},
}
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param"}
_VALUES_AT_ONCE = 16_384  # Between slices, a thread lets the event loop have the GIL.
# The first byte of a length-delimited field: its number, and wire type 2.
_ID_TAG = bytes([3 << 3 | 2])
_RAW_OUTPUT_TAG = bytes([6 << 3 | 2])
_INFER_RESPONSE_TAG = bytes([2 << 3 | 2])


# The message; its request, or why it has none, since a stream outlasts that error; its options.
Decoded = tuple[Message, Request | RopewayError, TensorOptions | None]


def decode_inference(data: bytes) -> Decoded:
    message = protocol.ModelInferRequest.FromString(data)
    if len(data) <= SMALL_BYTES and (request := _filled_form(message)):
        return message, request, None
    try:
        if len(data) > limits.MAX_PARTS:  # Each part takes a byte at least.
            count = len(message.inputs) + len(message.outputs) + len(message.parameters)
            limits.check_parts(count)
            limits.check_parts(count + sum(len(tensor.shape) for tensor in message.inputs))
        request, options = _request(message)
        if len(data) > SMALL_BYTES:
            count_strings(request)
        return message, request, options
    except RopewayError as error:
        return message, error, None


def _filled_form(message: Message) -> Request | None:
    """The request, if it is a plain one. To serialize its rest costs less than to read it."""
    request_id, raw = message.id, message.raw_input_contents[:]
    if not raw:
        return None
    message.id = ""
    message.ClearField("raw_input_contents")
    rest = message.SerializeToString()
    message.id = request_id
    if len(rest) <= MAX_FORM_BYTES and (form := _form(rest, len(raw))):
        return form.fill(request_id, raw)
    message.raw_input_contents.extend(raw)
    return None


@lru_cache(maxsize=MAX_FORMS)
def _form(rest: bytes, input_count: int) -> RequestForm | None:
    message = protocol.ModelInferRequest.FromString(rest)
    message.raw_input_contents.extend([b""] * input_count)
    try:
        request, options = _request(message)
    except RopewayError:
        return None
    return None if options else RequestForm.of(request)


def _request(message: Message) -> tuple[Request, TensorOptions | None]:
    inputs, options = _inputs(message)
    request = Request(inputs, id=message.id)
    if outputs := message.outputs:
        for output in outputs:
            if output.parameters:
                options = options or TensorOptions()
                options.add_output(output.name, plain_values(output.parameters))
        request.output_names = tuple([output.name for output in outputs])
    given = message.parameters
    parameters = {}
    for name in given:
        parameter = given[name]
        field = parameter.WhichOneof("parameter_choice")
        value = getattr(parameter, field) if field else None
        if name == "sequence_id":
            if field == "uint64_param":
                raise InvalidRequestError(
                    f"{_COMPLAINT} 'sequence_id' parameter, expected int64_param or string_param"
                )
            if field == "int64_param":
                value %= 2**64  # type: ignore[operator]  # C++ clients send a uint64's bits.
        parameters[name] = value
    apply_parameters(request, parameters, _COMPLAINT)
    return request, options


def _inputs(message: Message) -> tuple[Tensors, TensorOptions | None]:
    declared, raw = message.inputs, message.raw_input_contents
    inputs, options = {}, None
    if len(raw) == len(declared):
        for index, tensor in enumerate(declared):
            inputs[tensor.name] = tensor.datatype, tuple(tensor.shape[:]), raw[index]
    else:
        options, entries = TensorOptions(), iter(raw)
        for tensor in declared:
            name = tensor.name
            if given := tensor.parameters:
                options.add_input(name, plain_values(given), tensor.HasField("contents"))
            if name in options.inputs:
                data = b""
            else:
                data = next(entries, b"") if raw else _typed_contents(tensor)
            inputs[name] = tensor.datatype, tuple(tensor.shape[:]), data
        if raw and len(raw) != len(declared) - len(options.inputs):
            raise InvalidRequestError(
                "raw_input_contents must have one entry for each input not in shared memory",
                "inputs",
            )
        options = options if options.inputs else None
    if len(inputs) != len(declared):
        raise InvalidRequestError("an input is given more than once", "inputs")
    return inputs, options


def plain_values(parameters: Message) -> dict[str, Any]:
    """A map of parameters, each with the value of whichever field it has set."""
    limits.check_parts(len(parameters))
    return {
        name: next((value for _, value in parameter.ListFields()), None)
        for name, parameter in parameters.items()
    }


def _typed_contents(tensor: Message) -> bytes:
    field = _CONTENTS_FIELDS.get(tensor.datatype)
    if field is None:
        raise InvalidRequestError(
            f"input '{tensor.name}' of datatype '{tensor.datatype}' needs raw_input_contents"
        )
    values = getattr(tensor.contents, field)
    slices = (values[at : at + _VALUES_AT_ONCE] for at in range(0, len(values), _VALUES_AT_ONCE))
    if tensor.datatype == "BYTES":
        return b"".join(map(join_strings, slices))
    try:
        return b"".join(np.array(some, NUMPY_DTYPES[tensor.datatype]).tobytes() for some in slices)
    except OverflowError as error:
        raise InvalidRequestError(f"input '{tensor.name}': {error}", "inputs") from None


def encode_response(model: Model, request_id: str, response: Response, streamed: bool) -> bytes:
    """A `ModelInferResponse`, or the `ModelStreamInferResponse` around one.

    Encoded protobuf fields can simply be joined. So the part that repeats from one response to
    the next is encoded once, and the id and the data are appended to it.
    """
    outputs = response.outputs or {}
    layout = tuple([(name, tensor[0], tensor[1]) for name, tensor in outputs.items()])
    parts = [_head(model.name, model.version, layout, response.final if streamed else None)]
    if request_id:
        parts.append(_field(_ID_TAG, request_id.encode()))
    for tensor in outputs.values():
        parts.append(_field(_RAW_OUTPUT_TAG, tensor[2]))
    if response.parameters:
        parameters = {name: _parameter(value) for name, value in response.parameters.items()}
        parts.append(protocol.ModelInferResponse(parameters=parameters).SerializeToString())
    body = b"".join(parts)
    return _field(_INFER_RESPONSE_TAG, body) if streamed else body


def encode_stream_error(request_id: str, response: Response) -> bytes:
    message = protocol.ModelStreamInferResponse(
        error_message=message_of(response.error) or "the model failed",
        infer_response={"id": request_id, "parameters": _final_parameter(response.final)},
    )
    return bytes(message.SerializeToString())


@lru_cache(maxsize=1024)
def _head(
    name: str, version: str, layout: tuple[tuple[str, str, Shape], ...], final: bool | None
) -> bytes:
    message = protocol.ModelInferResponse(
        model_name=name,
        model_version=version,
        parameters=None if final is None else _final_parameter(final),
        outputs=[dict(zip(("name", "datatype", "shape"), o, strict=True)) for o in layout],
    )
    return bytes(message.SerializeToString())


def _final_parameter(final: bool) -> dict[str, Any]:
    return {"triton_final_response": _parameter(final)}


def _parameter(value: object) -> Message:
    field = _PARAMETER_FIELDS.get(type(value))
    if field is None or (isinstance(value, int) and not -(2**63) <= value < 2**63):
        return protocol.InferParameter(string_param=str(value))
    return protocol.InferParameter(**{field: value})


def _field(tag: bytes, data: bytes) -> bytes:
    return tag + _varint(len(data)) + data


@lru_cache(maxsize=1024)
def _varint(number: int) -> bytes:
    if number < 0x80:
        return bytes([number])
    return bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
