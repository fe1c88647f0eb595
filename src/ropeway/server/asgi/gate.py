"""What every HTTP request passes first: health checks are answered, and the rest need a key."""

import asyncio
from collections.abc import Callable
from urllib.parse import unquote_to_bytes

from starlette.types import ASGIApp, Receive, Scope, Send

from ropeway.core.errors import EngineClosedError
from ropeway.server.access import KEY_SUBPROTOCOL, ApiKeys, AuthenticationError
from ropeway.server.asgi.app import create_app, error_response
from ropeway.server.dashboard.page import page_response, redirect_for_browser
from ropeway.server.http.described import DescribedRoute
from ropeway.server.http.json_io import json_response
from ropeway.server.service import Service

_STATES_THAT_PASS = {
    "/health": ("ok",),
    "/health/live": ("ok", "loading", "draining"),
    "/v2/health/ready": ("ok",),
    "/v2/health/live": ("ok", "loading", "draining"),
}
_SUMMARIES = {
    "/health": "Readiness: 200 while it serves",
    "/health/live": "Liveness: 200 unless only a restart can help",
}


class Gate:
    """An ASGI application. Until `open` or `close`, requests wait, as they would in the backlog.

    It knows nothing of the routes behind it, so one that is added later is guarded too.
    """

    def __init__(self, keys: ApiKeys) -> None:
        self._keys = keys or None
        self._app: ASGIApp | None = None
        self._is_healthy: Callable[[], bool] = lambda: True
        self._state = "loading"
        self._has_loaded = asyncio.Event()

    def open(self, service: Service) -> None:
        checks = [
            DescribedRoute(path, self, text, needs_key=False) for path, text in _SUMMARIES.items()
        ]
        self._app = create_app(service, checks)
        self._is_healthy, self._state = service.is_healthy, "ok"
        self._has_loaded.set()

    def close(self) -> None:
        """Fails readiness. What may still be served while draining is for each service to say."""
        self._state = "draining"
        self._has_loaded.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in _STATES_THAT_PASS and scope.get("method") in ("GET", "HEAD"):
            app = self._health(scope["path"])
        else:
            app = self._refusal(scope) or self._app or self._wait_for_app
        await app(scope, receive, send)

    def _health(self, path: str) -> ASGIApp:
        # A service that has finished draining is closed, which is no reason to restart the process.
        state = "failed" if self._state == "ok" and not self._is_healthy() else self._state
        if state == "ok" and self._app and path.startswith("/v2/"):
            return self._app  # A repository is ready only if its models are.
        return json_response({"status": state}, 200 if state in _STATES_THAT_PASS[path] else 503)

    def _refusal(self, scope: Scope) -> ASGIApp | None:
        if self._keys is None:
            return None
        headers = dict(scope["headers"])
        for name in scope.get("subprotocols", ()):
            if name.startswith(KEY_SUBPROTOCOL):
                headers[b"x-api-key"] = unquote_to_bytes(name.removeprefix(KEY_SUBPROTOCOL))
        try:
            scope["caller"] = self._keys.identify(
                headers.get(b"authorization"), headers.get(b"x-api-key")
            )
        except AuthenticationError as error:
            if redirect := redirect_for_browser(scope):
                return redirect
            refusal = error_response(scope, error)
            return page_response(401) if scope["path"] == "/dashboard" else refusal
        return None

    async def _wait_for_app(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._has_loaded.wait()
        stopped = EngineClosedError("The server stopped before its models had loaded.")
        await (self._app or error_response(scope, stopped))(scope, receive, send)
