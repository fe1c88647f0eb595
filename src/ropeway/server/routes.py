"""A language model's routes."""

import asyncio
import importlib
import time
from collections.abc import Callable
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ropeway.server.answer import Answer, Exchange
from ropeway.server.json_io import json_response, read_json_object
from ropeway.server.served_model import ServedModel

_Json = dict[str, Any]

# Each module is imported on first use: building every dialect's validators would slow start-up.
_GENERATING = {
    "/v1/chat/completions": "openai.chat:prepare",
    "/v1/completions": "openai.completions:prepare",
    "/v1/responses": "openai.responses:prepare",
    "/v1/messages": "anthropic.messages:prepare",
}
_READING = {
    "/v1/messages/count_tokens": "anthropic.messages:count_tokens",
    "/tokenize": "openai.tokens:tokenize",
    "/detokenize": "openai.tokens:detokenize",
}
GENERATING_PATHS = tuple(_GENERATING)


def prepare_exchange(model: ServedModel, path: str, fields: _Json) -> Exchange:
    """Translates a body for one of `GENERATING_PATHS`. Raises `InvalidRequestError`."""
    exchange: Exchange = _handler(_GENERATING[path])(model, fields)
    return exchange


def model_routes(model: ServedModel) -> list[Route]:
    created = int(time.time())

    def post(path: str) -> Route:
        def respond(fields: _Json) -> Response:
            if path in _GENERATING:
                return Answer(model.engine, prepare_exchange(model, path, fields))
            return json_response(_handler(_READING[path])(model, fields))

        async def endpoint(request: Request) -> Response:
            # The cost of `respond` grows with the prompt, so it stays off the event loop.
            return await asyncio.to_thread(respond, await read_json_object(request))

        return Route(path, endpoint, methods=["POST"])

    def describe(name: str) -> _Json:
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "ropeway",
            "max_model_len": model.max_model_len,
        }

    async def list_models(request: Request) -> Response:
        return json_response({"object": "list", "data": list(map(describe, model.names))})

    async def retrieve_model(request: Request) -> Response:
        return json_response(describe(model.resolve(request.path_params["name"])))

    return [
        *map(post, _GENERATING | _READING),
        Route("/v1/models", list_models),
        Route("/v1/models/{name:path}", retrieve_model),
    ]


def _handler(location: str) -> Callable[[ServedModel, _Json], Any]:
    module, _, name = location.partition(":")
    namespace = importlib.import_module(f"ropeway.server.{module}")
    handler: Callable[[ServedModel, _Json], Any] = getattr(namespace, name)
    return handler
