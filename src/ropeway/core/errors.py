"""The typed errors that a request, or loading a model, can end in."""


class RopewayError(Exception):
    """Base of every error that Ropeway raises on purpose."""


class ModelLoadError(RopewayError):
    """A model is missing, damaged, unsupported or too large for this machine."""


class InvalidRequestError(RopewayError, ValueError):
    """A request can never succeed as written. `field` names the part at fault."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ContextLengthError(InvalidRequestError):
    """The prompt leaves no room in the model's context."""

    def __init__(
        self,
        prompt_tokens: int,
        max_model_len: int,
        field: str = "prompt",
        *,
        at_least: bool = False,
    ) -> None:
        size = f"at least {prompt_tokens}" if at_least else prompt_tokens
        super().__init__(
            f"This model's maximum context length is {max_model_len} tokens, prompt and output "
            f"together, but the prompt alone has {size} tokens.",
            field,
        )
        self.prompt_tokens = prompt_tokens
        self.max_model_len = max_model_len
        self.at_least = at_least


class BackpressureError(RopewayError):
    """The queue was full, and this was its least urgent, newest request."""


class AdmissionTimeoutError(RopewayError):
    """The request waited in the queue for longer than it may."""


class RequestAbortedError(RopewayError):
    """The caller aborted the request."""


class EngineClosedError(RopewayError):
    """The engine was closed before the request could end."""


class ExecutionError(RopewayError):
    """The model failed while running the request. `__cause__` has its exception."""

    @classmethod
    def caused_by(cls, cause: BaseException, summary: str = "The model failed") -> "ExecutionError":
        error = cls(f"{summary}: {type(cause).__name__}: {cause}")
        error.__cause__ = cause
        return error


def refusal(field: str, problem: str) -> InvalidRequestError:
    """The error for a field at fault. `problem` completes a sentence that names it."""
    return InvalidRequestError(f"`{field}` {problem}.", field)
