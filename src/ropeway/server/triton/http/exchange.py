"""Reading and answering HTTP requests directly in ASGI, which costs the least per request."""

import asyncio
import codecs
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import orjson
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ropeway.core.errors import InvalidRequestError, RopewayError
from ropeway.server.access import caller_of
from ropeway.server.http.offload import SMALL_BYTES, Offload
from ropeway.server.http.request_body import read_body
from ropeway.server.http.request_budget import Lease, RequestBudget
from ropeway.server.triton.common import limits
from ropeway.server.triton.common.calls import message_of, statuses_of
from ropeway.tensor_models.request import Request
from ropeway.tensor_models.signature import count_strings

JSON_TYPE = (b"content-type", b"application/json")
# Most requests are answered sooner, and never pay for a task that watches their connection.
_WATCH_AFTER_S = 0.05
_JSON_BYTES_PER_BYTE = 4  # Roughly: an FP32 takes up to twenty characters.


class Exchange:
    """One request and its response."""

    __slots__ = (
        "_receive", "_watcher", "caller", "headers", "lease", "left", "model_name", "offload",
        "send", "version",
    )  # fmt: skip

    def __init__(self, scope: Scope, receive: Receive, send: Send, offload: Offload) -> None:
        self.offload = offload
        self.lease = Lease(RequestBudget.of_this_loop())
        """Covers the body. Release it once that is decoded: a model bounds its own queue."""
        self._receive = receive
        self._watcher: asyncio.Task[None] | asyncio.TimerHandle | None = None
        self.send = send
        self.left = False
        self.caller = caller_of(scope)
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.model_name: str = scope["path_params"].get("name", "")
        self.version: str = scope["path_params"].get("version", "")

    def body(self) -> Awaitable[bytes]:
        return read_body(self._receive, self.headers, limits.MAX_REQUEST_BYTES, self.lease)

    async def count_strings(self, request: Request) -> None:
        size_bytes = sum(len(t[2]) for t in request.inputs.values() if t[0] == "BYTES")
        if size_bytes > SMALL_BYTES:
            await self.offload.in_thread(size_bytes, count_strings, request)

    async def encode(self, data_bytes: int, write: Callable[..., bytes], *arguments: Any) -> bytes:
        """Calls `write`, which makes JSON of tensors that hold so many bytes."""
        json_bytes = data_bytes * _JSON_BYTES_PER_BYTE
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

    def cancel_if_client_leaves(self) -> None:
        """Call once the body has been read."""
        loop = asyncio.get_running_loop()
        self._watcher = loop.call_later(_WATCH_AFTER_S, self._watch, asyncio.current_task())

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
