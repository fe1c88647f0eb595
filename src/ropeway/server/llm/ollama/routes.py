"""The routes of Ollama's API."""

from typing import TYPE_CHECKING

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ropeway.server.http.described import JSON, DescribedRoute
from ropeway.server.http.json_io import json_response
from ropeway.server.http.offload import import_in_thread
from ropeway.server.llm.dialect import Dialect, Post, import_handler
from ropeway.server.llm.ollama.errors import error_body
from ropeway.server.llm.ollama.keep_alive import keep_alive_s, load_or_unload

if TYPE_CHECKING:
    from ropeway.serving.registry import ModelRegistry

API_VERSION = "0.12.11"
"""The release of Ollama whose fields these routes take. Clients choose features by it."""

_LINES = "application/x-ndjson"
_NAMING = "name the model in the file of `ropeway serve --config`"
_INSTEAD_OF_ROUTE = {
    "/api/pull": "run `ropeway pull MODEL`",
    "/api/delete": "run `ropeway rm MODEL`",
    "/api/copy": _NAMING,
    "/api/create": f"run `ropeway pull MODEL --quantize int8`, or {_NAMING}",
    "/api/blobs/{digest}": "give the file to `ropeway serve`",
    "/api/push": "publish the model's files with `hf upload`",
}


def _other_routes(registry: "ModelRegistry") -> list[Route]:
    def describing(path: str, method: str, summary: str, *bodies: str) -> Route:
        async def endpoint(request: Request) -> Response:
            await import_in_thread("ropeway.server.llm.ollama.listings")
            handle = import_handler(f"ollama.listings:{path.rpartition('/')[2]}")
            return json_response(await handle(registry, request))

        return DescribedRoute(path, endpoint, summary, methods=[method], bodies=bodies)

    return [
        DescribedRoute(
            "/api/version", _version, "Give Ropeway's version, and that of Ollama's API"
        ),
        describing("/api/tags", "GET", "List the served models"),
        describing("/api/ps", "GET", "List the loaded models"),
        describing("/api/show", "POST", "Describe a model", "llm.ollama.bodies:ShowBody"),
        *(_refusing(path, instead) for path, instead in _INSTEAD_OF_ROUTE.items()),
    ]


async def _version(request: Request) -> Response:
    from importlib.metadata import version

    return json_response({"version": API_VERSION, "ropeway_version": version("ropeway")})


def _refusing(path: str, instead: str) -> Route:
    async def endpoint(request: Request) -> Response:
        reason = "Clients cannot change the models that this server has."
        raise HTTPException(403, f"{reason} On its machine, {instead}.")

    return Route(path, endpoint, methods=["POST", "DELETE", "HEAD"])


OLLAMA = Dialect(
    recognizes=lambda scope: scope["path"].startswith("/api/"),
    error_body=error_body,
    generating={
        "/api/chat": Post(
            "Answer a conversation",
            "ollama.bodies:chat",
            ["ollama.bodies:ChatBody"],
            [JSON, _LINES],
        ),
        "/api/generate": Post(
            "Answer a prompt",
            "ollama.bodies:generate",
            ["ollama.bodies:GenerateBody"],
            [JSON, _LINES],
        ),
        "/api/embed": Post(
            "Embed texts", "ollama.embeddings:embed", ["ollama.embeddings:EmbedBody"]
        ),
        "/api/embeddings": Post(
            "Embed one text", "ollama.embeddings:embeddings", ["ollama.embeddings:EmbeddingsBody"]
        ),
    },
    reading={},
    other_routes=_other_routes,
    keep_alive_s=keep_alive_s,
    intercept=load_or_unload,
)
