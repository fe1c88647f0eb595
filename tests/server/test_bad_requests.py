"""Bad input gets an OpenAI-shaped 4xx that names the field."""

import openai
import pytest

from tests.support.fake_executor import ScriptedExecutor
from tests.support.tokenizers import byte_level_tokenizer

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
VALID = {TEXT: {"prompt": "red"}, CHAT: {"messages": [{"role": "user", "content": "red"}]}}


def assert_refused(response, field, status=400):
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (status, field), error
    assert error["type"] == "invalid_request_error"
    return error["message"]


@pytest.mark.parametrize("route", VALID)
@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("temperature", -1),
        ("temperature", "hot"),
        ("temperature", 1e300),
        ("top_p", 1.5),
        ("top_k", 0.5),
        ("min_p", 2),
        ("seed", 2**70),
        ("max_tokens", -2),
        ("max_tokens", True),
        ("max_completion_tokens", -2),
        ("n_predict", -3),
        ("guided_regex", "("),
        ("grammar", "root ::= ("),
        ("guided_json", "{"),
        ("stream", "yes"),
        ("stop", 7),
        ("stop", [""]),
        ("stop", ["x"] * 65),
        ("stop_token_ids", [-1]),
        ("stop_token_ids", [1000]),
        ("prompt_logprobs", 21),
        ("priority", "HIGH"),
        ("priority", True),
        ("logit_bias", {"-1": 5}),
        ("logit_bias", {"1000": 5}),
        ("logit_bias", {"red": 5}),
        ("n", 0),
        ("presence_penalty", 3),
        ("service_tier", "gold"),
        ("response_format", {"type": "yaml"}),
        ("response_format", {"type": "json_schema", "json_schema": {"schema": {"enum": []}}}),
        ("response_format", {"type": "json_object", "schema": {"enum": []}}),
        ("structured_outputs", {"regex": "("}),
        ("structured_outputs", {"regex": "a", "choice": ["a"]}),
        ("structured_outputs", {"json": "{"}),
        ("structured_outputs", {"choice": ["x" * 300_000]}),
        ("suffix", "end"),
        ("best_of", 2),
        ("moderation", {"model": "any"}),
        ("stop_token_ids", [5] * 1025),
    ],
)
def test_a_bad_or_unsupported_value(server, route, field, value):
    response = server.http.post(route, json=VALID[route] | {field: value})
    assert field in assert_refused(response, field)


@pytest.mark.parametrize(("route", "neutral"), [(TEXT, True), (CHAT, False)])
def test_add_special_tokens_may_say_what_happens_anyway(server, route, neutral):
    def post(value):
        return server.http.post(route, json=VALID[route] | {"add_special_tokens": value})

    assert post(neutral).status_code == 200
    assert_refused(post(not neutral), "add_special_tokens")


@pytest.mark.parametrize(
    "prompt", [None, "", [], [[]], [-1], [1000], [1.5], [5, "a"], ["a", ""], ["a"] * 513]
)
def test_a_bad_prompt(server, prompt):
    message = assert_refused(server.http.post(TEXT, json={"prompt": prompt}), "prompt")
    assert "prompt" in message
    assert "prompt_token_ids" not in message


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": ["hi"]}, "messages[0]"),
        ({"messages": [{"role": "wizard", "content": "hi"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
            "messages[0].content[0]",
        ),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{}]}]},
            "messages[0].tool_calls[0].function",
        ),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        ({"tools": [{"type": "function", "function": {"name": "a"}}] * 2}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "absent"}}}, "tool_choice"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "add_generation_prompt"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"stream": True, "prompt_logprobs": 1}, "prompt_logprobs"),
        ({"stream_options": {"include_usage": 3}}, "stream_options.include_usage"),
        ({"echo": True}, "echo"),
    ],
)
def test_a_bad_chat(server, fields, field):
    assert field in assert_refused(server.http.post(CHAT, json=VALID[CHAT] | fields), field)


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b'{"prompt":"\\ud800"}', b"[" * 9999])
def test_a_body_that_is_no_json_object(server, body):
    assert "JSON" in assert_refused(server.http.post(TEXT, content=body), None)


def test_a_wrong_model_route_or_method(server):
    with pytest.raises(openai.NotFoundError, match="'fake'") as caught:
        server.client.completions.create(model="other", prompt="red")
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")
    assert_refused(server.http.get("/v1/models/other"), "model", 404)
    assert "POST /completions" in assert_refused(server.http.post("/completions"), None, 404)
    assert_refused(server.http.get(TEXT), None, 405)


def test_a_prompt_is_never_truncated(server):
    answer = server.complete([5] * 127)
    assert (answer.usage.completion_tokens, answer.choices[0].finish_reason) == (1, "length")
    for size in (128, 129):
        with pytest.raises(openai.BadRequestError, match=f"128 tokens.* {size} tokens") as caught:
            server.complete([5] * size, stream=True)
        assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "prompt")


def test_a_huge_prompt_is_refused_without_being_tokenized(server):
    with pytest.raises(openai.BadRequestError, match="at least") as caught:
        server.chat("red " * 1_000_000)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "messages")


def test_a_templates_refusal_comes_before_the_stream(start_server):
    tokenizer = byte_level_tokenizer("{{ raise_exception('bad order') }}")
    with pytest.raises(openai.BadRequestError, match="bad order"):
        start_server(ScriptedExecutor([], tokenizer)).chat(stream=True)
