"""The size of a request, on either transport, before and after decompression."""

import zlib

from ropeway.core.errors import InvalidRequestError

MAX_REQUEST_BYTES = 64 << 20
TOO_LARGE = f"the request is larger than {MAX_REQUEST_BYTES >> 20} MiB"
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


def check_size(size_bytes: int) -> None:
    if size_bytes > MAX_REQUEST_BYTES:
        raise InvalidRequestError(TOO_LARGE)


def decompressed(data: bytes) -> bytes:
    try:
        data = zlib.decompressobj(_GZIP_OR_ZLIB).decompress(data, MAX_REQUEST_BYTES + 1)
    except zlib.error as error:
        raise InvalidRequestError(f"the request is not gzip or deflate data: {error}") from None
    check_size(len(data))
    return data
