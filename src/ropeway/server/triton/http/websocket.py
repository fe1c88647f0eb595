"""The WebSocket at `.../stream`: a connection is a sequence, and its messages are `infer`'s bodies.

A text message is JSON. A binary one is the JSON's length in four bytes, little-endian, then the
JSON, then the tensors' data, since a message has no header to give that length.
"""

import asyncio
import secrets
from contextlib import suppress
from dataclasses import replace
from functools import partial

import orjson
from starlette.types import Receive, Scope, Send

from ropeway.core.errors import (
    EngineClosedError,
    InvalidRequestError,
    RopewayError,
)
from ropeway.core.sequence import SequenceId, UnknownSequenceError
from ropeway.server.access import KEY_SUBPROTOCOL, AuthenticationError
from ropeway.server.http.offload import Offload
from ropeway.server.triton.common.calls import message_of, submit_as
from ropeway.server.triton.common.extensions import Extensions
from ropeway.server.triton.http.exchange import Exchange, UnreadResponses
from ropeway.server.triton.http.infer import Inference, encode_response, read_inference
from ropeway.tensor_models.config.messages import datatype_of
from ropeway.tensor_models.errors import UnknownModelError
from ropeway.tensor_models.model import Model
from ropeway.tensor_models.repository import Repository
from ropeway.tensor_models.request import Response
from ropeway.tensor_models.scheduling.response_order import ResponseOrder

# Past either, the connection is not read, which a browser sees as a growing `bufferedAmount`.
MAX_OPEN_REQUESTS = 1024
MAX_OPEN_BYTES = 8 << 20

_LENGTH_BYTES = 4
_MAX_REASON_BYTES = 123
_NORMAL_CLOSURE = 1000
# The errors that end a connection, with their codes: going away, and policy violation.
_CLOSE_CODES = {
    EngineClosedError: 1001,
    UnknownModelError: 1008,
    UnknownSequenceError: 1008,
    AuthenticationError: 1008,
}


class StreamEndpoint:
    """The ASGI application of the route."""

    def __init__(self, repository: Repository, extensions: Extensions, offload: Offload) -> None:
        self._connect = partial(_Connection, repository, extensions)
        self._offload = offload

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await receive()
        # A browser that has offered a subprotocol hangs up unless one is chosen.
        offered = (name for name in scope["subprotocols"] if name.startswith(KEY_SUBPROTOCOL))
        with suppress(OSError):  # The client has left.
            await send({"type": "websocket.accept", "subprotocol": next(offered, None)})
            await self._connect(Exchange(scope, receive, send, self._offload), receive).serve()


class _Connection:
    """One connection, with a task that submits its requests and one that sends their responses."""

    def __init__(
        self, repository: Repository, extensions: Extensions, exchange: Exchange, receive: Receive
    ) -> None:
        self._repository = repository
        self._extensions = extensions
        self._exchange = exchange
        self._receive = receive
        self._order = ResponseOrder()
        self._unread = UnreadResponses[tuple[Model, Inference] | None](self._stop_work)
        self._open: dict[int, tuple[Model, Inference]] = {}
        self._sequence_id: SequenceId = 0
        self._live: tuple[Model, SequenceId] | None = None
        """Once it has started, the sequence's model and the id that it has there."""
        self._has_ended = False
        self._open_count = self._open_bytes = 0
        self._has_sent = asyncio.Event()

    async def serve(self) -> None:
        tasks = asyncio.create_task(self._read()), asyncio.create_task(self._write())
        self._repository.stop_listeners.add(self._on_server_stop)
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            self._repository.stop_listeners.remove(self._on_server_stop)
            for task in tasks:
                task.cancel()
            self._stop_work()

    def _on_server_stop(self) -> None:
        """Ends a sequence that would be saved, since no other connection could resume it."""
        if self._live and self._live[0].outlasts_restart and not self._has_ended:
            self._live[0].abandon_sequence(self._live[1])
            self._live, self._has_ended = None, True
            self._refuse(None, EngineClosedError("Server is stopping"))

    def _stop_work(self) -> None:
        self._has_ended = True
        for model, inference in list(self._open.values()):
            model.cancel(inference.request)
        if self._live and not self._live[0].closed:
            self._live[0].abandon_sequence(self._live[1])
        self._live = None

    async def _read(self) -> None:
        exchange = self._exchange
        try:
            self._repository.find(exchange.name, exchange.version)
        except RopewayError as error:  # As a message, since a page is not shown a refusal's text.
            self._refuse(None, error)
        while (message := await self._receive())["type"] == "websocket.receive":
            opened = None
            try:
                with exchange.lease:
                    body, json_end = _unframed(message.pop("text", None), message.pop("bytes", b""))
                    exchange.lease.resize(len(body))
                    opened = await read_inference(
                        self._repository, self._extensions, exchange, body, json_end
                    )
                    del body
                self._submit(*opened)
            except RopewayError as error:
                self._refuse(opened, error)
            while self._open_count >= MAX_OPEN_REQUESTS or self._open_bytes >= MAX_OPEN_BYTES:
                self._has_sent.clear()
                await self._has_sent.wait()

    def _submit(self, model: Model, inference: Inference) -> None:
        request = inference.request
        if request.sequence_id:
            raise InvalidRequestError("the connection is the sequence; send no sequence_id")
        if self._has_ended:
            raise InvalidRequestError("the connection's sequence has ended")
        # An iterative model makes a whole sequence of each request.
        is_sequence = model.stateful and not model.config.sequence_batching.iterative_sequence
        if is_sequence:
            self._sequence_id = self._sequence_id or _new_id(self._repository, model)
            request.sequence_id = self._sequence_id
            request.start |= self._live is None
        respond = partial(self._unread.put, (model, inference))
        # It is never answered during the call, and must not hold a place if it is refused.
        request.respond = lambda response: respond_in_turn(response)
        submit_as(self._exchange.caller, self._repository, model, request)
        respond_in_turn = respond if model.decoupled else self._order.enlist(respond)
        self._open[request.key] = model, inference
        self._open_count += 1
        self._open_bytes += request.input_bytes
        self._has_ended = request.end
        if is_sequence:
            self._live = model, request.sequence_id

    def _refuse(self, opened: tuple[Model, Inference] | None, error: RopewayError) -> None:
        if opened:
            opened[1].request.inputs = {}
        self._open_count += 1
        self._order.enlist(partial(self._unread.put, opened))(Response(error=error))

    async def _write(self) -> None:
        is_ending = False
        while not (is_ending and not self._open):
            opened, response = await self._unread.get()
            await self._exchange.send(await self._message(opened, response))
            code = 1008 if self._unread.is_spent else _CLOSE_CODES.get(type(response.error))
            if code:
                await self._close(code, message_of(response.error))
                return
            if response.final:
                self._open_count -= 1
                if opened and self._open.pop(opened[1].request.key, None):
                    self._open_bytes -= opened[1].request.input_bytes
                    is_ending |= opened[1].request.end
                self._has_sent.set()
        await self._close(_NORMAL_CLOSURE, "")

    async def _message(
        self, opened: tuple[Model, Inference] | None, response: Response
    ) -> dict[str, object]:
        fields: dict[str, object] = {}
        if opened and opened[1].request.id:
            fields["id"] = opened[1].request.id
        if opened and opened[0].decoupled:
            final = fields["parameters"] = {"triton_final_response": response.final}
            response = replace(response, parameters=(response.parameters or {}) | final)
        try:
            if response.error:
                raise response.error.with_traceback(None)
            assert opened is not None
            header, data = await encode_response(self._exchange, *opened, response)
        except RopewayError as error:
            header, data = orjson.dumps(fields | {"error": message_of(error)}), []
        if not data:
            return {"type": "websocket.send", "text": header.decode()}
        length = len(header).to_bytes(_LENGTH_BYTES, "little")
        return {"type": "websocket.send", "bytes": b"".join((length, header, *data))}

    async def _close(self, code: int, reason: str) -> None:
        reason = reason.encode()[:_MAX_REASON_BYTES].decode(errors="ignore")
        await self._exchange.send({"type": "websocket.close", "code": code, "reason": reason})


def _unframed(text: str | None, data: bytes) -> tuple[bytes, int]:
    """A message as `infer`'s body, and where its JSON ends."""
    if text is not None:
        body = text.encode()
        return body, len(body)
    json_end = int.from_bytes(data[:_LENGTH_BYTES], "little")
    if not 0 < json_end <= len(data) - _LENGTH_BYTES:
        raise InvalidRequestError(
            "a binary message must begin with the length of its JSON, in four bytes, little-endian"
        )
    return data[_LENGTH_BYTES:], json_end


def _new_id(repository: Repository, model: Model) -> SequenceId:
    """An id that no client can guess, and whose low half fits a signed CORRID of 32 bits."""
    if _wants_string_ids(repository, model):
        return secrets.token_hex(16)
    return secrets.randbits(31) << 32 | secrets.randbits(31) | 1


def _wants_string_ids(repository: Repository, model: Model) -> bool:
    controls = (c for given in model.config.sequence_batching.control_input for c in given.control)
    steps = (repository.find(step.model_name) for step in model.config.ensemble_scheduling.step)
    return any(datatype_of(control) == "BYTES" for control in controls) or any(
        _wants_string_ids(repository, step) for step in steps
    )
