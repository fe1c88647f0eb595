"""`POST .../infer`, with tensors as JSON or as binary data after it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import orjson

from ropeway.core.errors import InvalidRequestError
from ropeway.server.http.offload import SMALL_BYTES
from ropeway.server.triton.common import limits
from ropeway.server.triton.common.calls import only_response
from ropeway.server.triton.common.extensions import PARAMETERS, REGION, Extensions, TensorOptions
from ropeway.server.triton.common.parameters import apply_parameters
from ropeway.server.triton.http.exchange import (
    JSON_TYPE,
    Exchange,
    member,
    parse_object,
    with_own_key,
)
from ropeway.server.triton.http.json_tensors import data_as_json, data_from_json, flattened
from ropeway.tensor_models.model import Model
from ropeway.tensor_models.repository import Repository
from ropeway.tensor_models.request import Request, Response
from ropeway.tensor_models.tensors import Tensors

JSON_COMPLAINT = "Unable to parse"
JSON_LENGTH = b"inference-header-content-length"
BINARY_TYPE = (b"content-type", b"application/octet-stream")
_NONE: dict[str, Any] = {}


@dataclass(slots=True)
class Inference:
    """A decoded request, and how its outputs are to be returned."""

    request: Request
    binary_by_default: bool
    binary: dict[str, bool]
    """For the outputs that the request names."""
    options: TensorOptions | None
    finish: Callable[[Response], Response] | None = None


async def infer(extensions: Extensions, repository: Repository, exchange: Exchange) -> None:
    body = await exchange.body()
    json_end = json_end_of(body, exchange.headers.get(JSON_LENGTH))
    model, inference = await read_inference(repository, extensions, exchange, body, json_end)
    del body
    exchange.lease.release()
    exchange.cancel_if_client_leaves()
    response = await only_response(exchange.caller, repository, model, inference.request)
    await send_response(model, inference, response, exchange)


async def send_response(
    model: Model, inference: Inference, response: Response, exchange: Exchange
) -> None:
    if response.error:
        raise response.error.with_traceback(None)  # One error may be shared by a whole batch.
    body, data = await encode_response(exchange, model, inference, response)
    headers: tuple[tuple[bytes, bytes], ...] = (JSON_TYPE,)
    if data:
        headers = BINARY_TYPE, (JSON_LENGTH, b"%d" % len(body))
        body = b"".join((body, *data))
    await exchange.reply_compressed(body, headers)


async def read_inference(
    repository: Repository, extensions: Extensions, exchange: Exchange, body: bytes, json_end: int
) -> tuple[Model, Inference]:
    """Decodes a body that the exchange's lease covers."""
    model = repository.find(exchange.name, exchange.version)
    if json_end <= SMALL_BYTES:
        inference = decode_request(body, json_end)
    else:
        inference = await exchange.offload.convert(json_end, decode_request, body, json_end)
        with_own_key(inference.request)
    if options := inference.options:
        prepared = extensions.prepare(exchange.caller, model, inference.request, options)
        inference.finish = prepared.finish
        exchange.lease.resize(len(body) + options.input_bytes)
        await exchange.offload.call(options.input_bytes, prepared.read_inputs)
    elif len(body) <= SMALL_BYTES:
        return model, inference
    if inference.request.string_counts is None:
        await exchange.count_strings(inference.request)
    # Found again, since it may have been reloaded meanwhile.
    return repository.find(exchange.name, exchange.version), inference


async def encode_response(
    exchange: Exchange, model: Model, inference: Inference, response: Response
) -> tuple[bytes, list[bytes]]:
    """The response's JSON, and the binary data that is to follow it."""
    if inference.finish:
        response = inference.finish(response)
    outputs, data, json_data_bytes = split_outputs(inference, response)
    head = response_head(model, inference.request, response)
    return await exchange.encode(json_data_bytes, encode_json, head, outputs), data


def split_outputs(
    inference: Inference, response: Response
) -> tuple[list[dict[str, Any]], list[bytes], int]:
    """The outputs for `encode_json`, the binary data, and how many bytes are to become JSON."""
    outputs, data, json_data_bytes = [], [], 0
    for name, (datatype, shape, content) in (response.outputs or {}).items():
        output: dict[str, Any] = {"name": name, "datatype": datatype, "shape": shape}
        outputs.append(output)
        if inference.options and name in inference.options.outputs:
            continue  # Its data is in shared memory.
        if inference.binary.get(name, inference.binary_by_default):
            output["parameters"] = {"binary_data_size": len(content)}
            data.append(content)
        else:
            output["data"] = content
            json_data_bytes += len(content)
    return outputs, data, json_data_bytes


def json_end_of(body: bytes, json_length: bytes | None) -> int:
    if json_length is None:
        return len(body)
    json_end = int(json_length) if json_length.isdigit() and len(json_length) < 20 else -1
    if not 0 < json_end <= len(body):
        raise InvalidRequestError(
            f"Inference-Header-Content-Length must be from 1 to the body's {len(body)} bytes"
        )
    return json_end


def decode_request(body: bytes, json_end: int) -> Inference:
    fields = parse_object(body[:json_end])
    inputs, extended = _inputs(member(fields, "inputs", list), body, json_end)
    request = Request(inputs)
    request.id = member(fields, "id", str, "")
    parameters = member(fields, "parameters", dict, _NONE)
    apply_parameters(request, parameters, JSON_COMPLAINT)
    binary_by_default = parameters.get("binary_data_output", False)
    binary = {}
    for output in member(fields, "outputs", list, ()):
        name, options = member(output, "name", str), member(output, "parameters", dict, _NONE)
        if not PARAMETERS.isdisjoint(options):
            extended = extended or TensorOptions()
            extended.add_output(name, options)
        binary[name] = member(options, "binary_data", bool, binary_by_default)
    request.output_names = tuple(binary)
    part_count = len(parameters) + len(binary)
    for _, shape, _ in request.inputs.values():
        part_count += 1 + len(shape)
    limits.check_parts(part_count)
    return Inference(request, binary_by_default, binary, extended)


def _inputs(declared: list[Any], body: bytes, offset: int) -> tuple[Tensors, TensorOptions | None]:
    inputs, extended = {}, None
    for tensor in declared:
        name, datatype = member(tensor, "name", str), member(tensor, "datatype", str)
        shape = tuple(member(tensor, "shape", list))
        options = member(tensor, "parameters", dict, _NONE)
        if not set(map(type, shape)) <= {int}:
            raise InvalidRequestError(f"Unable to parse the shape of '{name}'", "inputs")
        if not PARAMETERS.isdisjoint(options):
            extended = extended or TensorOptions()
            extended.add_input(name, options, "data" in tensor or "binary_data_size" in options)
        if extended and REGION in options:
            data = b""
        elif "binary_data_size" in options:
            size = member(options, "binary_data_size", int)
            if not 0 <= size <= len(body) - offset:
                raise InvalidRequestError(
                    f"unexpected size for input '{name}', expecting {size} additional bytes"
                )
            data = body[offset : offset + size]
            offset += size
        else:
            data = data_from_json(name, datatype, flattened(name, member(tensor, "data", list)))
        inputs[name] = datatype, shape, data
    if len(inputs) != len(declared):
        raise InvalidRequestError("an input is given more than once", "inputs")
    if offset != len(body):
        raise InvalidRequestError(f"unexpected additional input data, {len(body) - offset} bytes")
    return inputs, extended


def encode_json(head: dict[str, Any], outputs: list[dict[str, Any]]) -> bytes:
    """An output's `data`, if it has any, comes as bytes and leaves as JSON."""
    for output in outputs:
        if "data" in output:
            tensor = output["datatype"], output["shape"], output["data"]
            output["data"] = data_as_json(output["name"], tensor)
    return orjson.dumps({**head, "outputs": outputs})


def response_head(model: Model, request: Request, response: Response) -> dict[str, Any]:
    head: dict[str, Any] = {"model_name": model.name, "model_version": model.version}
    if request.id:
        head["id"] = request.id
    if response.parameters:
        head["parameters"] = response.parameters
    return head
