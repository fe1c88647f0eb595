"""`generate` and `generate_stream`: a flat JSON object in, one or a stream of them out."""

from functools import partial
from math import prod
from typing import Any

import orjson

from ropeway.core.errors import InvalidRequestError, RopewayError
from ropeway.server.triton.common import limits
from ropeway.server.triton.common.calls import only_response, submit_as
from ropeway.server.triton.common.parameters import apply_parameters
from ropeway.server.triton.http.exchange import (
    Exchange,
    UnreadResponses,
    error_json,
    member,
    parse_object,
    with_own_key,
)
from ropeway.server.triton.http.infer import JSON_COMPLAINT, response_head
from ropeway.server.triton.http.json_tensors import data_as_json, data_from_json, flattened
from ropeway.tensor_models.model import Model
from ropeway.tensor_models.repository import Repository
from ropeway.tensor_models.request import Request, Response
from ropeway.tensor_models.signature import TensorSpec
from ropeway.tensor_models.tensors import Tensor, Tensors

_EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8")]


async def generate(repository: Repository, exchange: Exchange) -> None:
    model, request = await _read(repository, exchange)
    response = await only_response(exchange.caller, repository, model, request)
    await exchange.reply(200, await _encode(exchange, model, request, response))


async def generate_stream(repository: Repository, exchange: Exchange) -> None:
    model, request = await _read(repository, exchange)
    responses = UnreadResponses[None](partial(model.cancel, request))
    request.respond, request.streams = partial(responses.put, None), True
    submit_as(exchange.caller, repository, model, request)
    try:
        _, response = await responses.get()
        if response.error:
            raise response.error
        send = exchange.send
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        while True:
            event = await _event(exchange, model, request, response)
            more = not response.final
            await send({"type": "http.response.body", "body": event, "more_body": more})
            if not more:
                return
            _, response = await responses.get()
    finally:
        model.cancel(request)


async def _read(repository: Repository, exchange: Exchange) -> tuple[Model, Request]:
    with exchange.lease:
        body = await exchange.body()
        signature = repository.find(exchange.name, exchange.version).signature
        request = await exchange.offload.convert(
            len(body), _decode, body, signature.inputs, signature.max_batch_size > 0
        )
        await exchange.count_strings(request)
    exchange.cancel_if_client_leaves()
    # Found again, since it may have been reloaded meanwhile.
    return repository.find(exchange.name, exchange.version), with_own_key(request)


def _decode(body: bytes, specs: dict[str, TensorSpec], is_batched: bool) -> Request:
    fields = parse_object(body)
    request = Request({})
    if "parameters" not in specs:
        fields |= member(fields, "parameters", dict, {})
        fields.pop("parameters", None)
    if "id" not in specs:
        request.id = member(fields, "id", str, "")
        fields.pop("id", None)
    for name in specs.keys() & fields.keys():
        request.inputs[name] = _tensor(name, specs[name], fields.pop(name), is_batched)
    limits.check_parts(len(fields))
    apply_parameters(request, fields, JSON_COMPLAINT)
    return request


def _tensor(name: str, spec: TensorSpec, value: object, is_batched: bool) -> Tensor:
    """The values fill the last variable axis of one row; any other variable axis has size 1."""
    if isinstance(value, dict):
        try:
            value = orjson.dumps(value).decode()
        except TypeError as error:
            raise InvalidRequestError(f"Unable to parse '{name}': {error}", name) from None
    values = flattened(name, value)
    shape = [1 if size == -1 else size for size in spec.client_shape]
    first = 1 if is_batched else 0
    variable = [axis for axis in range(first, len(shape)) if spec.client_shape[axis] == -1]
    if variable:
        shape[variable[-1]] = len(values) // max(1, prod(shape))
    return spec.datatype, tuple(shape), data_from_json(name, spec.datatype, values)


async def _encode(exchange: Exchange, model: Model, request: Request, response: Response) -> bytes:
    head, outputs = response_head(model, request, response), response.outputs or {}
    data_bytes = sum(len(tensor[2]) for tensor in outputs.values())
    return await exchange.encode(data_bytes, _as_json, head, outputs)


def _as_json(fields: dict[str, Any], outputs: Tensors) -> bytes:
    fields |= fields.pop("parameters", {})
    for name, tensor in outputs.items():
        values = data_as_json(name, tensor)
        fields[name] = values[0] if len(values) == 1 else values
    return orjson.dumps(fields)


async def _event(exchange: Exchange, model: Model, request: Request, response: Response) -> bytes:
    if response.outputs is None and response.error is None:
        return b""
    try:
        if response.error:
            data = error_json(response.error)
        else:
            data = await _encode(exchange, model, request, response)
    except RopewayError as error:
        data = error_json(error)
    return b"data: %b\n\n" % data
