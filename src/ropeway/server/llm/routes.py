"""What all dialects' routes share: reading the body, finding its model and running a handler."""

import asyncio
from contextlib import ExitStack
from typing import Any
from weakref import WeakSet

import orjson
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ropeway.core.errors import refusal
from ropeway.core.request import GenerationRequest
from ropeway.engine.backend import Backend
from ropeway.engine.pipeline import RequestPipeline
from ropeway.engine.scheduling.base import TurnedAwayError
from ropeway.server.access import ANYONE, Caller, caller_of
from ropeway.server.http.described import DescribedRoute
from ropeway.server.http.json_io import (
    MAX_BODY_BYTES,
    check_body,
    large_json_response,
    may_have_too_many_parts,
    parse_body,
)
from ropeway.server.http.offload import LARGE_BYTES, Offload
from ropeway.server.http.request_body import read_body
from ropeway.server.http.request_budget import Lease, RequestBudget
from ropeway.server.llm.answer import Answer, Exchange
from ropeway.server.llm.body_size import MAX_BYTES_WITH_IMAGES, check_text, check_unparsed
from ropeway.server.llm.dialect import import_handler
from ropeway.server.llm.dialects import DIALECTS
from ropeway.server.llm.leases import Demand, lease_for, model_name
from ropeway.server.monitoring.request_log import note_submitted
from ropeway.serving.registry import ModelRegistry
from ropeway.serving.served_model import ServedModel

_Json = dict[str, Any]
_Prepared = Response | tuple[Backend, Exchange]

MAX_LOGPROBS_IN_ALL = 4_000_000  # They are all in memory until the answer has been sent.

# A long prompt, a grammar or a read from disk would hold up the event loop. A short body of only
# these fields has none of them, and takes less time than the way to a thread and back.
_QUICK_BODY_BYTES = 4096
_QUICK_FIELDS = {
    *("model", "prompt", "messages", "system", "stream", "stream_options", "priority"),
    *("max_tokens", "max_completion_tokens", "stop", "ignore_eos", "logprobs"),
    *("temperature", "top_p", "top_k", "seed"),
}

_GENERATING = {
    path: post.handler for each in DIALECTS[::-1] for path, post in each.generating.items()
}
_READING = {path: post.handler for each in DIALECTS for path, post in each.reading.items()}
GENERATING_PATHS = tuple(_GENERATING)


def prepare_exchange(
    model: ServedModel, path: str, fields: _Json, caller: Caller = ANYONE
) -> Exchange:
    """Translates a body for one of `GENERATING_PATHS`. Raises `InvalidRequestError`."""
    exchange: Exchange = import_handler(_GENERATING[path])(model, fields, caller)
    if (count := sum(map(_most_logprobs, exchange.requests))) > MAX_LOGPROBS_IN_ALL:
        raise refusal(
            "prompt_logprobs" if exchange.requests[0].logprobs is None else "logprobs",
            f"asks for up to {count:,} values, and the most is {MAX_LOGPROBS_IN_ALL:,}. Lower "
            "`max_tokens`, `n` or the number of alternatives",
        )
    return exchange


def model_routes(registry: ModelRegistry) -> list[Route]:
    offload = Offload("prompts")

    def pinned(fields: _Json) -> ServedModel:
        return registry.served(registry.find(model_name(fields)))

    def max_body_bytes() -> int:
        """Of several models, only the body says which one it is for."""
        is_for_text = registry.pinned and not registry.pinned.pipeline.model.image_processor
        return MAX_BODY_BYTES if is_for_text else MAX_BYTES_WITH_IMAGES

    def post(path: str) -> Route:
        dialect = next(each for each in DIALECTS if path in {*each.generating, *each.reading})
        # A model's first request of each kind may import modules and compile the chat template.
        warm = {is_chat: WeakSet[RequestPipeline]() for is_chat in (False, True)}

        def respond(request: Request, fields: _Json, model: ServedModel) -> _Prepared:
            caller = caller_of(request.scope)
            if path in _READING:
                return large_json_response(import_handler(_READING[path])(model, fields, caller))
            try:
                return model.backend, prepare_exchange(model, path, fields, caller)
            except TurnedAwayError as error:
                note_submitted(request.scope, error.request_id)
                raise

        async def endpoint(request: Request) -> Response:
            with Lease(RequestBudget.of_this_loop()) as lease, ExitStack() as held:
                headers = dict(request.scope["headers"])
                body = await read_body(request.receive, headers, max_body_bytes(), lease)
                respond_to = respond_to_short if len(body) <= _QUICK_BODY_BYTES else respond_to_long
                prepared = await respond_to(request, body, held)
                if isinstance(prepared, Response):
                    return prepared
                images = [image for each in prepared[1].requests for image in each.images]
                if images:  # Unlike its text, these stay in memory until the request ends.
                    lease.release()
                    kept = held.enter_context(Lease(RequestBudget.of_this_loop()))
                    kept.resize(sum(len(image.file) for image in images))
                return Answer(*prepared, held.pop_all())

        async def respond_to_short(request: Request, body: bytes, held: ExitStack) -> _Prepared:
            fields = parse_body(body)
            if dialect.intercept and (early := await dialect.intercept(request, registry, fields)):
                return early
            if registry.pinned:
                model = pinned(fields)
            else:
                demand = Demand.of(fields, dialect)
                model = held.enter_context(await lease_for(request, registry, demand))
            warm_pipelines = warm[fields.get("messages") is not None]
            is_quick = fields.keys() <= _QUICK_FIELDS and not _may_decode_images(model, fields)
            if is_quick and model.pipeline in warm_pipelines:
                return respond(request, fields, model)
            response = await asyncio.to_thread(respond, request, fields, model)
            warm_pipelines.add(model.pipeline)
            return response

        async def respond_to_long(request: Request, body: bytes, held: ExitStack) -> _Prepared:
            """No request waits in its parsed form, which is far larger: it is parsed again."""
            size, model = len(body), None
            if size > LARGE_BYTES:
                await asyncio.to_thread(check_unparsed, body)
                if await asyncio.to_thread(may_have_too_many_parts, body):
                    await offload.convert(size, check_body, body)

            def parse() -> _Json:
                check_text(fields := parse_body(body), size)
                return fields

            if not registry.pinned:
                demand = await offload.in_thread(size, lambda: Demand.of(parse(), dialect))
                model = held.enter_context(await lease_for(request, registry, demand))

            def parse_and_respond() -> _Prepared:
                fields = parse()
                return respond(request, fields, model or pinned(fields))

            return await offload.in_thread(size, parse_and_respond)

        summary, _, bodies, media_types = {**dialect.generating, **dialect.reading}[path]
        bodies = [f"llm.{name}" for name in bodies]
        return DescribedRoute(
            path, endpoint, summary, methods=["POST"], bodies=bodies, media_types=media_types
        )

    others = (route for dialect in DIALECTS for route in dialect.other_routes(registry))
    return [*map(post, _GENERATING | _READING), *others]


def _may_decode_images(model: ServedModel, fields: _Json) -> bool:
    """A few bytes can hold millions of pixels. Every form of image has that word in it."""
    return model.pipeline.model.image_processor is not None and b"image" in orjson.dumps(fields)


def _most_logprobs(request: GenerationRequest) -> int:
    positions_and_alternatives = (
        (request.max_tokens or 0, request.logprobs),
        (len(request.prompt_token_ids or ()), request.prompt_logprobs),
    )
    return request.n * sum(p * (1 + a) for p, a in positions_and_alternatives if a is not None)
