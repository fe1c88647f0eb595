"""The page, and the state that it polls. Neither costs anything while nobody has it open."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ropeway.core.errors import InvalidRequestError
from ropeway.server.access import caller_of
from ropeway.server.dashboard.page import page_response
from ropeway.server.http.json_io import json_response


def dashboard_routes(
    collectors: Sequence[Collector], timelines: Sequence[Callable[[int, str | None], object]]
) -> list[Route]:
    async def page(request: Request) -> Response:
        return page_response()

    async def state(request: Request) -> Response:
        after = request.query_params.get("after", "0")
        if not re.fullmatch(r"[0-9]{1,18}", after):
            raise InvalidRequestError("`after` must be an integer, 0 or more.", "after")
        caller_id = caller_of(request.scope).id
        content = {
            "timeline": timelines[0](int(after), caller_id) if timelines else None,
            "metrics": _samples(collectors),
            "now_s": time.monotonic(),
        }
        return json_response(content, headers={"cache-control": "no-store"})

    return [Route("/dashboard", page), Route("/dashboard/state", state)]


def _samples(collectors: Sequence[Collector]) -> dict[str, list[dict[str, str | float]]]:
    """The gauges and counters of `/metrics`, so that the two can't disagree."""
    samples = defaultdict[str, list[dict[str, str | float]]](list)
    for collector in collectors:
        for metric in collector.collect():
            if metric.type != "histogram":
                for sample in metric.samples:
                    samples[sample.name].append({**sample.labels, "value": sample.value})
    return samples
