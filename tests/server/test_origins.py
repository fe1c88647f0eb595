"""Pages of other sites cannot use a server without keys."""

import httpx
import pytest

from ropeway.server.access import ApiKeys
from ropeway.server.asgi.app import create_app
from ropeway.server.service import Service
from tests.support.http_server import serving
from tests.support.services import service_of

PAGE = "https://elsewhere.example"


@pytest.mark.parametrize(
    ("headers", "flag"),
    [
        ({"origin": PAGE}, "--allowed-origin"),
        ({"origin": "null"}, "--allowed-origin"),
        ({"origin": "http://127.0.0.1:1", "sec-fetch-site": "same-site"}, "--allowed-origin"),
        ({"host": "elsewhere.example"}, "--allowed-host"),
        ({"host": "127.0.0.1.elsewhere.example:80"}, "--allowed-host"),
        ({"host": "a.example", "origin": "http://a.example"}, "--allowed-host"),
    ],
)
def test_every_route_refuses_another_site(server, headers, flag):
    routes = create_app(service_of(server.engine)).routes
    calls = [(m, route.path) for route in routes for m in getattr(route, "methods", 0) or ["GET"]]
    calls = [call for call in calls if call[0] != "HEAD"]
    for method, path in [*calls, ("GET", "/health"), ("GET", "/v2"), ("OPTIONS", "/tokenize")]:
        response = server.http.request(method, path, headers=headers)
        assert (response.status_code, flag in response.text) == (403, True), path


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "LocalHost:9", "user-agent": "an SDK through a forwarded port"},
        {"host": "[::1]:9"},
        {"host": "a-container:8000"},
        {"host": "10.1.2.3:8000", "user-agent": "kube-probe"},
        {"host": "localhost:9", "origin": "http://localhost:9"},
        {"origin": "https://proxy.example", "sec-fetch-site": "same-origin"},
    ],
)
def test_own_pages_and_other_programs_pass(server, headers):
    assert server.http.post("/tokenize", json={"prompt": "red"}, headers=headers).status_code == 200


def test_a_server_with_keys_takes_any_name_and_origin():
    headers = {"host": "llm.example", "origin": PAGE}
    with serving(Service(), keys=ApiKeys(["a"])) as url, httpx.Client(headers=headers) as http:
        assert http.get(f"{url}/metrics", headers={"x-api-key": "a"}).status_code == 200
        assert http.get(f"{url}/metrics").status_code == 401


def test_the_flags_allow_what_they_name():
    from ropeway.server.asgi.origins import AllowedHosts
    from ropeway.server.settings import ServerSettings

    hosts = AllowedHosts.of(ServerSettings(allowed_hosts=["*.Ours.example"]))
    with (
        serving(Service(), allowed_origins=[PAGE], allowed_hosts=hosts.patterns) as url,
        httpx.Client(base_url=url) as http,
    ):
        response = http.get("/metrics", headers={"origin": PAGE, "host": "a.ours.example:1"})
        assert response.headers["access-control-allow-origin"] == PAGE
        assert response.status_code == 200
        assert http.get("/metrics", headers={"origin": f"{PAGE}.b"}).status_code == 403
    on_network = AllowedHosts.of(ServerSettings(no_api_key=True))
    for name in (b"llm.internal:8000", b"llm.default.svc.cluster.local"):
        assert (hosts.allows(name), on_network.allows(name)) == (False, True)
    assert not on_network.allows(b"elsewhere.example")
