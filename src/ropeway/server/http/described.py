"""Routes that say what they are for. `/openapi.json` is made from them when it is asked for."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

from starlette.routing import BaseRoute, Route

JSON = "application/json"
EVENTS = "text/event-stream"


class DescribedRoute(Route):
    """`bodies` and `query` name Pydantic models as "module:Class" under `ropeway.server`.

    They are names, since building a model is slow. A body may be any one of `bodies`.
    """

    def __init__(
        self,
        path: str,
        endpoint: Callable[..., Any],
        summary: str,
        *,
        methods: Sequence[str] = ("GET",),
        bodies: Sequence[str] = (),
        query: str | None = None,
        media_types: Sequence[str] = (JSON,),
        needs_key: bool = True,
    ) -> None:
        super().__init__(path, endpoint, methods=list(methods))
        self.summary = summary
        self.described_methods = methods
        self.bodies = bodies
        self.query = query
        self.media_types = media_types
        self.needs_key = needs_key


@runtime_checkable
class LazyRoutes(Protocol):
    """An endpoint that stands for routes which are made on first use."""

    async def routes(self) -> Sequence[BaseRoute]: ...
