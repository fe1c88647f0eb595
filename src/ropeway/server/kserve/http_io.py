"""Reading and answering HTTP requests directly in ASGI, which costs the least per request."""

import asyncio
import codecs
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import orjson
from starlette.types import Receive, Scope, Send

from ropeway.core.errors import InvalidRequestError, RopewayError
from ropeway.server.access import caller_of
from ropeway.server.kserve.answering import message_of, statuses_of
from ropeway.server.kserve.limits import check_size, decompressed

JSON_TYPE = (b"content-type", b"application/json")
# Most requests are answered sooner, and never pay for a task that watches their connection.
_WATCH_AFTER_S = 0.05


class _ClientLeftError(Exception):
    pass


class Exchange:
    """One request and its response."""

    __slots__ = (
        "_receive", "_watcher", "caller", "headers", "left", "model_name", "send", "version",
    )  # fmt: skip

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._receive = receive
        self._watcher: asyncio.Task[None] | asyncio.TimerHandle | None = None
        self.send = send
        self.left = False
        self.caller = caller_of(scope)
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.model_name: str = scope["path_params"].get("name", "")
        self.version: str = scope["path_params"].get("version", "")

    async def body(self) -> bytes:
        check_size(int(self.headers.get(b"content-length", 0)))
        pieces, size, more = [], 0, True
        while more:
            message = await self._receive()
            if message["type"] != "http.request":
                raise _ClientLeftError
            pieces.append(message["body"])
            size += len(pieces[-1])
            check_size(size)
            more = message.get("more_body", False)
        body = b"".join(pieces)
        encoding = self.headers.get(b"content-encoding", b"identity")
        return body if encoding == b"identity" else decompressed(body)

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

    def __init__(self, handle: Callable[[Exchange], Awaitable[None]]) -> None:
        self._handle = handle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        try:
            await self._handle(exchange)
        except RopewayError as error:
            await exchange.reply(statuses_of(error)[1], error_json(error))
        except _ClientLeftError:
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


def member(fields: Any, name: str, kind: type, default: Any = None) -> Any:
    """`fields[name]`, which must be a `kind`. It is required unless there is a default."""
    value = fields.get(name) if type(fields) is dict else None
    if type(value) is kind:
        return value
    if value is None and default is not None:
        return default
    raise InvalidRequestError(f"Unable to parse '{name}': expected {kind.__name__}", name)
