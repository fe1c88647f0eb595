"""What both transports do alike: submit requests, control models, and report errors."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ropeway.core.errors import RopewayError
from ropeway.core.sequence import SequenceId, UnknownSequenceError
from ropeway.server.access import AuthenticationError, Caller
from ropeway.tensor_models.errors import UnsupportedRequestError, code_of
from ropeway.tensor_models.model import Model
from ropeway.tensor_models.repository import Repository
from ropeway.tensor_models.request import WIRE_PRIORITIES, Request, Response, class_of

_MAX_ERROR_CHARACTERS = 10_000

_STATUSES = {
    "ALREADY_EXISTS": ("ALREADY_EXISTS", 400),
    "CANCELLED": ("CANCELLED", 400),
    "INTERNAL": ("INTERNAL", 500),
    "INVALID_ARG": ("INVALID_ARGUMENT", 400),
    "NOT_FOUND": ("NOT_FOUND", 404),
    "UNAVAILABLE": ("UNAVAILABLE", 503),
    "UNSUPPORTED": ("UNIMPLEMENTED", 501),
}


def statuses_of(error: RopewayError) -> tuple[str, int]:
    """The name of its gRPC status, and its HTTP status."""
    if isinstance(error, AuthenticationError):
        return "UNAUTHENTICATED", 401
    return _STATUSES.get(code_of(error), ("UNKNOWN", 400))


def message_of(error: RopewayError | None) -> str:
    """An error may quote a name from the request, which can be as long as the request."""
    return str(error)[:_MAX_ERROR_CHARACTERS].encode(errors="replace").decode()


def submit_as(caller: Caller, repository: Repository, model: Model, request: Request) -> None:
    """Submit a request, held to what its key may do: its own sequences, and no higher priority."""
    own_id = request.sequence_id
    if caller.id is not None:
        if caller.is_revoked:  # Since its stream was opened.
            raise AuthenticationError("The API key is no longer valid.")
        request.caller = caller.id
        if class_of(request.priority) > caller.highest_priority:
            request.priority = WIRE_PRIORITIES[caller.highest_priority]
        if own_id and repository.shows_private_ids:
            # Changed here at the edge, and not merely filed under its key, because models keep
            # state by the id that they are shown, and pass it on to other models.
            request.sequence_id = repository.private_ids(caller.id, caller.secret).private(own_id)
            request.respond = partial(_respond, request.respond, own_id)
    try:
        repository.submit(model, request)
    except UnknownSequenceError as error:
        if request.sequence_id == own_id:
            raise
        raise error.naming(own_id) from None


def _respond(respond: Callable[[Response], None], own_id: SequenceId, response: Response) -> None:
    if isinstance(response.error, UnknownSequenceError):
        response = replace(response, error=response.error.naming(own_id))
    respond(response)


async def only_response(
    caller: Caller, repository: Repository, model: Model, request: Request
) -> Response:
    """Submit a request, and raise if it fails. To cancel the task is to cancel the request."""
    if model.decoupled and not model.can_answer_once:
        raise UnsupportedRequestError(
            "this call doesn't support models with decoupled transaction policy; use a gRPC "
            "stream or generate_stream"
        )
    answer: asyncio.Future[Response] = asyncio.get_running_loop().create_future()
    request.respond = partial(_settle, answer)
    request.streams = False
    submit_as(caller, repository, model, request)
    try:
        response = await answer
    finally:
        model.cancel(request)
    if response.error:
        raise response.error.with_traceback(None)  # One error may be shared by a whole batch.
    return response


def _settle(answer: asyncio.Future[Response], response: Response) -> None:
    if not answer.done():
        answer.set_result(response)


async def control(repository: Repository, action: str, name: str, given: dict[str, object]) -> None:
    """Load or unload a model."""
    config = given.pop("config", None) if action == "load" else None
    with_steps = given.pop("unload_dependents", False) if action == "unload" else False
    if given or not isinstance(config, str | None):
        unknown = ", ".join(given) or "config, unless it is a string"
        raise UnsupportedRequestError(f"unsupported {action} parameter: {unknown}")
    # A client that stops waiting must not leave a model half loaded.
    work = (
        repository.load(name, config)
        if action == "load"
        else repository.unload(name, bool(with_steps))
    )
    await asyncio.shield(work)
