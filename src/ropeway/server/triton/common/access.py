"""Holds a request to what its API key may do: its own sequences, and no higher priority."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ropeway.core.errors import RopewayError
from ropeway.core.sequence import SequenceId, UnknownSequenceError
from ropeway.server.access import Caller
from ropeway.tensor_models.model import Model
from ropeway.tensor_models.persistence.private_ids import PrivateIds
from ropeway.tensor_models.repository import Repository
from ropeway.tensor_models.request import WIRE_PRIORITIES, Request, Response, class_of


def submit_as(caller: Caller, repository: Repository, model: Model, request: Request) -> None:
    if caller.id is not None:
        request.caller = caller.id
        if class_of(request.priority) > caller.highest_priority:
            request.priority = WIRE_PRIORITIES[caller.highest_priority]
        if request.sequence_id and len(repository.private_ids) > 1:
            _submit_privately(repository.private_ids[caller.id], repository, model, request)
            return
    repository.submit(model, request)


def _submit_privately(
    ids: PrivateIds, repository: Repository, model: Model, request: Request
) -> None:
    """The id is changed here at the edge, and not merely filed under its key, because models keep
    state by the id that they are shown, and pass it on to other models.
    """
    own_id = request.sequence_id
    request.sequence_id = ids.private(own_id)
    request.respond = partial(_respond, request.respond, own_id)
    try:
        repository.submit(model, request)
    except UnknownSequenceError as error:
        raise _naming(own_id, error) from None


def _respond(respond: Callable[[Response], None], own_id: SequenceId, response: Response) -> None:
    if isinstance(response.error, UnknownSequenceError):
        response = replace(response, error=_naming(own_id, response.error))
    respond(response)


def _naming(own_id: SequenceId, error: UnknownSequenceError) -> RopewayError:
    return UnknownSequenceError(own_id, error.model_name)
