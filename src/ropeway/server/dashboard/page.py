"""The dashboard's page. It is one response that holds no data, so a 401 can carry it too."""

from base64 import b64encode
from functools import cache
from hashlib import sha256
from pathlib import Path

from starlette.responses import HTMLResponse, RedirectResponse
from starlette.types import Scope

_STATIC = Path(__file__).with_name("static")
_SCRIPTS = (
    "format",
    "client",
    "history",
    "timeline",
    "detail",
    "panels",
    "markdown",
    "chat",
    "main",
)


def page_response(status: int = 200) -> HTMLResponse:
    html, policy = _assemble()
    headers = {"content-security-policy": policy, "cache-control": "no-cache"}
    if status == 401:
        headers["www-authenticate"] = "Bearer"
    return HTMLResponse(html, status, headers)


def redirect_for_browser(scope: Scope) -> RedirectResponse | None:
    """From `/` to the page. It is relative, so that a proxy may mount the server under a prefix."""
    if scope["path"] == "/" and b"text/html" in dict(scope["headers"]).get(b"accept", b""):
        return RedirectResponse("dashboard", headers={"vary": "accept"})
    return None


@cache
def _assemble() -> tuple[str, str]:
    """The page, and a policy that lets it run its own script and reach its own server only."""
    style = _read("style.css")
    script = "\n".join(_read(f"{name}.js") for name in _SCRIPTS)
    html = _read("index.html").replace("/* style */", style).replace("/* script */", script)
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    )
    return html, policy


def _read(name: str) -> str:
    return (_STATIC / name).read_text("utf-8")


def _digest(source: str) -> str:
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"
