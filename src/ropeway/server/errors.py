"""What an error means over HTTP, before a dialect words it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from starlette.exceptions import HTTPException

from ropeway.core.errors import (
    AdmissionTimeoutError,
    BackpressureError,
    ContextLengthError,
    EngineClosedError,
    InvalidRequestError,
    ModelLoadError,
    RopewayError,
)
from ropeway.server.access import AuthenticationError
from ropeway.server.http.request_body import BodyTooLargeError, UnknownEncodingError
from ropeway.serving.errors import ModelNotFoundError
from ropeway.storage.errors import StorageError


class ResponseNotFoundError(InvalidRequestError):
    """No response with this id is stored for the caller."""


class PreviousResponseNotFoundError(InvalidRequestError):
    """A request continues a response that is not stored for the caller."""


# The first match wins, so subclasses come first.
_STATUS_AND_CODE: list[tuple[type[Exception], int, str | None]] = [
    (ContextLengthError, 400, "context_length_exceeded"),
    (ModelNotFoundError, 404, "model_not_found"),
    (ResponseNotFoundError, 404, None),
    (PreviousResponseNotFoundError, 400, "previous_response_not_found"),
    (BodyTooLargeError, 413, None),
    (UnknownEncodingError, 415, None),
    (InvalidRequestError, 400, None),
    (AuthenticationError, 401, "invalid_api_key"),
    (BackpressureError, 429, "queue_full"),
    (AdmissionTimeoutError, 503, "admission_timeout"),
    (EngineClosedError, 503, "shutting_down"),
    (StorageError, 503, "storage_unavailable"),
    (ModelLoadError, 500, "model_load_failed"),
    (Exception, 500, None),
]


def status_and_code(error: Exception) -> tuple[int, str | None]:
    if isinstance(error, HTTPException):
        return error.status_code, None
    return next(row[1:] for row in _STATUS_AND_CODE if isinstance(error, row[0]))


def public_message(error: Exception) -> str:
    if isinstance(error, HTTPException):
        return error.detail
    if isinstance(error, RopewayError):
        return str(error)
    return "The server failed unexpectedly. Its log has the details."


def error_headers(error: Exception) -> Mapping[str, str] | None:
    if status_and_code(error)[0] in (429, 503):
        return {"Retry-After": "1"}
    if isinstance(error, AuthenticationError):
        return {"WWW-Authenticate": "Bearer"}
    return error.headers if isinstance(error, HTTPException) else None


@contextmanager
def fields_named(**wire_names: str) -> Iterator[None]:
    """Makes errors name a field as the client spelled it, and not as the engine does."""
    try:
        yield
    except InvalidRequestError as error:
        if error.field in wire_names:
            error.args = (str(error).replace(error.field, wire_names[error.field], 1),)
            error.field = wire_names[error.field]
        raise
