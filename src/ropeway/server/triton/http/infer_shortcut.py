"""The route `POST .../infer`, and its shortcut for small requests that use no extension."""

import asyncio
import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from itertools import accumulate, pairwise

from ropeway.core.errors import RopewayError
from ropeway.server.http.offload import SMALL_BYTES
from ropeway.server.http.shortcut import OFFER, Responder
from ropeway.server.triton.common.calls import submit_as
from ropeway.server.triton.common.extensions import Extensions
from ropeway.server.triton.common.form import MAX_FORM_BYTES, MAX_FORMS, RequestForm
from ropeway.server.triton.http.exchange import (
    JSON_BYTES_PER_BYTE,
    WATCH_AFTER_S,
    Endpoint,
    Exchange,
    response_coding,
)
from ropeway.server.triton.http.infer import (
    BINARY_TYPE,
    JSON_LENGTH,
    Inference,
    decode_request,
    encode_json,
    infer,
    json_end_of,
    response_head,
    send_response,
    split_outputs,
)
from ropeway.tensor_models.model import Model
from ropeway.tensor_models.repository import Repository
from ropeway.tensor_models.request import Response

_JSON_LINES = b"content-type: application/json\r\n"
_BINARY_LINES = b"%b: %b\r\n%b: %%d\r\n" % (*BINARY_TYPE, JSON_LENGTH)
# Triton's clients write the id first.
_LEADING_ID = re.compile(rb'\{(?:"id": ?"([\w.:-]*)", ?(?="))?')


async def infer_route(extensions: Extensions, repository: Repository, exchange: Exchange) -> None:
    if offer := exchange.scope.get(OFFER):
        offer(InferShortcut(repository, exchange))
    await infer(extensions, repository, exchange)


class InferShortcut:
    """Serves requests with the same head as `first`, with no task or future.

    It knows only how a small request succeeds. `infer` words every error, and writes every
    response that needs compressing or another thread.
    """

    def __init__(self, repository: Repository, first: Exchange) -> None:
        self._repository = repository
        self._caller, self._name, self._version = first.caller, first.name, first.version
        self._offload = first.offload
        self._json_length = first.headers.get(JSON_LENGTH)
        self._accepted = first.headers.get(b"accept-encoding")

    def __call__(self, body: bytes, responder: Responder) -> Callable[[], object] | None:
        try:
            model = self._repository.find(self._name, self._version)
            if model.decoupled or self._caller.is_revoked:
                return None
            inference = _decode(body, json_end_of(body, self._json_length))
        except RopewayError:
            return None
        if inference.options:
            return None
        request = inference.request
        request.respond = respond = partial(self._respond, responder, model, inference)
        request.streams = False
        try:
            submit_as(self._caller, self._repository, model, request)
        except RopewayError as error:
            asyncio.get_running_loop().call_soon(respond, Response(error=error))
            return lambda: None
        return lambda: asyncio.get_running_loop().call_later(WATCH_AFTER_S, model.cancel, request)

    def _respond(
        self, responder: Responder, model: Model, inference: Inference, response: Response
    ) -> None:
        encoded = None
        if response.error is None:
            with suppress(Exception):  # It recurs below, where it fails this request alone.
                encoded = self._encode(model, inference, response)
        if encoded:
            responder.answer(*encoded)
        else:
            send = partial(send_response, model, inference, response)
            responder.answer_with(Endpoint(send, self._offload))

    def _encode(
        self, model: Model, inference: Inference, response: Response
    ) -> tuple[bytes, bytes] | None:
        outputs, data, json_data_bytes = split_outputs(inference, response)
        if json_data_bytes * JSON_BYTES_PER_BYTE > SMALL_BYTES:
            return None
        body = encode_json(response_head(model, inference.request, response), outputs)
        lines = _JSON_LINES
        if data:
            lines, body = _BINARY_LINES % len(body), b"".join((body, *data))
        return None if response_coding(self._accepted, len(body)) else (lines, body)


def _decode(body: bytes, json_end: int) -> Inference:
    if (
        json_end < len(body)
        and json_end <= MAX_FORM_BYTES
        and (start := _LEADING_ID.match(body, 0, json_end))
        and (known := _form(body[start.end() : json_end], len(body) - json_end))
    ):
        form, parts, binary_by_default, binary = known
        data = list(map(body[json_end:].__getitem__, parts))
        request = form.fill((start[1] or b"").decode(), data)
        return Inference(request, binary_by_default, binary, None)
    return decode_request(body, json_end)


@lru_cache(maxsize=MAX_FORMS)
def _form(
    rest: bytes, data_bytes: int
) -> tuple[RequestForm, list[slice], bool, dict[str, bool]] | None:
    """Of a request whose inputs are all binary, given its JSON after the brace and the id."""
    opening = b'{"id":"?",'  # To tell if there is an id further on.
    inference = decode_request(opening + rest + bytes(data_bytes), len(opening) + len(rest))
    request = inference.request
    bounds = list(accumulate((len(tensor[2]) for tensor in request.inputs.values()), initial=0))
    if inference.options or request.id != "?" or b"?" in rest or bounds[-1] != data_bytes:
        return None
    parts = [slice(*pair) for pair in pairwise(bounds)]
    return RequestForm.of(request), parts, inference.binary_by_default, inference.binary
