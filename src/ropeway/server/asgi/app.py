"""A server's service as an ASGI application, with metrics, the dashboard and a description."""

import asyncio
from collections.abc import Sequence

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route
from starlette.types import Scope

from ropeway.core.errors import RopewayError
from ropeway.server.access import caller_of
from ropeway.server.dashboard.chats import ChatRequests
from ropeway.server.dashboard.routes import dashboard_routes
from ropeway.server.errors import error_headers, public_message, status_and_code
from ropeway.server.http.described import DescribedRoute, LazyRoutes
from ropeway.server.http.json_io import json_response
from ropeway.server.http.offload import import_in_thread
from ropeway.server.llm.dialects import DIALECTS
from ropeway.server.monitoring.request_log import id_headers, log_refusal
from ropeway.server.service import Service


def create_app(service: Service, health_routes: Sequence[Route] = ()) -> Starlette:
    async def metrics(request: Request) -> Response:
        await import_in_thread("ropeway.server.monitoring.metrics")
        import prometheus_client as prometheus

        registry = prometheus.CollectorRegistry()
        for collector in (prometheus.PROCESS_COLLECTOR, *service.collectors):
            registry.register(collector)
        text = prometheus.generate_latest(registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)

    async def openapi(request: Request) -> Response:
        await import_in_thread("ropeway.server.asgi.openapi")
        from ropeway.server.asgi.openapi import describe

        routes, has_keys = await _described(app.routes), caller_of(request.scope).id is not None
        return json_response(await asyncio.to_thread(describe, routes, has_keys))

    app = Starlette(
        routes=[
            *service.routes,
            *dashboard_routes(service.collectors, service.timeline),
            DescribedRoute(
                "/metrics", metrics, "Give Prometheus's metrics", media_types=["text/plain"]
            ),
            DescribedRoute("/openapi.json", openapi, "Give this description"),
            *health_routes,
        ],
        exception_handlers={
            404: _on_no_route,
            405: _on_no_route,
            HTTPException: _on_error,
            RopewayError: _on_error,
            ClientDisconnect: _on_error,  # It left while sending its body: nothing worth a log.
            Exception: _on_error,  # Starlette raises these again, for uvicorn to log.
        },
    )
    app.state.chat_requests = ChatRequests()
    return app


async def _described(routes: Sequence[BaseRoute]) -> list[DescribedRoute]:
    found = []
    for route in routes:
        if isinstance(route, DescribedRoute):
            found.append(route)
        elif isinstance(route, Route) and isinstance(route.endpoint, LazyRoutes):
            found += await _described(await route.endpoint.routes())
    return found


def error_response(scope: Scope, error: Exception) -> Response:
    """The error in the dialect of the request, which is logged as refused."""
    status, headers = status_and_code(error)[0], error_headers(error)
    log_refusal(scope, error)
    if scope["path"].split("/")[1:2] == ["v2"]:
        return json_response({"error": public_message(error)}, status, headers)
    dialect = next(dialect for dialect in DIALECTS if dialect.recognizes(scope))
    response = json_response(dialect.error_body(error), status, headers)
    response.raw_headers += id_headers(scope)
    return response


async def _on_error(request: Request, error: Exception) -> Response:
    return error_response(request.scope, error)


async def _on_no_route(request: Request, error: Exception) -> Response:
    """The router's own 404 and 405 say nothing of what was asked for."""
    assert isinstance(error, HTTPException)
    detail = f"{error.detail}: {request.method} {request.scope['path']}"
    return await _on_error(request, HTTPException(error.status_code, detail, error.headers))
