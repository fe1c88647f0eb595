"""How much a client may send, or leave unread, on either transport."""

import zlib

from ropeway.core.errors import InvalidRequestError

MAX_REQUEST_BYTES = 64 << 20
TOO_LARGE = f"the request is larger than {MAX_REQUEST_BYTES >> 20} MiB"
MAX_UNREAD_BYTES = 256 << 20
TOO_MUCH_UNREAD = f"the client has left more than {MAX_UNREAD_BYTES >> 20} MiB of responses unread"
MAX_PARTIAL_BYTES = 1 << 30
"""Of the messages that one gRPC connection has begun and not finished."""
MAX_HEALTH_CHECK_BYTES = 1024
"""Health checks need no key, so they must not let a stranger fill the memory."""
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


def check_size(size_bytes: int) -> None:
    if size_bytes > MAX_REQUEST_BYTES:
        raise InvalidRequestError(TOO_LARGE)


def decompressed(data: bytes) -> bytes:
    decompressor = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        data = decompressor.decompress(data, MAX_REQUEST_BYTES + 1)
    except zlib.error as error:
        raise InvalidRequestError(f"the request is not gzip or deflate data: {error}") from None
    check_size(len(data))
    if not decompressor.eof or decompressor.unused_data:
        raise InvalidRequestError("the compressed request is cut short, or has data after its end")
    return data
