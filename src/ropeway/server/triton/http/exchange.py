"""Reading and answering HTTP requests directly in ASGI, which costs the least per request."""

import asyncio
import codecs
import re
import zlib
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Generic, TypeVar

import orjson
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ropeway.core.errors import BackpressureError, InvalidRequestError, RopewayError
from ropeway.server.access import caller_of
from ropeway.server.http.offload import SMALL_BYTES, Offload, compress
from ropeway.server.http.request_body import read_body
from ropeway.server.http.request_budget import Lease, RequestBudget
from ropeway.server.triton.common import limits
from ropeway.server.triton.common.calls import message_of, statuses_of
from ropeway.tensor_models.request import Request, Response
from ropeway.tensor_models.signature import count_strings

JSON_TYPE = (b"content-type", b"application/json")
# Most requests are answered sooner, and never pay for a task that watches their connection.
WATCH_AFTER_S = 0.05
JSON_BYTES_PER_BYTE = 4  # Roughly: an FP32 takes up to twenty characters.
_RESPONSE_OVERHEAD_BYTES = 500
_MIN_COMPRESSED_BYTES = 1024
_ACCEPTED = re.compile(rb"\b(gzip|deflate)\b(?: *; *q=([01](?:\.\d{0,3})?))?")

_Tag = TypeVar("_Tag")


class Exchange:
    """One request and its response."""

    __slots__ = (
        "_receive", "_watcher", "caller", "headers", "lease", "left", "name", "offload",
        "scope", "send", "version",
    )  # fmt: skip

    def __init__(self, scope: Scope, receive: Receive, send: Send, offload: Offload) -> None:
        self.scope = scope
        self.offload = offload
        self.lease = Lease(RequestBudget.of_this_loop())
        """Covers the body. Release it once that is decoded: a model bounds its own queue."""
        self._receive = receive
        self._watcher: asyncio.Task[None] | asyncio.TimerHandle | None = None
        self.send = send
        self.left = False
        self.caller = caller_of(scope)
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        in_path = scope.get("path_params", {})
        self.name: str = in_path.get("name", "")
        """Of the model, or the region, in the path."""
        self.version: str = in_path.get("version", "")

    def body(self, max_bytes: int = 0) -> Awaitable[bytes]:
        max_bytes = max_bytes or limits.MAX_REQUEST_BYTES
        return read_body(self._receive, self.headers, max_bytes, self.lease)

    async def count_strings(self, request: Request) -> None:
        size_bytes = sum(len(t[2]) for t in request.inputs.values() if t[0] == "BYTES")
        if size_bytes > SMALL_BYTES:
            await self.offload.in_thread(size_bytes, count_strings, request)

    async def encode(self, data_bytes: int, write: Callable[..., bytes], *arguments: Any) -> bytes:
        """Calls `write`, which makes JSON of tensors that hold so many bytes."""
        json_bytes = data_bytes * JSON_BYTES_PER_BYTE
        if json_bytes <= SMALL_BYTES:
            return write(*arguments)
        with self.lease:
            self.lease.charge(data_bytes)
            return await self.offload.convert(json_bytes, write, *arguments)

    async def reply(
        self, status: int, body: bytes = b"", headers: Iterable[tuple[bytes, bytes]] = (JSON_TYPE,)
    ) -> None:
        headers = [*headers, (b"content-length", b"%d" % len(body))]
        await self.send({"type": "http.response.start", "status": status, "headers": headers})
        await self.send({"type": "http.response.body", "body": body})

    async def reply_compressed(self, body: bytes, headers: Iterable[tuple[bytes, bytes]]) -> None:
        """`reply`, in the coding that the client likes best, if any."""
        if coding := response_coding(self.headers.get(b"accept-encoding"), len(body)):
            body = await self.offload.call(len(body), compress, body, coding, zlib.Z_BEST_SPEED)
            headers = *headers, (b"content-encoding", coding), (b"vary", b"accept-encoding")
        await self.reply(200, body, headers)

    def cancel_if_client_leaves(self) -> None:
        """Call once the body has been read."""
        loop = asyncio.get_running_loop()
        self._watcher = loop.call_later(WATCH_AFTER_S, self._watch, asyncio.current_task())

    def _watch(self, task: Any) -> None:
        async def watch() -> None:
            await self._receive()
            self.left = True
            task.cancel()

        self._watcher = asyncio.create_task(watch())

    def stop_watching(self) -> None:
        if self._watcher:
            self._watcher.cancel()


class Endpoint:
    """An ASGI application that reports a handler's errors as Triton does."""

    def __init__(self, handle: Callable[[Exchange], Awaitable[None]], offload: Offload) -> None:
        self._handle = handle
        self._offload = offload

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send, self._offload)
        try:
            with exchange.lease:
                await self._handle(exchange)
        except RopewayError as error:
            await exchange.reply(statuses_of(error)[1], error_json(error))
        except ClientDisconnect:
            pass
        except asyncio.CancelledError:
            if not exchange.left:
                raise
        finally:
            exchange.stop_watching()


class UnreadResponses(Generic[_Tag]):
    """A queue of responses, each with a tag. It calls `cancel` if the client falls far behind."""

    def __init__(self, cancel: Callable[[], None]) -> None:
        self._cancel = cancel
        self._queue = asyncio.Queue[tuple[_Tag, Response, int]]()
        self._unread_bytes = 0
        self._is_cut_off = False

    @property
    def is_spent(self) -> bool:
        """Whether the error that cut the client off has been taken, so that nothing will follow."""
        return self._is_cut_off and self._queue.empty()

    def put(self, tag: _Tag, response: Response) -> None:
        if self._is_cut_off:
            return
        if self._unread_bytes > limits.MAX_UNREAD_BYTES:
            self._is_cut_off = True
            asyncio.get_running_loop().call_soon(self._cancel)
            response = Response(error=BackpressureError(limits.TOO_MUCH_UNREAD))
        outputs = response.outputs or {}
        size = _RESPONSE_OVERHEAD_BYTES + sum(len(tensor[2]) for tensor in outputs.values())
        self._unread_bytes += size
        self._queue.put_nowait((tag, response, size))

    async def get(self) -> tuple[_Tag, Response]:
        tag, response, size = await self._queue.get()
        self._unread_bytes -= size
        return tag, response


def response_coding(accepted: bytes | None, body_bytes: int) -> bytes | None:
    """The coding to compress a body in, given the `Accept-Encoding` header."""
    # Libraries offer several codings unasked, and a small body gains nothing from any.
    if not accepted or (body_bytes < _MIN_COMPRESSED_BYTES and b"," in accepted):
        return None
    weights = {coding: float(q or 1) for coding, q in _ACCEPTED.findall(accepted.lower())}
    coding: bytes = max(weights, key=weights.__getitem__, default=b"")
    return coding if weights.get(coding) else None


def error_json(error: RopewayError) -> bytes:
    return orjson.dumps({"error": message_of(error)})


def parse_object(data: bytes) -> dict[str, Any]:
    try:
        fields = orjson.loads(data.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        raise InvalidRequestError(f"failed to parse the request JSON buffer: {error}") from None
    if type(fields) is not dict:
        raise InvalidRequestError("Unable to parse the request: it must be a JSON object")
    return fields


def with_own_key(request: Request) -> Request:
    """A request that another process made has a key from that process's count."""
    request.key = Request({}).key
    return request


def member(fields: Any, name: str, kind: type, default: Any = None) -> Any:
    """`fields[name]`, which must be a `kind`. It is required unless there is a default."""
    value = fields.get(name) if type(fields) is dict else None
    if type(value) is kind:
        return value
    if value is None and default is not None:
        return default
    raise InvalidRequestError(f"Unable to parse '{name}': expected {kind.__name__}", name)
