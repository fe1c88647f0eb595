"""JSON request bodies and responses."""

import codecs
import zlib
from collections.abc import Mapping
from typing import Any, TypeVar

import orjson
import pydantic
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from ropeway.core.errors import InvalidRequestError

MAX_BODY_BYTES = 8 << 20  # About two million tokens of text.
MAX_JSON_DEPTH = 128  # Answers repeat parts of a request, and orjson writes no more than 254.
MAX_JSON_CONTAINERS = 100_000  # Bounds messages, their parts, tools and schemas all at once.

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_CONTAINERS = frozenset({list, dict})

_Body = TypeVar("_Body", bound=pydantic.BaseModel)


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(orjson.dumps(content), status, headers, "application/json")


async def read_body(request: Request) -> bytes:
    """The body as it was sent, for `parse_body`."""
    body = bytearray()
    _check_size(int(request.headers.get("content-length", 0)))
    async for piece in request.stream():
        body += piece
        _check_size(len(body))
    return bytes(body)


def parse_body(body: bytes, content_encoding: str | None) -> dict[str, Any]:
    if content_encoding not in (None, "identity"):
        body = _decompressed(body, content_encoding)
    try:
        fields = orjson.loads(body.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        raise InvalidRequestError(f"The request body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InvalidRequestError("The request body must be a JSON object.")
    check_nesting(fields)
    return fields


def check_nesting(value: object, field: str | None = None) -> None:
    """Raises `InvalidRequestError` for parsed JSON that is too deep, or has too many parts."""
    subject = f"The JSON in `{field}`" if field else "The JSON"
    level: list[Any] = [value] if type(value) in _CONTAINERS else []
    count = len(level)
    for _ in range(MAX_JSON_DEPTH):
        level = [
            member
            for container in level
            for member in (container.values() if type(container) is dict else container)
            if type(member) in _CONTAINERS
        ]
        if not level:
            return
        if (count := count + len(level)) > MAX_JSON_CONTAINERS:
            problem = f"has more than {MAX_JSON_CONTAINERS:,} objects and arrays"
            raise InvalidRequestError(f"{subject} {problem}.", field)
    raise InvalidRequestError(f"{subject} is nested more than {MAX_JSON_DEPTH} deep.", field)


def validate(body_type: type[_Body], fields: dict[str, Any]) -> _Body:
    """Raises `InvalidRequestError` for the first field at fault. Null means unset."""
    try:
        return body_type.model_validate({k: v for k, v in fields.items() if v is not None})
    except pydantic.ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
    path = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
    field = "".join(path).removeprefix(".")
    raise InvalidRequestError(f"`{field}`: {first['msg'].removeprefix('Value error, ')}.", field)


def _decompressed(body: bytes, encoding: str) -> bytes:
    if encoding.lower() not in ("gzip", "deflate"):
        raise HTTPException(415, f"Content-Encoding must be gzip or deflate, not {encoding!r:.40}")
    try:
        body = zlib.decompressobj(_GZIP_OR_ZLIB).decompress(body, MAX_BODY_BYTES + 1)
    except zlib.error as error:
        raise InvalidRequestError(f"The request body is not {encoding} data: {error}") from None
    _check_size(len(body))
    return body


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES:
        raise HTTPException(413, f"The request body is larger than {MAX_BODY_BYTES >> 20} MiB.")
