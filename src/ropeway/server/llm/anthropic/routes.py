"""The routes of Anthropic's API."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import Scope

from ropeway.server.http.described import EVENTS, JSON
from ropeway.server.http.json_io import json_response
from ropeway.server.llm.anthropic.errors import error_body
from ropeway.server.llm.dialect import Dialect, Post

if TYPE_CHECKING:
    from ropeway.serving.entry import ModelEntry
    from ropeway.serving.registry import ModelRegistry


class _SharedRoute(Route):
    """A path that OpenAI's API has too, where only a header tells their clients apart."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        return super().matches(scope) if _recognizes(scope) else (Match.NONE, {})


def _recognizes(scope: Scope) -> bool:
    return scope["path"].startswith("/v1/messages") or any(
        name == b"anthropic-version" for name, _ in scope["headers"]
    )


def _other_routes(registry: "ModelRegistry") -> list[Route]:
    async def list_models(request: Request) -> Response:
        await registry.refresh()
        models = list(map(_describe, registry))
        ids = [model["id"] for model in models] or [None]
        page = {"has_more": False, "first_id": ids[0], "last_id": ids[-1]}
        return json_response(page | {"data": models})

    async def retrieve_model(request: Request) -> Response:
        await registry.refresh()
        return json_response(_describe(registry.find(request.path_params["name"])))

    return [
        _SharedRoute("/v1/models", list_models),
        _SharedRoute("/v1/models/{name:path}", retrieve_model),
    ]


def _describe(model: "ModelEntry") -> dict[str, Any]:
    return {
        "id": model.name,
        "type": "model",
        "display_name": model.name,
        "created_at": datetime.fromtimestamp(model.created_s, UTC),
        "lifecycle": "active",
        "max_input_tokens": model.max_model_len and model.max_model_len - 1,
    }


ANTHROPIC = Dialect(
    recognizes=_recognizes,
    error_body=error_body,
    generating={
        "/v1/messages": Post(
            "Answer a conversation",
            "anthropic.messages:prepare",
            ["anthropic.messages:MessagesBody"],
            [JSON, EVENTS],
        )
    },
    reading={
        "/v1/messages/count_tokens": Post(
            "Count a conversation's tokens",
            "anthropic.messages:count_tokens",
            ["anthropic.messages:MessagesBody"],
        )
    },
    other_routes=_other_routes,
)
