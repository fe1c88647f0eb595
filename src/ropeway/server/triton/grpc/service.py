"""`inference.GRPCInferenceService`."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from google.protobuf.json_format import ParseDict

from ropeway.core.errors import RopewayError
from ropeway.server.access import ANYONE, ApiKeys, AuthenticationError, Caller
from ropeway.server.grpc.call import Call, Handler
from ropeway.server.grpc.server import MakeHandler
from ropeway.server.grpc.status import StatusCode
from ropeway.server.http.offload import Offload
from ropeway.server.triton.common import limits, metadata
from ropeway.server.triton.common.calls import control, message_of, only_response, statuses_of
from ropeway.server.triton.common.extensions import Extensions
from ropeway.server.triton.grpc.codec import (
    Decoded,
    decode_inference,
    encode_response,
    plain_values,
)
from ropeway.server.triton.grpc.port import NOT_SERVING, PATH_PREFIX, SERVING, STANDARD_HEALTH
from ropeway.server.triton.grpc.stream import InferenceStream, read_shared_inputs
from ropeway.tensor_models.config.messages import Message, protocol
from ropeway.tensor_models.repository import Repository

_WITHOUT_KEY = {"ServerLive", "ServerReady", STANDARD_HEALTH}
_Answer = Callable[[Caller, Message], Awaitable[bytes]]


def grpc_handlers(
    repository: Repository,
    extensions: Extensions,
    keys: ApiKeys,
    offload: Offload,
    compression_level: int,
) -> MakeHandler:
    answers = _unary_methods(repository, extensions, offload) | _region_methods(extensions)

    def handler_for(headers: dict[bytes, bytes], call: Call) -> Handler:
        path = headers.get(b":path", b"").decode(errors="replace")
        method, caller = path.removeprefix(PATH_PREFIX), ANYONE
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
        if compression_level and method in ("ModelInfer", "ModelStreamInfer"):
            call.compress_responses(compression_level)
        if method == "ModelStreamInfer":
            return InferenceStream(caller, repository, extensions, offload, call)
        if method in answers:
            return _UnaryCall(call, method, partial(answers[method], caller))
        call.finish(StatusCode.UNIMPLEMENTED, f"{path} is not supported")
        return Handler()

    return handler_for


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
        message_type = getattr(protocol, f"{self._method}Request", None)
        return message_type and message_type.FromString(data)

    def on_message(self, decoded: Any) -> None:
        if self._task is None:
            self._task = asyncio.create_task(self._answer(decoded))

    def on_last_message(self) -> None:
        if self._task is None:
            self._call.finish(StatusCode.UNIMPLEMENTED, "the call carried no message")

    def on_end(self) -> None:
        if self._task:
            self._task.cancel()

    async def _answer(self, message: Message) -> None:
        try:
            await self._call.answer(await self._answer_to(message))
        except RopewayError as error:
            self._call.finish(StatusCode[statuses_of(error)[0]], message_of(error))
        except Exception as error:
            self._call.fail(error)


def _unary_methods(
    repository: Repository, extensions: Extensions, offload: Offload
) -> dict[str, _Answer]:
    async def infer(caller: Caller, decoded: Decoded) -> bytes:
        message, request, options = decoded
        model = repository.find(message.model_name, message.model_version)
        if isinstance(request, RopewayError):
            raise request
        if options:
            prepared = extensions.prepare(caller, model, request, options)
            await read_shared_inputs(prepared, options, offload)
            model = repository.find(message.model_name, message.model_version)
            response = prepared.finish(await only_response(caller, repository, model, request))
        else:
            response = await only_response(caller, repository, model, request)
        return encode_response(model, request.id, response, streamed=False)

    async def config(_: Caller, message: Message) -> bytes:
        model = repository.find(message.name, message.version)
        return bytes(protocol.ModelConfigResponse(config=model.config).SerializeToString())

    async def standard_health(_: Caller, message: Message) -> bytes:
        return SERVING if repository.is_ready else NOT_SERVING

    async def load_or_unload(action: str, _: Caller, message: Message) -> bytes:
        await control(repository, action, message.model_name, plain_values(message.parameters))
        return b""

    described: dict[str, Callable[[Message], dict[str, Any]]] = {
        "ServerLive": lambda _: {"live": repository.is_alive},
        "ServerReady": lambda _: {"ready": repository.is_ready},
        "ServerMetadata": lambda _: metadata.server_metadata(extensions.shared_memory.is_allowed),
        "ModelReady": lambda m: {"ready": metadata.is_model_ready(repository, m.name, m.version)},
        "ModelMetadata": lambda m: metadata.model_metadata(repository, m.name, m.version),
        "ModelStatistics": lambda m: metadata.model_statistics(repository, m.name, m.version),
        "RepositoryIndex": lambda m: {"models": repository.index(m.ready)},
    }
    return {
        **{name: partial(_describe, name, describe) for name, describe in described.items()},
        STANDARD_HEALTH: standard_health,
        "ModelInfer": infer,
        "ModelConfig": config,
        "RepositoryModelLoad": partial(load_or_unload, "load"),
        "RepositoryModelUnload": partial(load_or_unload, "unload"),
    }


def _region_methods(extensions: Extensions) -> dict[str, _Answer]:
    memory = extensions.shared_memory

    async def status(caller: Caller, message: Message) -> bytes:
        regions = {region["name"]: region for region in memory.status(caller, message.name)}
        response = protocol.SystemSharedMemoryStatusResponse(regions=regions)
        return bytes(response.SerializeToString())

    async def register(caller: Caller, message: Message) -> bytes:
        memory.register(caller, message.name, message.key, message.offset, message.byte_size)
        return b""

    async def unregister(caller: Caller, message: Message) -> bytes:
        memory.unregister(caller, message.name)
        return b""

    async def no_cuda_regions(_: Caller, message: Message) -> bytes:
        """None can be registered, but Triton's clients clear them before they use system memory."""
        memory.require_allowed()
        return b""

    return {
        "SystemSharedMemoryStatus": status,
        "SystemSharedMemoryRegister": register,
        "SystemSharedMemoryUnregister": unregister,
        "CudaSharedMemoryStatus": no_cuda_regions,
        "CudaSharedMemoryUnregister": no_cuda_regions,
    }


async def _describe(
    method: str, describe: Callable[[Message], dict[str, Any]], _: Caller, message: Message
) -> bytes:
    response = getattr(protocol, f"{method}Response")()
    return bytes(ParseDict(describe(message), response).SerializeToString())
