"""Which web pages may call the server, told by the `Origin` and `Host` of their requests.

A browser lets any page post to a local port. It also lets the page read the answer once the
page's own name has been pointed at that address (DNS rebinding), which only `Host` gives away.
"""

import ipaddress
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from ropeway.server.asgi.app import error_response
from ropeway.server.settings import ServerSettings

# Nobody can register these in the public DNS, nor a name without a dot.
_LOCAL_NAMES = ("*.localhost", "host.docker.internal", "host.containers.internal")
_PRIVATE_NETWORK_NAMES = ("*.local", "*.internal", "*.svc")


@dataclass(frozen=True, slots=True)
class AllowedHosts:
    """The names by which a server without keys may be called. Any IP address may be used too."""

    patterns: tuple[str, ...]
    on_network: bool
    """Adds the names that only a private network resolves, such as a Kubernetes service's."""

    @classmethod
    def of(cls, settings: ServerSettings) -> "AllowedHosts":
        addresses = settings.http_address, settings.metrics_address
        names = (socket.gethostname(), *(address[0] for address in addresses if address))
        return cls(tuple(map(str.lower, (*settings.allowed_hosts, *names))), settings.no_api_key)

    def allows(self, host: bytes) -> bool:
        """Takes a `Host` header."""
        text = host.decode("latin-1").lower()
        name = text[1:].partition("]")[0] if text[:1] == "[" else text.partition(":")[0]
        name, patterns = name.removesuffix("."), (*_LOCAL_NAMES, *self.patterns)
        if self.on_network:
            patterns += _PRIVATE_NETWORK_NAMES
        return "." not in name or _is_address(name) or any(fnmatchcase(name, p) for p in patterns)


class OriginCheck:
    """ASGI middleware that answers 403 to a page of another site. With no `hosts`, any will do."""

    def __init__(self, app: ASGIApp, origins: Sequence[str], hosts: AllowedHosts | None) -> None:
        self._app = app
        self._origins = {origin.encode() for origin in origins}
        self._allows_host = lru_cache(maxsize=64)(hosts.allows) if hosts else lambda host: True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        for name, value in scope["headers"]:
            if name == b"host" and not self._allows_host(value):
                app = _refusal(scope, "The host name", value, "--allowed-host")
                break
            if name == b"origin" and not self._allows_origin(value, dict(scope["headers"])):
                app = _refusal(scope, "The origin", value, "--allowed-origin")
                break
        await app(scope, receive, send)

    def _allows_origin(self, origin: bytes, headers: dict[bytes, bytes]) -> bool:
        return (
            origin in self._origins
            or b"*" in self._origins
            or origin.partition(b"://")[2] == headers.get(b"host")
            # A proxy may have rewritten `Host`. No page can set this header.
            or headers.get(b"sec-fetch-site") == b"same-origin"
        )


def guard_origins(app: ASGIApp, settings: ServerSettings) -> ASGIApp:
    """Goes outside the gate, since a preflight carries no key, and a page must see a 401."""
    if origins := settings.allowed_origins:
        from starlette.middleware.cors import CORSMiddleware

        app = CORSMiddleware(
            app,
            allow_origins=origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["request-id", "retry-after", "x-request-id"],
        )
    if settings.keys:
        return app  # A stranger's page has no key, and a browser never adds one by itself.
    # A browser does add a client certificate, but takes ours only for the names that are in it.
    return OriginCheck(app, origins, None if settings.tls else AllowedHosts.of(settings))


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _refusal(scope: Scope, subject: str, value: bytes, flag: str) -> ASGIApp:
    message = (
        f"{subject} {value[:200].decode('latin-1')!r} is not allowed, since any web page could "
        f"then use this server. Start it with {flag}, or with an --api-key."
    )
    return error_response(scope, HTTPException(403, message))
