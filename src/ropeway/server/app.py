"""Joins the services of one process into one ASGI application."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass

from prometheus_client import CONTENT_TYPE_LATEST, ProcessCollector, generate_latest
from prometheus_client.registry import Collector, CollectorRegistry
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from ropeway.core.errors import RopewayError
from ropeway.server.anthropic import errors as anthropic_errors
from ropeway.server.errors import error_headers, status_and_code
from ropeway.server.json_io import json_response
from ropeway.server.openai import errors as openai_errors


@dataclass(frozen=True, slots=True)
class Service:
    """What one kind of model adds to the server."""

    routes: Sequence[BaseRoute] = ()
    collectors: Sequence[Collector] = ()
    lifespan: Callable[[], AbstractAsyncContextManager[object]] = nullcontext
    """Entered on the server's loop before the first request is read. Left as soon as shutdown
    begins, while connections are still open, so that running requests can be told why they end."""
    is_healthy: Callable[[], bool] = lambda: True


def create_app(services: Sequence[Service]) -> Starlette:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    for service in services:
        for collector in service.collectors:
            registry.register(collector)

    async def health(request: Request) -> Response:
        if all(service.is_healthy() for service in services):
            return json_response({"status": "ok"})
        return json_response({"status": "unavailable"}, 503)

    async def metrics(request: Request) -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return Starlette(
        routes=[
            *(route for service in services for route in service.routes),
            Route("/health", health),
            Route("/metrics", metrics),
        ],
        exception_handlers={
            HTTPException: _on_http_error,
            RopewayError: _on_error,
            ClientDisconnect: _on_error,  # It left while sending its body: nothing worth a log.
            Exception: _on_error,  # Starlette raises these again, for uvicorn to log.
        },
    )


async def _on_error(request: Request, error: Exception) -> Response:
    is_anthropic = anthropic_errors.is_from_anthropic_client(request.scope)
    body = (anthropic_errors if is_anthropic else openai_errors).error_body(error)
    return json_response(body, status_and_code(error)[0], error_headers(error))


async def _on_http_error(request: Request, error: Exception) -> Response:
    """The router's own 404 and 405 say nothing of what was asked for."""
    assert isinstance(error, HTTPException)
    detail = f"{error.detail}: {request.method} {request.scope['path']}"
    return await _on_error(request, HTTPException(error.status_code, detail, error.headers))
