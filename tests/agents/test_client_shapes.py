"""Tool loops in the shapes that real clients send: each finishes, and lives on the prefix cache.

`real_clients` runs the clients themselves.
"""

import json
import uuid

import httpx
import pytest

from ropeway import InferenceEngine
from tests.agents.scripted_agent import DONE, ScriptedAgent, cached_shares, recorded_results
from tests.support.http_server import serving
from tests.support.services import service_of
from tests.support.tokenizers import byte_level_backend

RULES, TASK = "Work in small steps. " * 15, "Copy the file."
SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {"command": {"type": "string"}},
    "required": ["command"],
    "additionalProperties": False,
}
SHELL = {"name": "shell", "description": "Runs a command.", "parameters": SCHEMA}
CACHED = {"cache_control": {"type": "ephemeral"}}


def text(words, kind="text", **fields):
    return {"type": kind, "text": words, **fields}


def compact(arguments):
    return json.dumps(json.loads(arguments), separators=(",", ":"))


def claude_code(post):
    """A line that changes at the top, and a system message after the user's."""
    messages = [
        {"role": "user", "content": [text("<note>Be brief.</note>"), text(TASK)]},
        {"role": "system", "content": "The folder is /project."},
    ]
    while True:
        billing = f"x-anthropic-billing-header: cc_version=1.{uuid.uuid4().hex}; cc_entrypoint=cli;"
        reply = post(
            "/v1/messages?beta=true",
            system=[text(billing), text(RULES, **CACHED)],
            messages=messages,
            tools=[{"name": "shell", "description": "Runs a command.", "input_schema": SCHEMA}],
            max_tokens=32_000,
            metadata={"user_id": "{}"},
            thinking={"type": "adaptive", "display": "omitted"},
            output_config={"effort": "high"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        )
        last = reply["content"][-1]
        if reply["stop_reason"] != "tool_use":
            return last["text"]
        result = {"type": "tool_result", "tool_use_id": last["id"], "is_error": False}
        messages.append({"role": "assistant", "content": reply["content"]})
        messages.append({"role": "user", "content": [{**result, "content": "ok", **CACHED}]})


def responses_loop(post, items, **fields):
    while True:
        output = post("/v1/responses", input=items, **fields)["output"]
        if (last := output[-1])["type"] != "function_call":
            return last["content"][0]["text"]
        items += [{**each, "encrypted_content": None} for each in output[:-1]]
        items.append({**last, "arguments": compact(last["arguments"])})
        items.append({"type": "function_call_output", "call_id": last["call_id"], "output": ""})


def codex(post):
    """Two developer's messages, two of the user's, and tools that are not plain functions."""
    said = [("developer", RULES), ("developer", "Ask first."), ("user", "<cwd/>"), ("user", TASK)]
    items = [
        {"type": "message", "id": f"msg_{i}", "role": role, "content": [text(words, "input_text")]}
        for i, (role, words) in enumerate(said)
    ]
    inner = {"type": "function", "name": "list", "parameters": {"type": "object"}}
    tools = [
        {"type": "function", "strict": False, **SHELL},
        {"type": "namespace", "name": "plans", "description": "Plans.", "tools": [inner]},
        {"type": "web_search", "external_web_access": False},
    ]
    return responses_loop(
        post,
        items,
        tools=tools,
        tool_choice="auto",
        parallel_tool_calls=True,
        reasoning={"summary": "auto"},
        include=["reasoning.encrypted_content"],
        store=False,
        prompt_cache_key="thread",
        client_metadata={"turn_id": "1"},
    )


def frameworks_on_responses(post):
    """As openai-agents and pydantic-ai do, with strict tools."""
    tools = [{"type": "function", "strict": True, **SHELL}]
    items = [{"role": "user", "content": TASK}]
    return responses_loop(post, items, instructions=RULES, tools=tools, include=[])


def opencode_and_frameworks_on_chat(post):
    """The reasoning comes back, and the arguments are written again without spaces."""
    messages = [{"role": "system", "content": RULES}, {"role": "user", "content": TASK}]
    tools = [{"type": "function", "function": {"strict": True, **SHELL}}]
    while True:
        answer = post("/v1/chat/completions", messages=messages, tools=tools, tool_choice="auto")
        reply = answer["choices"][0]["message"]
        if "tool_calls" not in reply:
            return reply["content"]
        [call] = reply["tool_calls"]
        call["function"]["arguments"] = compact(call["function"]["arguments"])
        messages += [reply, {"role": "tool", "tool_call_id": call["id"], "content": ""}]


@pytest.fixture(scope="module")
def served():
    model = ScriptedAgent(byte_level_backend(), 4096)
    model.calls = [("shell", {"command": command}) for command in ("ls", "cp a b")]
    with InferenceEngine(model) as engine, serving(service_of(engine)) as url:
        yield url, recorded_results(engine)


@pytest.mark.parametrize(
    "client", [claude_code, codex, frameworks_on_responses, opencode_and_frameworks_on_chat]
)
def test_a_tool_loop_finishes_and_each_turn_finds_the_last_in_the_cache(served, client):
    url, results = served
    results.clear()
    with httpx.Client(base_url=url, timeout=60) as http:

        def post(route, **fields):
            assert len(results) < 3, "the loop does not end"
            response = http.post(route, json={"model": "fake", **fields})
            assert response.status_code == 200, response.text
            return response.json()

        assert client(post) == DONE
    assert len(results) == 3
    assert min(cached_shares(results)) >= 0.95
