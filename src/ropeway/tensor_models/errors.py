"""Errors that only tensor models end in. Clients match on Triton's phrases, so we keep them."""

from ropeway.core.errors import (
    AdmissionTimeoutError,
    BackpressureError,
    EngineClosedError,
    ExecutionError,
    InvalidRequestError,
    ModelLoadError,
    RequestAbortedError,
    RopewayError,
)
from ropeway.storage.errors import StorageError


class UnknownModelError(RopewayError):
    """No model of this name and version is ready."""


class UnsupportedRequestError(InvalidRequestError):
    """The request is well formed, but asks for something that is not on offer."""


class MissingSequenceIdError(InvalidRequestError):
    def __init__(self, model_name: str) -> None:
        super().__init__(
            f"inference request to model '{model_name}' must specify a non-zero or non-empty "
            "correlation ID",
            "sequence_id",
        )


class ReportedError(ExecutionError):
    """A Python model answered with a `TritonError`, whose code the client gets."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message.encode(errors="replace").decode())  # Both wires need UTF-8.
        self.code = code


class ModelControlError(RopewayError):
    """Loading and unloading were not turned on."""


def reworded(error: RopewayError, message: str) -> RopewayError:
    """A copy, of the same type and fields. The original may be another request's error too."""
    copy = type(error).__new__(type(error), message)
    vars(copy).update(vars(error))
    return copy


def cancelled_error() -> RequestAbortedError:
    return RequestAbortedError("Request was cancelled")


_CODES: dict[type, str] = {
    AdmissionTimeoutError: "UNAVAILABLE",
    BackpressureError: "UNAVAILABLE",
    EngineClosedError: "UNAVAILABLE",
    InvalidRequestError: "INVALID_ARG",
    ModelControlError: "UNAVAILABLE",
    ModelLoadError: "INVALID_ARG",
    RequestAbortedError: "CANCELLED",
    StorageError: "UNAVAILABLE",
    UnknownModelError: "NOT_FOUND",
    UnsupportedRequestError: "UNSUPPORTED",
}


def code_of(error: RopewayError) -> str:
    """The name of the `TritonError` code that stands for an error."""
    if isinstance(error, ReportedError):
        return error.code
    return next((_CODES[kind] for kind in type(error).__mro__ if kind in _CODES), "INTERNAL")
