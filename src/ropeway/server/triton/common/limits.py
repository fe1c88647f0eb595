"""How much a client may send, or leave unread, on either transport."""

from ropeway.core.errors import InvalidRequestError

MAX_REQUEST_BYTES = 64 << 20
MAX_UNREAD_BYTES = 256 << 20
TOO_MUCH_UNREAD = f"the client has left more than {MAX_UNREAD_BYTES >> 20} MiB of responses unread"
MAX_PARTS = 10_000
"""Of a request's tensors, their axes and its parameters, which the event loop goes through."""
MAX_HEALTH_CHECK_BYTES = 1024
"""Health checks need no key, so they must not let a stranger fill the memory."""


def check_parts(count: int) -> None:
    if count > MAX_PARTS:
        raise InvalidRequestError(
            f"the request has more than {MAX_PARTS} tensors, axes and parameters in all"
        )
