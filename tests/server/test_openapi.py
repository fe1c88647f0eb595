"""`/openapi.json`, held against the server that gives it."""

import httpx
import pytest

from ropeway.engine.engine import InferenceEngine
from ropeway.server.access import ApiKeys
from ropeway.server.asgi.app import create_app
from ropeway.server.http.described import DescribedRoute
from tests.support.fake_executor import TOKENIZER, ScriptedExecutor
from tests.support.http_server import serving
from tests.support.services import service_of

MESSAGES = {"messages": [{"role": "user", "content": "Hi"}]}
PROMPT, INPUT = {"prompt": "Hi"}, {"input": "Hi"}
LEAST_BODIES = {
    **dict.fromkeys(("/v1/chat/completions", "/api/chat", "/v1/messages"), MESSAGES),
    **dict.fromkeys(("/v1/completions", "/api/generate", "/api/embeddings"), PROMPT),
    **dict.fromkeys(("/v1/responses", "/v1/embeddings", "/api/embed"), INPUT),
    "/v1/messages/count_tokens": MESSAGES,
    "/v1/responses/input_tokens": INPUT,
    "/v1/rerank": {"query": "Hi", "documents": ["Hi"]},
    "/detokenize": {"tokens": [1]},
}


@pytest.fixture(scope="module")
def service():
    return service_of(InferenceEngine(ScriptedExecutor(TOKENIZER.encode("one"), TOKENIZER)))


@pytest.fixture(scope="module")
def http(service):
    with (
        serving(service, keys=ApiKeys(["key"])) as url,
        httpx.Client(base_url=url, headers={"x-api-key": "key"}, timeout=60) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def described(http):
    return http.get("/openapi.json").json()


def test_only_private_routes_and_refusals_are_left_out(service, described):
    plain = {r.path for r in create_app(service).routes if not isinstance(r, DescribedRoute)}
    refusals = {f"/api/{name}" for name in ("pull", "delete", "copy", "create", "push")}
    anthropics = {"/v1/models", "/v1/models/{name:path}"}  # The same paths as OpenAI's.
    others = {"/api/blobs/{digest}", "/dashboard/state", "/v2{rest:path}"}
    assert plain == refusals | anthropics | others
    assert {"/v2/models/{name}/infer", "/health", *LEAST_BODIES} <= described["paths"].keys()


def test_what_it_says_can_be_read_answers_and_needs_a_key_as_it_says(http, described):
    for path, methods in described["paths"].items():
        if "get" in methods and "sharedmemory" not in path and "{id}" not in path:
            url = path.format(name="fake", version=1)
            assert http.get(url).status_code == 200, path
            status = http.get(url, headers={"x-api-key": ""}).status_code
            assert status == (401 if "security" in methods["get"] else 200), path


def test_every_field_has_a_description(described):
    schemas = described["components"]["schemas"].items()
    fields = [(name, *field) for name, schema in schemas for field in schema["properties"].items()]
    assert [(name, key) for name, key, field in fields if not field.get("description")] == []


@pytest.mark.parametrize("path", LEAST_BODIES)
def test_a_route_checks_the_fields_that_it_describes(http, described, path):
    body = described["paths"][path]["post"]["requestBody"]["content"]["application/json"]
    schema = described["components"]["schemas"][body["schema"]["$ref"].rpartition("/")[2]]
    assert set(schema.get("required", ())) <= LEAST_BODIES[path].keys()
    typed = [name for name, field in schema["properties"].items() if "type" in field]
    for name in typed:
        response = http.post(path, json=LEAST_BODIES[path] | {name: 0.5})
        if schema["properties"][name]["type"] != "number":
            assert (response.status_code, f"`{name}`" in response.text) == (400, True), name
    assert typed
