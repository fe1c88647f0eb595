"""Ropeway's errors, as OpenAI's clients expect them."""

from typing import Any

from ropeway.core.errors import ContextLengthError, InvalidRequestError
from ropeway.server.errors import public_message, status_and_code


def error_body(error: Exception) -> dict[str, Any]:
    status, code = status_and_code(error)
    kind = "invalid_request_error" if status < 500 else "server_error"
    message = _overflow(error) if isinstance(error, ContextLengthError) else public_message(error)
    return {
        "error": {
            "message": message,
            "type": "rate_limit_error" if status == 429 else kind,
            "param": error.field if isinstance(error, InvalidRequestError) else None,
            "code": code,
        }
    }


def _overflow(error: ContextLengthError) -> str:
    """Agents match on these phrases to know that they must shorten their history."""
    size = f"{'at least ' * error.at_least}{error.prompt_tokens} tokens"
    limit = f"This model's maximum context length is {error.max_model_len} tokens"
    if error.field == "input":
        return f"Your input exceeds the context window of this model. {limit}, and it has {size}."
    if error.field == "messages":
        return (
            f"{limit}. However, your messages resulted in {size}. "
            "Please reduce the length of the messages."
        )
    return f"{limit}, however you requested {size}. Please reduce your prompt."
