"""Each dialect's spelling of a thinking budget, and of a strict schema."""

import httpx
import pytest

from ropeway import InferenceEngine
from tests.support.chat_models import ChatExecutor
from tests.support.http_server import serving
from tests.support.services import service_of

HELLO = [{"role": "user", "content": "hello"}]
CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
PROMPTS = {CHAT: {"messages": HELLO}, MESSAGES: {"messages": HELLO}, RESPONSES: {"input": HELLO}}
LOOKAHEAD = {"type": "string", "pattern": "^(?!x)[a-z]{4}$"}


@pytest.fixture(scope="module")
def served():
    model = ChatExecutor("hermes")
    with (
        InferenceEngine(model) as engine,
        serving(service_of(engine)) as url,
        httpx.Client(base_url=url, timeout=60) as http,
    ):

        def post(route, reply, fields):
            model.say(reply)
            return http.post(route, json={"model": "fake", **PROMPTS[route], **fields})

        yield post


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 2}}),
        (RESPONSES, {"thinking_token_budget": 2}),
        (CHAT, {"thinking_token_budget": 2}),
        (CHAT, {"thinking_budget_tokens": 2}),
        (CHAT, {"reasoning": {"max_tokens": 2}}),
        (CHAT, {"thinking": {"type": "enabled", "budget_tokens": 2}}),
    ],
)
def test_a_budget_closes_the_thought(served, route, fields):
    answer = served(route, "<think>one two three four", fields).text
    assert '"one two"' in answer
    assert '"four"' in answer  # The marker took the place of " three".


@pytest.mark.parametrize("strict", [None, False, True])
def test_only_a_strict_schema_is_refused(served, strict):
    described = {"name": "word", "schema": LOOKAHEAD, "strict": strict}
    formats = {
        CHAT: {"response_format": {"type": "json_schema", "json_schema": described}},
        RESPONSES: {"text": {"format": {"type": "json_schema", **described}}},
    }
    for route, fields in formats.items():
        response = served(route, '<think>red</think>"bluer"', fields)
        assert response.status_code == (400 if strict else 200)
        assert ("look-around" if strict else r'"\"blue\""') in response.text
