"""No body gives a 500: full, valid requests are damaged at random places, at any depth."""

import random

import orjson
import pytest

from ropeway.server.llm.anthropic.messages import MessagesBody
from ropeway.server.llm.ollama import bodies as ollama
from ropeway.server.llm.openai.chat import ChatBody
from ropeway.server.llm.openai.completions import CompletionBody
from ropeway.server.llm.openai.responses import ResponsesBody
from ropeway.server.llm.routes import GENERATING_PATHS
from tests.support.chat_models import CITY, TOOLS, TWO_CALLS, WEATHER, ChatExecutor

ROUNDS = 150
TEXT = {"type": "text", "text": "red"}
CALL = {"name": "weather", "arguments": '{"city": "Oslo"}'}
SAMPLING = {"temperature": 1, "seed": 1, "stop": ["pink"], "logit_bias": {"5": 1}, "stream": True}
CHAT = {
    "messages": [
        {"role": "developer", "content": [TEXT], "name": "blue"},
        {"role": "user", "content": "red"},
        {"role": "assistant", "reasoning": "red", "tool_calls": [{"id": "a", "function": CALL}]},
        {"role": "tool", "tool_call_id": "a", "content": "green"},
    ],
    "tools": TOOLS,
    "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS}},
    "response_format": {"type": "json_schema", "json_schema": {"schema": CITY}},
    "chat_template_kwargs": {"enable_thinking": True},
    "logprobs": True,
    "stream_options": {"include_usage": True},
    "max_tokens": 3,
    **SAMPLING,
}
COMPLETION = {
    "prompt": ["red", [5, 6]],
    "structured_outputs": {"choice": ["red", "blue"]},
    "echo": True,
    "logprobs": 1,
    "n": 2,
    "max_tokens": 3,
    **SAMPLING,
}
RESPONSE = {
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "red"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "blue"}]},
        {"type": "function_call", "call_id": "a", **CALL},
        {"type": "function_call_output", "call_id": "a", "output": "green"},
    ],
    "tools": [{"type": "function", "strict": True, **WEATHER}, {"type": "web_search"}],
    "tool_choice": {"type": "function", "name": "weather"},
    "text": {"format": {"type": "json_schema", "schema": CITY}},
    "reasoning": {"effort": "low"},
    "prompt_cache_options": {"ttl": "30m"},
    "metadata": {"a": "b"},
    "max_output_tokens": 3,
    **SAMPLING,
}
DOCUMENT = {"type": "document", "title": "red", "source": {"type": "text", "data": "blue"}}
USE = {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": [TEXT], "is_error": True}
MESSAGE = {
    "system": [TEXT],
    "messages": [
        {"role": "user", "content": [TEXT, DOCUMENT]},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "red"}, USE]},
        {"role": "user", "content": [RESULT]},
    ],
    "tools": [{"name": "weather", "input_schema": CITY}],
    "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled"},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": CITY}},
    "max_tokens": 3,
    **SAMPLING,
}
OLLAMA = {
    "options": {"num_predict": 3, "seed": 1, "top_k": 5, "repeat_penalty": 1.1, "stop": ["x"]},
    "think": True,
    "keep_alive": "5m",
    "logprobs": True,
}
OLLAMA_CHAT = OLLAMA | {
    "format": CITY,
    "messages": [
        {"role": "user", "content": "red"},
        {"role": "assistant", "tool_calls": [{"function": {"name": "clock", "arguments": {}}}]},
        {"role": "tool", "tool_name": "clock", "content": "one"},
    ],
    "tools": TOOLS,
}
ROUTES = {
    "/api/chat": (OLLAMA_CHAT, ollama.ChatBody),
    "/api/generate": (
        OLLAMA | {"prompt": "red", "system": "blue", "context": [5]},
        ollama.GenerateBody,
    ),
    "/v1/chat/completions": (CHAT, ChatBody),
    "/v1/completions": (COMPLETION, CompletionBody),
    "/v1/responses": (RESPONSE, ResponsesBody),
    "/v1/messages": (MESSAGE, MessagesBody),
    "/v1/messages/count_tokens": (MESSAGE, MessagesBody),
    "/v1/responses/input_tokens": (RESPONSE, ResponsesBody),
    "/tokenize": (CHAT, ChatBody),
    "/detokenize": ({"tokens": [5, 6]}, CompletionBody),
}
ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 0.5, 2**31, 2**63, 2**64 - 1, -(2**63), 1e308, 1e-320),
    *("", " ", "\0", "\ufdd0", "🦩", "<|im_end|>", "{{ x }}", '"/\\', "{", "[" * 300 + "]" * 300),
    *([], {}, [None], [[]], [{}], {"": None}, {"id": "msg_1"}, {"$ref": "#"}, {"$ref": "none"}),
    *("required", "none", "item_reference", {"regex": "(a|"}, {"grammar": "start: start"}),
    orjson.Fragment(b"[" * 300 + b"]" * 300),
    orjson.Fragment(b"1" * 30),
]


def places(value):
    """Each container within a value, with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def damaged(valid, field_names, rng):
    body = orjson.loads(orjson.dumps(valid))
    for _ in range(rng.choice([1, 1, 2, 3])):
        found = list(places(body))
        (container, key), (other, other_key) = rng.choice(found), rng.choice(found)
        value = rng.choice(ODD_VALUES) if rng.random() < 0.7 else other[other_key]
        value = orjson.Fragment(orjson.dumps(value))
        action = rng.random()
        if action < 0.2:
            body[rng.choice(field_names)] = value
        elif action < 0.3 and isinstance(container, dict):
            container[str(other_key)] = value
        elif action < 0.45 and len(found) > 3:
            del container[key]
        else:
            container[key] = value
    return orjson.dumps(body)


@pytest.fixture(scope="module")
def servers(start_shared_server):
    """One for each way in which a conversation is fitted to a template."""
    started = []
    for model in ("no tools", "hermes", "llama", "mistral"):
        executor = ChatExecutor(model)
        executor.say(TWO_CALLS[model])
        started.append(start_shared_server(executor))
    return started


@pytest.mark.parametrize("route", ROUTES)
def test_no_body_causes_a_server_error(servers, route):
    valid, body_type = ROUTES[route]
    for server in servers:
        assert server.http.post(route, json=valid).status_code == 200
    rng, statuses = random.Random(route), set()
    for _ in range(ROUNDS if route in GENERATING_PATHS else ROUNDS // 3):
        body = damaged(valid, sorted(body_type.model_fields), rng)
        response = rng.choice(servers).http.post(route, content=body)
        assert response.status_code in (200, 400, 404), (body, response.text)
        assert not any(word in response.text for word in ("server_error", "api_error")), body
        statuses.add(response.status_code)
    assert {200, 400} <= statuses
