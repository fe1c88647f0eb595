"""Reads, bounds and decompresses a request's body, for every route and for gRPC's messages."""

import asyncio
import zlib
from collections.abc import Mapping
from io import BytesIO

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from ropeway.core.errors import BackpressureError, InvalidRequestError
from ropeway.server.http.request_budget import Lease

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_STEP_BYTES = 128 << 10  # About a millisecond of decompressing.


class BodyTooLargeError(InvalidRequestError):
    def __init__(self, max_bytes: int, qualifier: str = "") -> None:
        super().__init__(f"The request body is larger than {max_bytes >> 20} MiB{qualifier}.")


class UnknownEncodingError(InvalidRequestError):
    """The body's `Content-Encoding` is not one that can be read."""


async def read_body(
    receive: Receive, headers: Mapping[bytes, bytes], max_bytes: int, lease: Lease
) -> bytes:
    """The decompressed body, which `lease` then covers. Also raises `ClientDisconnect`."""
    if int(headers.get(b"content-length", 0)) > max_bytes:
        raise BodyTooLargeError(max_bytes)
    encoding = headers.get(b"content-encoding", b"identity").lower()
    if encoding not in (b"identity", b"gzip", b"x-gzip", b"deflate"):
        name = encoding[:40].decode("latin-1")
        raise UnknownEncodingError(f"Content-Encoding must be gzip or deflate, not {name!r}")
    body, has_more = await _next_piece(receive)
    if has_more:
        body = await _read_rest(receive, body, max_bytes, lease)
    if len(body) > max_bytes:
        raise BodyTooLargeError(max_bytes)
    lease.resize(len(body))
    return body if encoding == b"identity" else await decompress(body, max_bytes, lease)


async def decompress(data: bytes, max_bytes: int, lease: Lease) -> bytes:
    """Inflates gzip or deflate data, which `lease` covers, a step in each turn of the loop."""
    decompressor, output, read_bytes = zlib.decompressobj(_GZIP_OR_ZLIB), BytesIO(), 0
    while True:
        step = data[read_bytes : read_bytes + _STEP_BYTES]
        try:
            piece = decompressor.decompress(step, _STEP_BYTES)
        except zlib.error as error:
            raise InvalidRequestError(f"The request is not gzip or deflate data: {error}") from None
        read_bytes += len(step) - len(decompressor.unconsumed_tail)
        if output.tell() + len(piece) > max_bytes:
            raise BodyTooLargeError(max_bytes)
        lease.resize(lease.size_bytes + len(piece))
        output.write(piece)
        if decompressor.eof or not (step or piece):
            break
        await asyncio.sleep(0)
    if not decompressor.eof or decompressor.unused_data or read_bytes < len(data):
        raise InvalidRequestError("The compressed request is cut short, or has data after its end.")
    lease.resize(lease.size_bytes - len(data))
    return output.getvalue()


async def _next_piece(receive: Receive) -> tuple[bytes, bool]:
    message = await receive()
    if message["type"] != "http.request":
        raise ClientDisconnect
    return message.get("body", b""), message.get("more_body", False)


async def _read_rest(receive: Receive, piece: bytes, max_bytes: int, lease: Lease) -> bytes:
    body, has_more = BytesIO(), True
    eviction: BackpressureError | None = None

    def evict(error: BackpressureError) -> None:
        nonlocal eviction
        eviction = error
        waiting.reschedule(0)

    try:
        async with asyncio.timeout(None) as waiting:
            while eviction is None:
                if body.tell() + len(piece) > max_bytes:
                    raise BodyTooLargeError(max_bytes)
                lease.resize(body.tell() + len(piece), evict if has_more else None)
                body.write(piece)
                if not has_more:
                    return body.getvalue()
                piece, has_more = await _next_piece(receive)
    except TimeoutError:
        if eviction is None:
            raise
    finally:
        body.close()  # An error's traceback would keep its bytes.
    raise eviction
