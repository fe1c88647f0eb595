"""Ropeway's errors, as Ollama's clients expect them."""

from ropeway.server.errors import public_message


def error_body(error: Exception) -> dict[str, str]:
    return {"error": public_message(error)}
