"""The routes under `/v2`."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import orjson
from starlette.routing import BaseRoute, Match, Route
from starlette.types import Scope

from ropeway.core.errors import InvalidRequestError
from ropeway.server.http.offload import Offload
from ropeway.server.triton.common import limits, metadata
from ropeway.server.triton.common.calls import control
from ropeway.server.triton.http.exchange import Endpoint, Exchange, member, parse_object
from ropeway.server.triton.http.generate import generate, generate_stream
from ropeway.server.triton.http.infer import infer
from ropeway.tensor_models.config.messages import as_json
from ropeway.tensor_models.errors import UnknownModelError
from ropeway.tensor_models.repository import Repository

_Handler = Callable[[Repository, Exchange], Awaitable[None]]
_Describe = Callable[[Repository, str, str], object]


def routes(repository: Repository) -> list[BaseRoute]:
    offload = Offload("tensors")

    def route(method: str, path: str, handle: _Handler) -> Route:
        return Route(path, Endpoint(partial(handle, repository), offload), methods=[method])

    def model_routes(method: str, tail: str, handle: _Handler) -> list[Route]:
        # A language model's name may have slashes, which clients do not escape.
        paths = "/v2/models/{name:path}/versions/{version}", "/v2/models/{name:path}"
        return [route(method, path + tail, handle) for path in paths]

    statistics = partial(_describe, metadata.model_statistics)
    return [
        *model_routes("POST", "/infer", infer),  # Routes are tried in order.
        *model_routes("POST", "/generate", generate),
        *model_routes("POST", "/generate_stream", generate_stream),
        route("GET", "/v2/models/stats", statistics),
        *model_routes("GET", "/stats", statistics),
        *model_routes("GET", "/config", partial(_describe, _config)),
        *model_routes("GET", "/ready", _model_ready),
        *model_routes("GET", "", partial(_describe, metadata.model_metadata)),
        route("GET", "/v2", partial(_describe, lambda *_: metadata.server_metadata())),
        route("GET", "/v2/health/live", lambda _, exchange: exchange.reply(200)),
        route("GET", "/v2/health/ready", lambda r, e: e.reply(200 if r.is_ready else 400)),
        route("POST", "/v2/repository/index", _index),
        route("POST", "/v2/repository/models/{name:path}/load", partial(_control, "load")),
        route("POST", "/v2/repository/models/{name:path}/unload", partial(_control, "unload")),
        Route("/v2/{rest:path}", Endpoint(_not_found, offload)),
    ]


class MetricsPortGuard(Route):
    """A route that, put first, leaves nothing but `/metrics` on the scraper's port."""

    def __init__(self, port: int) -> None:
        super().__init__("/{rest:path}", Endpoint(_not_found, Offload("metrics")))
        self._port = port

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        if scope["server"][1] != self._port or scope["path"] == "/metrics":
            return Match.NONE, {}
        return super().matches(scope)


def _config(repository: Repository, name: str, version: str) -> object:
    return as_json(repository.find(name, version).config)


async def _describe(describe: _Describe, repository: Repository, exchange: Exchange) -> None:
    content = describe(repository, exchange.model_name, exchange.version)
    await exchange.reply(200, orjson.dumps(content))


async def _model_ready(repository: Repository, exchange: Exchange) -> None:
    ready = metadata.is_model_ready(repository, exchange.model_name, exchange.version)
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
    await control(repository, action, exchange.model_name, parameters)
    await exchange.reply(200)


async def _not_found(exchange: Exchange) -> None:
    raise UnknownModelError("Not Found: no such route takes this method")
