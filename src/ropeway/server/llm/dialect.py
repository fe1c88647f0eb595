"""What a wire format declares, to be mounted in `dialects.py`."""

import importlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Scope

from ropeway.server.http.described import JSON

if TYPE_CHECKING:
    from ropeway.serving.registry import ModelRegistry

    Interceptor = Callable[[Request, ModelRegistry, dict[str, Any]], Awaitable[Response | None]]


class Post(NamedTuple):
    """A route whose body names a model. Its handler and its bodies are under `server.llm`."""

    summary: str
    handler: str
    bodies: Sequence[str]
    media_types: Sequence[str] = (JSON,)


@dataclass(frozen=True, slots=True, kw_only=True)
class Dialect:
    """One API for language models.

    Every server imports its declaration, which must be light. Building validators is slow, so a
    handler is named as "module:function" under `server.llm`, and imported on first use. It takes
    the `ServedModel` that the body names, the body's fields and the `Caller`.
    """

    recognizes: Callable[[Scope], bool]
    """Whether a request is from one of its clients, and so gets its `error_body`."""
    error_body: Callable[[Exception], dict[str, Any]]
    generating: Mapping[str, Post]
    """By path, the routes whose handlers return an `Exchange`."""
    reading: Mapping[str, Post]
    """The same for handlers that return JSON."""
    other_routes: "Callable[[ModelRegistry], list[Route]]"
    """Such as its listing of models."""
    keep_alive_s: Callable[[dict[str, Any]], float | None] = lambda fields: None
    """How long a body asks its model to stay loaded when idle. None leaves that to the server."""
    intercept: "Interceptor | None" = None
    """Sees a short body before its model is loaded, and may answer in the handler's place."""


@cache
def import_handler(location: str) -> Callable[..., Any]:
    module, _, name = location.partition(":")
    namespace = importlib.import_module(f"ropeway.server.llm.{module}")
    handler: Callable[..., Any] = getattr(namespace, name)
    return handler
