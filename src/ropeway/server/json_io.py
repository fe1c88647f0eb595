"""JSON request bodies and responses."""

import codecs
from collections.abc import Mapping
from typing import Any, TypeVar

import orjson
import pydantic
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from ropeway.core.errors import InvalidRequestError

MAX_BODY_BYTES = 8 << 20  # About two million tokens of text.

_Body = TypeVar("_Body", bound=pydantic.BaseModel)


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(orjson.dumps(content), status, headers, "application/json")


async def read_json_object(request: Request) -> dict[str, Any]:
    body = bytearray()
    _check_size(int(request.headers.get("content-length", 0)))
    async for piece in request.stream():
        body += piece
        _check_size(len(body))
    try:
        fields = orjson.loads(body.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        raise InvalidRequestError(f"The request body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InvalidRequestError("The request body must be a JSON object.")
    return fields


def validate(body_type: type[_Body], fields: dict[str, Any]) -> _Body:
    """Raises `InvalidRequestError` for the first field at fault. Null means unset."""
    try:
        return body_type.model_validate({k: v for k, v in fields.items() if v is not None})
    except pydantic.ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
    path = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
    field = "".join(path).removeprefix(".")
    raise InvalidRequestError(f"`{field}`: {first['msg'].removeprefix('Value error, ')}.", field)


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES:
        raise HTTPException(413, f"The request body is larger than {MAX_BODY_BYTES >> 20} MiB")
