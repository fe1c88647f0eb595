"""`inference.GRPCInferenceService`."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import grpc
from google.protobuf.json_format import ParseDict
from tritonclient.grpc import service_pb2

from ropeway.core.errors import RopewayError
from ropeway.sequences.config.messages import Message
from ropeway.sequences.repository import Repository
from ropeway.server.kserve import descriptions
from ropeway.server.kserve.answering import control, only_response, statuses_of
from ropeway.server.kserve.grpc_codec import decode_request, encode_response
from ropeway.server.kserve.grpc_stream import InferenceStream
from ropeway.server.kserve.http_io import MAX_REQUEST_BYTES

logger = logging.getLogger(__name__)

_SERVICE = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.so_reuseport", 0),  # Or a second server would share the port in silence.
)
_FLUSH_AT_SHUTDOWN_S = 0.5
# A status travels in a header, and clients drop a call whose headers are over 8 KiB.
_MAX_STATUS_BYTES = 2000


@asynccontextmanager
async def serve_grpc(repository: Repository, host: str, port: int) -> AsyncIterator[None]:
    server = grpc.aio.server(options=_OPTIONS)
    handlers = _handlers(repository)
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(_SERVICE.full_name, handlers)]
    )
    address = f"[{host}]" if ":" in host else host
    try:
        port = server.add_insecure_port(f"{address}:{port}")
    except RuntimeError:
        raise RopewayError(f"Cannot listen on {host} port {port} for gRPC.") from None
    await server.start()
    logger.info("gRPC at %s:%d", address, port)
    try:
        yield
    finally:
        await server.stop(_FLUSH_AT_SHUTDOWN_S)


def _handlers(repository: Repository) -> dict[str, Any]:
    async def infer(message: Message) -> bytes:
        model = repository.find(message.model_name, message.model_version)
        request = decode_request(message)
        response = await only_response(repository, model, request)
        return encode_response(model, request.id, response, streamed=False)

    async def stream_infer(_: object, context: Any) -> None:
        await InferenceStream(repository, context).serve()

    async def config(message: Message) -> bytes:
        model = repository.find(message.name, message.version)
        return bytes(service_pb2.ModelConfigResponse(config=model.config).SerializeToString())

    async def load_or_unload(action: str, message: Message) -> bytes:
        given = {
            name: next((value for _, value in parameter.ListFields()), None)
            for name, parameter in message.parameters.items()
        }
        await control(repository, action, message.model_name, given)
        return b""

    described: dict[str, Callable[[Message], dict[str, Any]]] = {
        "ServerLive": lambda _: {"live": True},
        "ServerReady": lambda _: {"ready": repository.is_ready},
        "ServerMetadata": lambda _: descriptions.server_metadata(),
        "ModelReady": lambda m: {
            "ready": descriptions.is_model_ready(repository, m.name, m.version)
        },
        "ModelMetadata": lambda m: descriptions.model_metadata(repository, m.name, m.version),
        "ModelStatistics": lambda m: descriptions.model_statistics(repository, m.name, m.version),
        "RepositoryIndex": lambda m: {"models": repository.index(m.ready)},
    }
    unary: dict[str, Callable[[Message], Awaitable[bytes]]] = {
        **{name: partial(_describe, name, describe) for name, describe in described.items()},
        "ModelInfer": infer,
        "ModelConfig": config,
        "RepositoryModelLoad": partial(load_or_unload, "load"),
        "RepositoryModelUnload": partial(load_or_unload, "unload"),
    }
    handlers = {name: _unary_handler(name, answer) for name, answer in unary.items()}
    handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(
        stream_infer, service_pb2.ModelInferRequest.FromString
    )
    return handlers


async def _describe(
    method: str, describe: Callable[[Message], dict[str, Any]], message: Message
) -> bytes:
    response = getattr(service_pb2, f"{method}Response")()
    return bytes(ParseDict(describe(message), response).SerializeToString())


def _unary_handler(method: str, answer: Callable[[Message], Awaitable[bytes]]) -> Any:
    async def handle(message: Message, context: Any) -> bytes | None:
        try:
            return await answer(message)
        except RopewayError as error:
            details = str(error).encode()[:_MAX_STATUS_BYTES].decode(errors="ignore")
            await context.abort(grpc.StatusCode[statuses_of(error)[0]], details)
            return None

    request_type = getattr(service_pb2, f"{method}Request")
    return grpc.unary_unary_rpc_method_handler(handle, request_type.FromString)
