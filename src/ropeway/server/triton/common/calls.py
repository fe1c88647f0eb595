"""What both transports do alike: await one response, control models, and report errors."""

import asyncio
from functools import partial

from ropeway.core.errors import RopewayError
from ropeway.server.access import Caller
from ropeway.server.triton.common.access import submit_as
from ropeway.tensor_models.errors import UnsupportedRequestError, code_of
from ropeway.tensor_models.model import Model
from ropeway.tensor_models.repository import Repository
from ropeway.tensor_models.request import Request, Response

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
    return _STATUSES.get(code_of(error), ("UNKNOWN", 400))


def message_of(error: RopewayError | None) -> str:
    """An error may quote a name from the request, which can be as long as the request."""
    return str(error)[:_MAX_ERROR_CHARACTERS].encode(errors="replace").decode()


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
