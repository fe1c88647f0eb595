"""Ropeway's errors, as OpenAI's clients expect them."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from ropeway.core.errors import (
    AdmissionTimeoutError,
    BackpressureError,
    ContextLengthError,
    EngineClosedError,
    InvalidRequestError,
    RopewayError,
)
from ropeway.server.json_io import json_response


class ModelNotFoundError(InvalidRequestError):
    """The request names a model that this server does not serve."""


# The first match wins, so subclasses come first.
_STATUS_AND_CODE: list[tuple[type[Exception], int, str | None]] = [
    (ContextLengthError, 400, "context_length_exceeded"),
    (ModelNotFoundError, 404, "model_not_found"),
    (InvalidRequestError, 400, None),
    (BackpressureError, 429, "queue_full"),
    (AdmissionTimeoutError, 503, "admission_timeout"),
    (EngineClosedError, 503, "shutting_down"),
    (Exception, 500, None),
]


def error_status(error: Exception) -> int:
    return _status_and_code(error)[0]


def error_body(error: Exception) -> dict[str, Any]:
    status, code = _status_and_code(error)
    if isinstance(error, HTTPException):
        message = error.detail
    elif isinstance(error, RopewayError):
        message = str(error)
    else:
        message = "The server failed unexpectedly. Its log has the details."
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {
        "error": {
            "message": message,
            "type": "rate_limit_error" if status == 429 else kind,
            "param": error.field if isinstance(error, InvalidRequestError) else None,
            "code": code,
        }
    }


def error_response(error: Exception) -> Response:
    status = error_status(error)
    headers = error.headers if isinstance(error, HTTPException) else None
    if status in (429, 503):
        headers = {"Retry-After": "1"}
    return json_response(error_body(error), status, headers)


def _status_and_code(error: Exception) -> tuple[int, str | None]:
    if isinstance(error, HTTPException):
        return error.status_code, None
    return next(row[1:] for row in _STATUS_AND_CODE if isinstance(error, row[0]))
