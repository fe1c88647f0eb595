"""`inference.GRPCInferenceService`."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from google.protobuf.json_format import ParseDict
from grpc import StatusCode
from tritonclient.grpc import service_pb2

from ropeway.core.errors import RopewayError
from ropeway.server.access import ANYONE, ApiKeys, AuthenticationError, Caller
from ropeway.server.grpc.call import Call, Handler, Limits
from ropeway.server.grpc.http2 import Http2Connection, Stream
from ropeway.server.http.offload import Offload
from ropeway.server.http.request_budget import RequestBudget
from ropeway.server.http.tls import Tls
from ropeway.server.triton.common import limits, metadata
from ropeway.server.triton.common.calls import control, message_of, only_response, statuses_of
from ropeway.server.triton.grpc.codec import decode_inference, encode_response
from ropeway.server.triton.grpc.stream import InferenceStream
from ropeway.tensor_models.config.messages import Message
from ropeway.tensor_models.repository import Repository
from ropeway.tensor_models.request import Request

_PATH_PREFIX = "/inference.GRPCInferenceService/"
_STANDARD_HEALTH = "/grpc.health.v1.Health/Check"
_SERVING, _NOT_SERVING = b"\x08\x01", b"\x08\x02"  # Its responses, encoded.
_WITHOUT_KEY = {"ServerLive", "ServerReady", _STANDARD_HEALTH}
_FLUSH_AT_SHUTDOWN_S = 2.0
_FLUSH_CHECK_S = 0.01
_Answer = Callable[[Caller, Message], Awaitable[bytes]]


@asynccontextmanager
async def serve_grpc(
    repository: Repository, listener: socket.socket, keys: ApiKeys, tls: Tls | None
) -> AsyncIterator[None]:
    answers = _unary_methods(repository)
    budget, offload = RequestBudget.of_this_loop(), Offload("grpc")

    def handler_for(headers: dict[bytes, bytes], call: Call) -> Handler:
        path = headers.get(b":path", b"").decode(errors="replace")
        method, caller = path.removeprefix(_PATH_PREFIX), ANYONE
        if b"origin" in headers and not keys:  # Over TLS, a browser can speak HTTP/2 to this port.
            call.finish(StatusCode.PERMISSION_DENIED, "a web page's call needs an --api-key")
            return Handler()
        try:
            if method in _WITHOUT_KEY:
                call.max_message_bytes = limits.MAX_HEALTH_CHECK_BYTES
            else:
                caller = keys.identify(headers.get(b"authorization"), headers.get(b"x-api-key"))
        except AuthenticationError as error:
            call.finish(StatusCode.UNAUTHENTICATED, str(error))
            return Handler()
        if method == "ModelStreamInfer":
            return InferenceStream(caller, repository, call)
        if method in answers:
            return _UnaryCall(call, method, partial(answers[method], caller))
        call.finish(StatusCode.UNIMPLEMENTED, f"{path} is not supported")
        return Handler()

    def open_call(headers: dict[bytes, bytes], stream: Stream) -> Call:
        sizes = Limits(limits.MAX_REQUEST_BYTES, limits.MAX_UNREAD_BYTES)
        return Call(stream, partial(handler_for, headers), budget, offload, sizes)

    connections: set[Http2Connection] = set()
    server = await asyncio.get_running_loop().create_server(
        partial(Http2Connection, open_call, connections),
        sock=listener,
        backlog=2048,
        ssl=tls.context("h2") if tls else None,
    )
    try:
        yield
    finally:
        server.close()
        await asyncio.sleep(0)  # For unary calls to pass on the errors that they have just got.
        deadline_s = time.monotonic() + _FLUSH_AT_SHUTDOWN_S
        while any(c.has_unsent_data for c in connections) and time.monotonic() < deadline_s:
            await asyncio.sleep(_FLUSH_CHECK_S)
        for connection in list(connections):
            connection.close()


class _UnaryCall(Handler):
    def __init__(
        self, call: Call, method: str, answer: Callable[[Message], Awaitable[bytes]]
    ) -> None:
        self._call = call
        self._method = method
        self._answer_to = answer
        self._task: asyncio.Task[None] | None = None

    def decode(self, data: bytes) -> Any:
        if self._method == "ModelInfer":
            return decode_inference(data)
        message_type = getattr(service_pb2, f"{self._method}Request", None)
        return message_type and message_type.FromString(data)

    def on_message(self, decoded: Any) -> None:
        if self._task is None:
            self._task = asyncio.create_task(self._answer(decoded))

    def on_last_message(self) -> None:
        if self._task is None:
            self._call.finish(StatusCode.INVALID_ARGUMENT, "the call carried no message")

    def on_end(self) -> None:
        if self._task:
            self._task.cancel()

    async def _answer(self, message: Message) -> None:
        try:
            self._call.send(await self._answer_to(message))
            self._call.finish()
        except RopewayError as error:
            self._call.finish(StatusCode[statuses_of(error)[0]], message_of(error))
        except Exception as error:
            self._call.fail(error)


def _unary_methods(repository: Repository) -> dict[str, _Answer]:
    async def infer(caller: Caller, decoded: tuple[Message, Request | RopewayError]) -> bytes:
        message, request = decoded
        model = repository.find(message.model_name, message.model_version)
        if isinstance(request, RopewayError):
            raise request
        response = await only_response(caller, repository, model, request)
        return encode_response(model, request.id, response, streamed=False)

    async def config(_: Caller, message: Message) -> bytes:
        model = repository.find(message.name, message.version)
        return bytes(service_pb2.ModelConfigResponse(config=model.config).SerializeToString())

    async def standard_health(_: Caller, message: Message) -> bytes:
        return _SERVING if repository.is_ready else _NOT_SERVING

    async def load_or_unload(action: str, _: Caller, message: Message) -> bytes:
        limits.check_parts(len(message.parameters))
        given = {
            name: next((value for _, value in parameter.ListFields()), None)
            for name, parameter in message.parameters.items()
        }
        await control(repository, action, message.model_name, given)
        return b""

    described: dict[str, Callable[[Message], dict[str, Any]]] = {
        "ServerLive": lambda _: {"live": repository.is_alive},
        "ServerReady": lambda _: {"ready": repository.is_ready},
        "ServerMetadata": lambda _: metadata.server_metadata(),
        "ModelReady": lambda m: {"ready": metadata.is_model_ready(repository, m.name, m.version)},
        "ModelMetadata": lambda m: metadata.model_metadata(repository, m.name, m.version),
        "ModelStatistics": lambda m: metadata.model_statistics(repository, m.name, m.version),
        "RepositoryIndex": lambda m: {"models": repository.index(m.ready)},
    }
    return {
        **{name: partial(_describe, name, describe) for name, describe in described.items()},
        _STANDARD_HEALTH: standard_health,
        "ModelInfer": infer,
        "ModelConfig": config,
        "RepositoryModelLoad": partial(load_or_unload, "load"),
        "RepositoryModelUnload": partial(load_or_unload, "unload"),
    }


async def _describe(
    method: str, describe: Callable[[Message], dict[str, Any]], _: Caller, message: Message
) -> bytes:
    response = getattr(service_pb2, f"{method}Response")()
    return bytes(ParseDict(describe(message), response).SerializeToString())
