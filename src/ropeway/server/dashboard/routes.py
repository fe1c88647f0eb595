"""The page, and the state that it polls. Neither costs anything while nobody has it open."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from ropeway.core.errors import InvalidRequestError
from ropeway.server.access import caller_of
from ropeway.server.dashboard.page import page_response, redirect_for_browser
from ropeway.server.http.described import DescribedRoute
from ropeway.server.http.json_io import json_response
from ropeway.server.http.offload import import_in_thread

if TYPE_CHECKING:
    from prometheus_client.registry import Collector

_PROCESS_ID = os.urandom(8).hex()  # Clocks and counters of two processes must not be joined.


class Poll(NamedTuple):
    """What the page asks for: a model's requests that are open, or ended after so many others."""

    after: int
    model: str | None
    caller_id: str | None
    chat_request_id: str | None = None
    """Of the page's latest message, once that has been submitted."""


Timeline = Callable[[Poll], object]


def dashboard_routes(collectors: "Sequence[Collector]", timeline: Timeline | None) -> list[Route]:
    async def root(request: Request) -> Response:
        """Ollama's clients ask for it to see whether a server is up."""
        greeting = PlainTextResponse("Ropeway is running", headers={"vary": "accept"})
        return redirect_for_browser(request.scope) or greeting

    async def page(request: Request) -> Response:
        return page_response()

    async def state(request: Request) -> Response:
        await import_in_thread("ropeway.server.monitoring.metrics")
        return state_response(dashboard_state(collectors, timeline, read_poll(request)))

    return [
        DescribedRoute("/", root, "Lead a browser to the dashboard", media_types=["text/plain"]),
        DescribedRoute("/dashboard", page, "Show the dashboard", media_types=["text/html"]),
        Route("/dashboard/state", state),
    ]


def read_poll(request: Request) -> Poll:
    after = request.query_params.get("after", "0")
    if not re.fullmatch(r"[0-9]{1,18}", after):
        raise InvalidRequestError("`after` must be an integer, 0 or more.", "after")
    query, caller_id = request.query_params, caller_of(request.scope).id
    chat_request_id = request.app.state.chat_requests.find(caller_id, query.get("chat", ""))
    return Poll(int(after), query.get("model"), caller_id, chat_request_id)


def dashboard_state(
    collectors: "Sequence[Collector]", timeline: Timeline | None, poll: Poll
) -> dict[str, object]:
    return {
        "timeline": timeline(poll) if timeline else None,
        "metrics": _samples(collectors),
        "process_id": _PROCESS_ID,
        "chat_request_id": poll.chat_request_id,
        "now_s": time.monotonic(),
    }


def state_response(state: dict[str, object]) -> Response:
    return json_response(state, headers={"cache-control": "no-store"})


def _samples(collectors: "Sequence[Collector]") -> dict[str, list[dict[str, str | float]]]:
    """The gauges and counters of `/metrics`, so that the two can't disagree."""
    samples = defaultdict[str, list[dict[str, str | float]]](list)
    for collector in collectors:
        for metric in collector.collect():
            if metric.type != "histogram":
                for sample in metric.samples:
                    samples[sample.name].append({**sample.labels, "value": sample.value})
    return samples
