"""Ropeway's errors, as Anthropic's clients expect them."""

from typing import Any

from ropeway.core.errors import ContextLengthError
from ropeway.server.errors import public_message, status_and_code

_TYPE_OF_STATUS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: Exception) -> dict[str, Any]:
    message = public_message(error)
    if isinstance(error, ContextLengthError):  # Agents read both numbers out of this phrase.
        longest_prompt = error.max_model_len - 1
        message = f"prompt is too long: {error.prompt_tokens} tokens > {longest_prompt} maximum"
    kind = _TYPE_OF_STATUS.get(status_and_code(error)[0], "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}
