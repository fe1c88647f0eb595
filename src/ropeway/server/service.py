"""The unit that a server is composed of."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

from starlette.routing import BaseRoute

from ropeway.server.dashboard.routes import Timeline

if TYPE_CHECKING:
    from prometheus_client.registry import Collector


@dataclass(frozen=True, slots=True)
class Service:
    """What one kind of model adds to the server."""

    routes: Sequence[BaseRoute] = ()
    collectors: "Sequence[Collector]" = ()
    """Most servers start without Prometheus's client, which is imported before these collect."""
    lifespan: Callable[[], AbstractAsyncContextManager[object]] = nullcontext
    """Entered on the server's loop before the first request is read. Left as soon as shutdown
    begins, while connections are still open, to stop admitting and let running work end. A second
    signal cancels that."""
    is_healthy: Callable[[], bool] = lambda: True
    timeline: Timeline | None = None
