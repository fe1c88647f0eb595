"""JSON request bodies and responses."""

import codecs
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import orjson
import pydantic
from starlette.responses import Response

from ropeway.core.errors import InvalidRequestError

MAX_BODY_BYTES = 8 << 20  # About two million tokens of text.
MAX_JSON_DEPTH = 128  # Answers repeat parts of a request, and orjson writes no more than 254.
MAX_JSON_CONTAINERS = 100_000  # Bounds messages, their parts, tools and schemas all at once.

_CONTAINERS = frozenset({list, dict})
_ITEMS_AT_ONCE = 512
_DEPTH_OF_LOGPROBS = 4

_Body = TypeVar("_Body", bound=pydantic.BaseModel)


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(orjson.dumps(content), status, headers, "application/json")


def large_json_response(content: object) -> Response:
    """`json_response` for a thread. Long lists go in slices, since orjson keeps the GIL."""
    return Response(b"".join(_pieces(content, 0)), media_type="application/json")


def may_have_too_many_parts(body: bytes) -> bool:
    """A quick count, which takes brackets in strings for parts too."""
    return body.count(b"[") + body.count(b"{") > MAX_JSON_CONTAINERS


def check_body(body: bytes) -> None:
    """`parse_body` for another process, from which nothing but an error need come back."""
    parse_body(body)


def parse_body(body: bytes) -> dict[str, Any]:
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
    """The body, or `InvalidRequestError` for the first field at fault. Null means unset."""
    try:
        return body_type.model_validate({k: v for k, v in fields.items() if v is not None})
    except pydantic.ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
    path = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
    field = "".join(path).removeprefix(".")
    raise InvalidRequestError(f"`{field}`: {first['msg'].removeprefix('Value error, ')}.", field)


def _pieces(value: object, depth: int) -> Iterator[bytes]:
    if type(value) is dict and value:
        for index, (key, member) in enumerate(value.items()):
            yield (b"," if index else b"{") + orjson.dumps(key) + b":"
            yield from _pieces(member, depth + 1)
        yield b"}"
    elif type(value) is list and value:
        is_sliced = len(value) > _ITEMS_AT_ONCE or depth >= _DEPTH_OF_LOGPROBS
        for index in range(0, len(value), _ITEMS_AT_ONCE if is_sliced else 1):
            yield b"," if index else b"["
            if is_sliced:
                yield orjson.dumps(value[index : index + _ITEMS_AT_ONCE])[1:-1]
            else:
                yield from _pieces(value[index], depth + 1)
        yield b"]"
    else:
        yield orjson.dumps(value)
