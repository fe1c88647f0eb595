"""Keys, CORS and TLS."""

import ssl
import subprocess

import anthropic
import httpx
import openai
import pytest
from starlette.responses import Response
from starlette.routing import Route

from ropeway import Priority, RopewayError
from ropeway.server.access import ApiKeys
from ropeway.server.asgi.app import create_app
from ropeway.server.http.tls import Tls
from ropeway.server.service import Service
from tests.support.http_server import serving
from tests.support.services import service_of

PAGE = "https://app.example"
ADDED_LATER = Service([Route("/v2/new", lambda request: Response("secret"))])


@pytest.fixture(scope="module")
def guarded(start_shared_server):
    keys = ApiKeys(["first", "second", "modest:normal"])
    return start_shared_server("one two", access={"keys": keys, "allowed_origins": [PAGE]})


def test_every_route_but_health_needs_a_key(guarded):
    routes = create_app(service_of(guarded.engine)).routes
    assert len(routes) > 10
    calls = [(m, route.path) for route in routes for m in getattr(route, "methods", 0) or ["GET"]]
    calls += [("GET", path) for path in ("/none", "/health/", "/health/%2e%2e/metrics", "/healthy")]
    calls += [("POST", "/health"), ("OPTIONS", "/v1/models")]
    for method, path in calls:
        for headers in ({}, {"authorization": "Bearer firs"}, {"x-api-key": ""}):
            response = guarded.http.request(method, path, headers=headers)
            assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
    for path in ("/health", "/health/live"):
        assert guarded.http.get(path).status_code == 200


def test_a_route_of_another_service_is_guarded_in_its_own_dialect():
    with serving(ADDED_LATER, keys=ApiKeys(["first"])) as url, httpx.Client(base_url=url) as http:
        assert "API key" in http.get("/v2/new").json()["error"]
        assert http.get("/v2/new", headers={"authorization": "bearer  first"}).text == "secret"


def test_each_client_is_let_in_with_a_key_and_told_without(guarded, caplog):
    caplog.set_level("INFO", "ropeway")
    assert guarded.with_key("second").chat().choices[0].message.content == "one two"
    with pytest.raises(openai.AuthenticationError) as caught:
        guarded.with_key("mistyped").chat()
    assert caught.value.code == "invalid_api_key"
    fields = {"model": "fake", "max_tokens": 9, "messages": [{"role": "user", "content": "red"}]}
    message = guarded.anthropic.with_options(api_key="first").messages.create(**fields)
    assert message.content[0].text == "one two"
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        guarded.anthropic.messages.create(**fields)
    assert "401" in caplog.text
    assert not any(key in caplog.text for key in ("second", "mistyped"))


def test_a_key_caps_the_priority_and_the_answer_says_so(guarded):
    with guarded.submissions() as submitted:
        tiers = [
            guarded.with_key(key).chat(service_tier=tier).service_tier
            for key, tier in [("first", "priority"), ("modest", "priority"), ("modest", "flex")]
        ]
        guarded.with_key("modest").chat(extra_body={"priority": "critical"})
    assert tiers == ["priority", "default", "flex"]
    classes = [Priority.HIGH, Priority.NORMAL, Priority.BACKGROUND, Priority.NORMAL]
    assert [request.priority for request in submitted] == classes
    first, *modest = (request.caller for request in submitted)
    assert len(set(modest)) == 1
    assert first not in (None, *modest)


@pytest.mark.parametrize("salt", [None, "same"])
def test_keys_share_no_cached_prefix(guarded, salt):
    def cached_tokens(key):
        answer = guarded.with_key(key).complete([7] * 40, extra_body={"cache_salt": salt})
        return answer.usage.prompt_tokens_details.cached_tokens

    assert list(map(cached_tokens, ["first", "second", "first"])) == [0, 0, 32]


def test_keys_share_no_stored_response(guarded):
    mine, theirs = (guarded.with_key(key).client.responses for key in ("first", "second"))
    response = mine.create(model="fake", input="red")
    for action in (theirs.retrieve, theirs.delete):
        with pytest.raises(openai.NotFoundError):
            action(response.id)
    with pytest.raises(openai.BadRequestError, match="not found"):
        theirs.create(model="fake", input="red", previous_response_id=response.id)
    with pytest.raises(openai.BadRequestError, match="not stored"):
        theirs.create(model="fake", input=[{"type": "item_reference", "id": response.output[0].id}])
    assert mine.retrieve(response.id).output_text == "one two"


@pytest.mark.parametrize("entries", [[""], ["a b"], ["clé"], ["a:urgent"], ["a", "a:high"]])
def test_a_bad_key_is_refused_by_its_number(entries):
    with pytest.raises(ValueError, match=f"API key {len(entries)}"):
        ApiKeys(entries)


def test_cors_is_only_for_the_origins_named(guarded, server):
    def allowed(server, origin):
        asking = {"access-control-request-method": "POST", "origin": origin}
        asking["access-control-request-headers"] = "authorization,x-stainless-os"
        preflight = server.http.options("/v1/completions", headers=asking)
        plain = server.http.get("/v1/models", headers={"origin": origin})
        return [r.headers.get("access-control-allow-origin") for r in (preflight, plain)]

    assert allowed(guarded, PAGE) == [PAGE, PAGE]
    assert allowed(guarded, "https://other.example") == allowed(server, PAGE) == [None, None]


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out certificate.pem"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / "certificate.pem", folder / "key.pem"


@pytest.mark.parametrize("is_mutual", [False, True])
def test_tls(start_server, certificate, is_mutual):
    server = start_server(
        "one two", access={"tls": Tls(*certificate, certificate[0] if is_mutual else None)}
    )
    url, trust = server.http.base_url, ssl.create_default_context(cafile=certificate[0])
    with pytest.raises(httpx.TransportError):
        httpx.get(url.copy_with(scheme="http", path="/health"), verify=trust)
    if is_mutual:
        with pytest.raises(httpx.TransportError):
            httpx.get(url.join("/health"), verify=trust)
        trust.load_cert_chain(*certificate)
    body = {"prompt": "red", "stream": True}
    assert httpx.post(url.join("/v1/completions"), json=body, verify=trust).text.endswith(
        "[DONE]\n\n"
    )


def test_an_idle_tls_client_is_no_error_at_shutdown(certificate, caplog):
    trust = ssl.create_default_context(cafile=certificate[0])
    with httpx.Client(verify=trust) as client, serving(Service(), tls=Tls(*certificate)) as url:
        client.get(f"{url}/health").raise_for_status()
    assert "ERROR" not in caplog.text


def test_a_certificate_without_its_key_names_the_file(certificate):
    with pytest.raises(RopewayError, match=r"certificate\.pem"):
        Tls(certificate[0]).context("http/1.1")
