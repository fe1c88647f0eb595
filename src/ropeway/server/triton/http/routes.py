"""The routes under `/v2`."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import orjson
from starlette.routing import BaseRoute, Match, Route, WebSocketRoute
from starlette.types import Receive, Scope, Send

from ropeway.core.errors import InvalidRequestError
from ropeway.server.http.described import EVENTS, JSON, DescribedRoute
from ropeway.server.http.json_io import json_response
from ropeway.server.http.offload import LARGE_BYTES, Offload
from ropeway.server.triton.common import limits, metadata
from ropeway.server.triton.common.calls import control
from ropeway.server.triton.common.extensions import Extensions
from ropeway.server.triton.common.shared_memory import SharedMemory
from ropeway.server.triton.http.exchange import Endpoint, Exchange, member, parse_object
from ropeway.server.triton.http.generate import generate, generate_stream
from ropeway.server.triton.http.infer_shortcut import infer_route
from ropeway.server.triton.http.websocket import StreamEndpoint
from ropeway.tensor_models.config.messages import as_json
from ropeway.tensor_models.errors import UnknownModelError
from ropeway.tensor_models.repository import Repository

# A language model's name may have slashes, which clients do not escape.
_MODEL_PATHS = "/v2/models/{name:path}/versions/{version}", "/v2/models/{name:path}"
_NOT_FOUND = "Not Found: no such route takes this method"

_Handler = Callable[[Repository, Exchange], Awaitable[None]]
_Describe = Callable[[Repository, str, str], object]


def routes(repository: Repository, extensions: Extensions) -> list[BaseRoute]:
    offload = Offload("tensors")

    def route(method: str, path: str, handle: _Handler, summary: str, body: str = "") -> Route:
        return DescribedRoute(
            path,
            Endpoint(partial(handle, repository), offload),
            summary,
            methods=[method],
            bodies=[f"triton.http.schemas:{body}"] if body else [],
            media_types=[EVENTS if handle is generate_stream else JSON],
            needs_key=not path.startswith("/v2/health/"),
        )

    def model_routes(method: str, tail: str, handle: _Handler, *about: str) -> list[Route]:
        return [route(method, path + tail, handle, *about) for path in _MODEL_PATHS]

    def region_routes(method: str, path: str, handle: _Handler, *about: str) -> list[Route]:
        scopes = "/region/{name:path}", ""
        return [route(method, "/v2/" + path.format(scope), handle, *about) for scope in scopes]

    memory, stream = extensions.shared_memory, StreamEndpoint(repository, extensions, offload)
    server = partial(metadata.server_metadata, memory.is_allowed)
    statistics = partial(_describe, metadata.model_statistics)
    return [  # They are tried in order.
        *model_routes(
            "POST", "/infer", partial(infer_route, extensions), "Run a model", "InferBody"
        ),
        *model_routes("POST", "/generate", generate, "Run a model on a flat object", "FlatBody"),
        *model_routes(
            "POST", "/generate_stream", generate_stream, "Stream a model's responses", "FlatBody"
        ),
        *(WebSocketRoute(f"{path}/stream", stream) for path in _MODEL_PATHS),
        route("GET", "/v2/models/stats", statistics, "Give every model's statistics"),
        *model_routes("GET", "/stats", statistics, "Give a model's statistics"),
        *model_routes("GET", "/config", partial(_describe, _config), "Give its configuration"),
        *model_routes("GET", "/ready", _model_ready, "Readiness of a model"),
        *model_routes("GET", "", partial(_describe, metadata.model_metadata), "Describe a model"),
        route("GET", "/v2", partial(_describe, lambda *_: server()), "Describe the server"),
        route("GET", "/v2/health/live", lambda _, exchange: exchange.reply(200), "Liveness"),
        route(
            "GET",
            "/v2/health/ready",
            lambda r, e: e.reply(200 if r.is_ready else 400),
            "Readiness of the server and all its models",
        ),
        route("POST", "/v2/repository/index", _index, "List the repository's models", "IndexBody"),
        route(
            "POST",
            "/v2/repository/models/{name:path}/load",
            partial(_control, "load"),
            "Load or reload a model",
            "ControlBody",
        ),
        route(
            "POST",
            "/v2/repository/models/{name:path}/unload",
            partial(_control, "unload"),
            "Unload a model",
            "ControlBody",
        ),
        *region_routes(
            "GET",
            "systemsharedmemory{}/status",
            partial(_region_status, memory),
            "List shared memory regions",
        ),
        *region_routes(
            "POST",
            "systemsharedmemory{}/register",
            partial(_register, memory),
            "Register a shared memory region",
            "RegionBody",
        ),
        *region_routes(
            "POST",
            "systemsharedmemory{}/unregister",
            partial(_unregister, memory),
            "Unregister shared memory",
        ),
        *region_routes(
            "GET",
            "cudasharedmemory{}/status",
            partial(_no_cuda_regions, memory, b"[]"),
            "List CUDA regions, of which there are none",
        ),
        *region_routes(
            "POST",
            "cudasharedmemory{}/unregister",
            partial(_no_cuda_regions, memory, b""),
            "Unregister CUDA regions, which does nothing",
        ),
        Route("/v2/{rest:path}", Endpoint(_not_found, offload)),
    ]


class MetricsPortGuard(BaseRoute):
    """A route that, put first, leaves nothing but `/metrics` on the scraper's port."""

    def __init__(self, port: int) -> None:
        self._port = port

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        is_refused = scope["server"][1] == self._port and scope["path"] != "/metrics"
        return Match.FULL if is_refused else Match.NONE, {}

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        await json_response({"error": _NOT_FOUND}, 404)(scope, receive, send)


def _config(repository: Repository, name: str, version: str) -> object:
    return as_json(repository.find(name, version).config)


async def _describe(describe: _Describe, repository: Repository, exchange: Exchange) -> None:
    content = describe(repository, exchange.name, exchange.version)
    await exchange.reply(200, orjson.dumps(content))


async def _model_ready(repository: Repository, exchange: Exchange) -> None:
    ready = metadata.is_model_ready(repository, exchange.name, exchange.version)
    await exchange.reply(200 if ready else 400)


async def _optional_member(exchange: Exchange, name: str, default: Any) -> Any:
    with exchange.lease:
        body = await exchange.body() or b"{}"
        return await exchange.offload.convert(len(body), _parse_member, body, name, default)


def _parse_member(body: bytes, name: str, default: Any) -> Any:
    value = member(parse_object(body), name, type(default), default)
    if type(value) is dict:
        limits.check_parts(len(value))
        if any(type(parameter) in (list, dict) for parameter in value.values()):
            raise InvalidRequestError(f"Unable to parse '{name}': expected plain values", name)
    return value


async def _index(repository: Repository, exchange: Exchange) -> None:
    only_ready = await _optional_member(exchange, "ready", False)
    await exchange.reply(200, orjson.dumps(repository.index(only_ready)))


async def _control(action: str, repository: Repository, exchange: Exchange) -> None:
    parameters = await _optional_member(exchange, "parameters", {})
    await control(repository, action, exchange.name, parameters)
    await exchange.reply(200)


async def _region_status(memory: SharedMemory, _: Repository, exchange: Exchange) -> None:
    await exchange.reply(200, orjson.dumps(memory.status(exchange.caller, exchange.name)))


async def _register(memory: SharedMemory, _: Repository, exchange: Exchange) -> None:
    memory.require_allowed()
    fields = parse_object(await exchange.body(LARGE_BYTES))
    offset, size_bytes = member(fields, "offset", int, 0), member(fields, "byte_size", int)
    key = member(fields, "key", str)
    memory.register(exchange.caller, exchange.name, key, offset, size_bytes)
    await exchange.reply(200)


async def _unregister(memory: SharedMemory, _: Repository, exchange: Exchange) -> None:
    memory.unregister(exchange.caller, exchange.name)
    await exchange.reply(200)


async def _no_cuda_regions(
    memory: SharedMemory, body: bytes, _: Repository, exchange: Exchange
) -> None:
    """None can be registered, but Triton's clients clear them before they use system memory."""
    memory.require_allowed()
    await exchange.reply(200, body)


async def _not_found(exchange: Exchange) -> None:
    raise UnknownModelError(_NOT_FOUND)
