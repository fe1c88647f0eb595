"""The routes under `/v1`."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ropeway.core.errors import InvalidRequestError
from ropeway.generation.engine import InferenceEngine
from ropeway.models.language_model import LanguageModel
from ropeway.server.answer import Answer
from ropeway.server.json_io import json_response, read_json_object, validate
from ropeway.server.openai.bodies import ChatBody, CompletionBody
from ropeway.server.openai.errors import ModelNotFoundError
from ropeway.server.openai.unsupported import refuse_unsupported
from ropeway.server.openai.writers import BodyT, ChatWriter, CompletionsWriter, TextWriter


class OpenAIRoutes:
    """Serves one engine under each of `model_names`. The first is for requests that name none."""

    def __init__(self, engine: InferenceEngine, model_names: Sequence[str]) -> None:
        self._engine = engine
        self._model: LanguageModel = engine.model
        self._model_names = model_names
        self._created = int(time.time())

    def routes(self) -> list[Route]:
        return [
            Route("/v1/chat/completions", self._chat_completions, methods=["POST"]),
            Route("/v1/completions", self._completions, methods=["POST"]),
            Route("/v1/models", self._list_models),
            Route("/v1/models/{name:path}", self._retrieve_model),
        ]

    async def _chat_completions(self, request: Request) -> Response:
        fields = await read_json_object(request)
        return await asyncio.to_thread(self._prepare_answer, fields, ChatBody, ChatWriter)

    async def _completions(self, request: Request) -> Response:
        fields = await read_json_object(request)
        return await asyncio.to_thread(self._prepare_answer, fields, CompletionBody, TextWriter)

    async def _list_models(self, request: Request) -> Response:
        models = [self._describe_model(name) for name in self._model_names]
        return json_response({"object": "list", "data": models})

    async def _retrieve_model(self, request: Request) -> Response:
        return json_response(self._describe_model(self._served_name(request.path_params["name"])))

    def _prepare_answer(
        self,
        fields: dict[str, Any],
        body_type: type[BodyT],
        writer_type: type[CompletionsWriter[BodyT]],
    ) -> Answer:
        """Everything whose cost grows with the prompt, and so must stay off the event loop."""
        body = validate(body_type, fields)
        model_name = self._served_name(body.model)
        refuse_unsupported(body.model_extra or {})
        try:
            request = self._engine.prepare(body.to_request())
        except InvalidRequestError as error:
            if error.field == "prompt_token_ids":  # The engine's name for a prompt of ids.
                error.args = (str(error).replace(error.field, "prompt"),)
                error.field = "prompt"
            raise
        writer = writer_type(
            body, model_name, self._model.tokenizer, request.prompt_token_ids or ()
        )
        return Answer(self._engine, request, writer, stream=body.stream)

    def _served_name(self, name: str | None) -> str:
        if name and name not in self._model_names:
            served = ", ".join(map(repr, self._model_names))
            raise ModelNotFoundError(
                f"The model {name[:200]!r} does not exist. This server has {served}.", "model"
            )
        return name or self._model_names[0]

    def _describe_model(self, name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "ropeway",
            "max_model_len": self._model.max_model_len,
        }
