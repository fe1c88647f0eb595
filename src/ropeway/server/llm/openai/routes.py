"""The routes of OpenAI's API, and vLLM's for tokens."""

from typing import TYPE_CHECKING, Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ropeway.core.errors import refusal
from ropeway.server.access import caller_of
from ropeway.server.http.described import EVENTS, JSON, DescribedRoute
from ropeway.server.http.json_io import json_response
from ropeway.server.llm.dialect import Dialect, Post, import_handler
from ropeway.server.llm.openai.errors import error_body

if TYPE_CHECKING:
    from ropeway.serving.entry import ModelEntry
    from ropeway.serving.registry import ModelRegistry


def _other_routes(registry: "ModelRegistry") -> list[Route]:
    def stored_response(request: Request) -> Response:  # Starlette runs it in a thread.
        if request.query_params.get("stream", "false") != "false":
            raise refusal("stream", "is not supported for a stored response")
        action = "delete" if request.method == "DELETE" else "retrieve"
        handle = import_handler(f"openai.stored_responses:{action}")
        return json_response(handle(registry, request.path_params["id"], caller_of(request.scope)))

    def input_items(request: Request) -> Response:
        handle = import_handler("openai.stored_responses:input_items")
        response_id, caller = request.path_params["id"], caller_of(request.scope)
        return json_response(handle(registry, response_id, caller, request.query_params))

    async def list_models(request: Request) -> Response:
        await registry.refresh()
        return json_response({"object": "list", "data": list(map(_describe, registry))})

    async def retrieve_model(request: Request) -> Response:
        await registry.refresh()
        return json_response(_describe(registry.find(request.path_params["name"])))

    return [
        DescribedRoute(
            "/v1/responses/{id}",
            stored_response,
            "Read or delete a stored response",
            methods=["GET", "DELETE"],
        ),
        DescribedRoute(
            "/v1/responses/{id}/input_items",
            input_items,
            "List a stored response's input",
            query="llm.openai.stored_responses:Page",
        ),
        DescribedRoute("/v1/models", list_models, "List the served models"),
        DescribedRoute("/v1/models/{name:path}", retrieve_model, "Describe a served model"),
    ]


def _describe(model: "ModelEntry") -> dict[str, Any]:
    return {
        "id": model.name,
        "object": "model",
        "created": model.created_s,
        "owned_by": "ropeway",
        "max_model_len": model.max_model_len,
    }


OPENAI = Dialect(
    recognizes=lambda scope: True,
    error_body=error_body,
    generating={
        "/v1/chat/completions": Post(
            "Answer a conversation", "openai.chat:prepare", ["openai.chat:ChatBody"], [JSON, EVENTS]
        ),
        "/v1/completions": Post(
            "Continue or score a text",
            "openai.completions:prepare",
            ["openai.completions:CompletionBody"],
            [JSON, EVENTS],
        ),
        "/v1/embeddings": Post(
            "Embed texts", "openai.embeddings:embed", ["openai.embeddings:EmbeddingBody"]
        ),
        "/v1/rerank": Post(
            "Score documents against a query",
            "openai.embeddings:rerank",
            ["openai.embeddings:RerankBody"],
        ),
        "/v1/responses": Post(
            "Make a response, and store it",
            "openai.responses:prepare",
            ["openai.responses:ResponsesBody"],
            [JSON, EVENTS],
        ),
    },
    reading={
        "/v1/responses/input_tokens": Post(
            "Count a response's input tokens",
            "openai.responses:count_tokens",
            ["openai.responses:ResponsesBody"],
        ),
        "/tokenize": Post(
            "Tokenize a text or a chat",
            "openai.tokens:tokenize",
            ["openai.tokens:TokenizeBody", "openai.tokens:TokenizeChatBody"],
        ),
        "/detokenize": Post(
            "Turn token ids into text", "openai.tokens:detokenize", ["openai.tokens:DetokenizeBody"]
        ),
    },
    other_routes=_other_routes,
)
