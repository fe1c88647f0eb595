"""Holds a request to what its API key may do: its own sequences, and no higher priority."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from hashlib import sha256

from ropeway.core.errors import RopewayError
from ropeway.sequences.errors import UnknownSequenceError
from ropeway.sequences.model import MAX_SEQUENCE_ID_CHARACTERS, Model
from ropeway.sequences.repository import Repository
from ropeway.sequences.request import WIRE_PRIORITIES, Request, Response, SequenceId, class_of
from ropeway.server.access import Caller

# An id that fits a signed CORRID, of 32 or 64 bits, still does when it has been scrambled.
_ALL_BUT_SIGN_BITS = 0x7FFFFFFF_7FFFFFFF


def submit_as(caller: Caller, repository: Repository, model: Model, request: Request) -> None:
    if caller.id is not None:
        request.caller = caller.id
        if class_of(request.priority) > caller.highest_priority:
            request.priority = WIRE_PRIORITIES[caller.highest_priority]
        if request.sequence_id and repository.has_several_callers:
            _submit_privately(caller, repository, model, request)
            return
    repository.submit(model, request)


def _submit_privately(
    caller: Caller, repository: Repository, model: Model, request: Request
) -> None:
    """The id is changed here at the edge, and not merely filed under its key, because models keep
    state by the id that they are shown, and pass it on to other models.
    """
    own_id = request.sequence_id
    request.sequence_id = _private_id(caller.secret, own_id)
    request.respond = partial(_respond, request.respond, own_id)
    try:
        repository.submit(model, request)
    except UnknownSequenceError as error:
        raise _naming(own_id, error) from None


@lru_cache(maxsize=1024)
def _mask(secret: bytes) -> int:
    return int.from_bytes(sha256(b"integer" + secret).digest()[:8]) & _ALL_BUT_SIGN_BITS


def _private_id(secret: bytes, own_id: SequenceId) -> SequenceId:
    if isinstance(own_id, int):
        return (own_id ^ _mask(secret)) or own_id  # 0 means no sequence, so it trades places.
    if len(own_id) > MAX_SEQUENCE_ID_CHARACTERS:
        return own_id  # To be refused.
    tag = sha256(b"string" + secret + own_id.encode()).hexdigest()[:24]
    return f"{tag}:{own_id}"[:MAX_SEQUENCE_ID_CHARACTERS]


def _respond(respond: Callable[[Response], None], own_id: SequenceId, response: Response) -> None:
    if isinstance(response.error, UnknownSequenceError):
        response = replace(response, error=_naming(own_id, response.error))
    respond(response)


def _naming(own_id: SequenceId, error: UnknownSequenceError) -> RopewayError:
    return UnknownSequenceError(own_id, error.model_name)
