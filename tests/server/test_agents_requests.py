"""The tools, blocks and spellings that agents and other servers' clients send."""

import json

import pydantic
import pytest
from openai.types.responses import ResponseItemList, ResponseStreamEvent

from tests.server.test_dialects import ANTHROPIC_TOOLS, FLAT_TOOLS, HELLO, THINKING, prompt_of
from tests.support.chat_models import TWO_CALLS, ChatExecutor

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: HUNK+"},
}
NAMESPACE = {"type": "namespace", "name": "sky", "description": "Above.", "tools": FLAT_TOOLS}
DIFF = '- "a"\n+ b'


def calling(*calls):
    written = (json.dumps({"name": name, "arguments": arguments}) for name, arguments in calls)
    return "".join(f"<tool_call>\n{call}\n</tool_call>" for call in written)


@pytest.fixture(scope="module")
def saying(start_shared_server):
    executor = ChatExecutor("hermes")
    server = start_shared_server(executor)
    return lambda reply: executor.say(reply) or server


def events_of(server, route, body):
    lines = server.http.post(route, json=body | {"stream": True}).text.splitlines()
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


def test_namespaced_and_custom_calls_come_back_as_they_were_declared(saying):
    reply = calling(("sky__weather", {"city": "Oslo"}), ("patch", {"input": DIFF}))
    server, body = saying(reply), {"input": HELLO, "tools": [NAMESPACE, PATCH]}
    events = events_of(server, "/v1/responses", body)
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    for event in events:
        adapter.validate_json(json.dumps(event), strict=True)
    assert [e["delta"] for e in events if e["type"].endswith("input.delta")] == [DIFF]
    for response in (events[-1]["response"], server.http.post("/v1/responses", json=body).json()):
        weather, patch = response["output"]
        assert (weather["namespace"], weather["name"]) == ("sky", "weather")
        assert (patch["type"], patch["input"]) == ("custom_tool_call", DIFF)
        assert response["tools"] == body["tools"]
    results = [
        {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": call["name"] * 2}
        for call in (weather, patch)
    ]
    again = body | {"input": [*HELLO, weather, patch, *results]}
    prompt = prompt_of(server, "/v1/responses", again)
    assert prompt.count('"sky__weather"') == 2
    for words in ("Above.", "HUNK+", json.dumps(DIFF), "weatherweather", "patchpatch"):
        assert words in prompt


@pytest.mark.parametrize(
    ("choice", "offered"),
    [
        ({"type": "custom", "name": "patch"}, ["patch"]),
        ({"type": "function", "name": "clock"}, ["sky__clock"]),
        (
            {"type": "allowed_tools", "mode": "auto", "tools": [NAMESPACE]},
            ["sky__weather", "sky__clock"],
        ),
    ],
)
def test_tool_choice_names_them(saying, choice, offered):
    body = {"input": "hello", "tools": [NAMESPACE, PATCH], "max_output_tokens": 1}
    with (server := saying("hello")).submissions() as submitted:
        server.http.post("/v1/responses", json=body | {"tool_choice": choice})
    assert list(submitted[0].reply_format.functions) == offered


def test_a_custom_tool_in_a_chat(saying):
    server = saying(calling(("patch", {"input": DIFF})))
    tools = [{"type": "custom", "custom": {"name": "patch"}}]
    message = server.chat(tools=tools).choices[0].message
    assert message.tool_calls[0].custom.input == DIFF
    events = events_of(server, CHAT, {"messages": HELLO, "tools": tools})
    calls = [call for e in events for call in e["choices"][0]["delta"].get("tool_calls", ())]
    assert "".join(call["custom"]["input"] for call in calls) == DIFF
    assert json.dumps(DIFF) in prompt_of(server, CHAT, {"messages": [*HELLO, message.to_dict()]})


def test_a_custom_tools_regex_is_enforced(saying):
    tool = PATCH | {"format": {"type": "grammar", "syntax": "regex", "definition": 'a"\\n|pink'}}
    for said, expected in (('a"\n', 'a"\n'), ("pinky", "pink"), ("pond", "pink")):
        responses = saying(calling(("patch", {"input": said}))).client.responses
        reply = responses.create(model="fake", input="hello", tools=[tool], max_output_tokens=99)
        assert reply.output[0].input == expected


@pytest.mark.parametrize(
    ("kind", "name", "arguments"),
    [
        ("bash_20250124", "bash", {"command": "ls"}),
        ("text_editor_20250124", "str_replace_editor", {"command": "undo_edit", "path": "a"}),
        (
            "text_editor_20250728",
            "str_replace_based_edit_tool",
            {"command": "view", "path": "a", "view_range": [1, -1]},
        ),
        ("memory_20250818", "memory", {"command": "rename", "old_path": "a", "new_path": "b"}),
    ],
)
def test_anthropics_tools_that_the_client_runs_can_be_called(saying, kind, name, arguments):
    reply = saying(calling((name, arguments))).anthropic.messages.create(
        model="fake",
        messages=HELLO,
        max_tokens=200,
        tools=[{"type": kind, "name": name}],
        tool_choice={"type": "tool", "name": name},
    )
    assert [(block.name, block.input) for block in reply.content] == [(name, arguments)]


def test_tools_that_come_later_can_be_called_and_leave_the_prompts_start_alone(saying):
    server = saying(calling(("patch", {"input": DIFF})))
    body = {"input": HELLO, "tools": FLAT_TOOLS}
    more = {"type": "additional_tools", "role": "developer", "tools": [PATCH]}
    later = body | {"input": [*HELLO, more]}
    first, second = (prompt_of(server, "/v1/responses", b) for b in (body, later))
    assert second.startswith(first.removesuffix("assistant\n"))
    assert "HUNK+" in second
    assert server.http.post("/v1/responses", json=later).json()["output"][0]["input"] == DIFF


def test_the_work_of_hosted_tools_is_read_as_text(saying):
    search = {"type": "web_search_call", "id": "ws_1", "action": {"query": "snow"}}
    body = {"input": [*HELLO, search, *HELLO], "text": {"verbosity": "low"}}
    prompt = prompt_of(saying("hello"), "/v1/responses", body)
    assert 'assistant\n[web_search_call] {"action": {"query": "snow"}}<' in prompt
    assert "system\nKeep your answers short.<" in prompt

    page = {"type": "web_search_result", "url": "where", "encrypted_content": "secret"}
    found = {"type": "search_result", "source": "atlas", "title": "Oslo"}
    found["content"] = [{"type": "text", "text": "cold"}]
    work = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "snow"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [page]},
        {"type": "tool_use", "id": "t", "name": "clock", "input": {}},
    ]
    result = {"type": "tool_result", "tool_use_id": "t"}
    result["content"] = [{"type": "tool_reference", "tool_name": "weather"}, found]
    turns = [{"role": "assistant", "content": work}, {"role": "user", "content": [result, found]}]
    prompt = prompt_of(saying("hello"), "/v1/messages", {"messages": HELLO + turns})
    assert prompt.count("Oslo\natlas\ncold") == 2
    assert all(words in prompt for words in ("snow", "where", "The tool weather"))
    assert "secret" not in prompt


def test_a_chat_may_hold_calls_in_their_oldest_form(saying):
    call = {"role": "assistant", "function_call": {"name": "clock", "arguments": "{}"}}
    messages = [*HELLO, call, {"role": "function", "name": "clock", "content": "noon"}]
    prompt = prompt_of(saying("hello"), CHAT, {"messages": messages})
    assert '<tool_call>{"name": "clock"' in prompt
    assert "tool\nnoon" in prompt


def test_an_earlier_refusal_is_shown(saying):
    messages = [*HELLO, {"role": "assistant", "content": None, "refusal": "pink"}, *HELLO]
    assert "assistant\npink<" in prompt_of(saying("hello"), CHAT, {"messages": messages})


def test_reasoning_survives_clients_that_keep_only_what_is_signed_or_encrypted(saying):
    server = saying(TWO_CALLS["hermes"].replace("red", "pink"))
    body = {"input": HELLO, "tools": FLAT_TOOLS, "include": ["reasoning.encrypted_content"]}
    thought, call, _ = server.http.post("/v1/responses", json=body).json()["output"]
    kept = {"type": "reasoning", "summary": [], "encrypted_content": thought["encrypted_content"]}
    assert "pink" in prompt_of(server, "/v1/responses", body | {"input": [*HELLO, kept, call]})
    fields = {"model": "fake", "messages": HELLO, "max_tokens": 500, "thinking": THINKING}
    with server.anthropic.messages.stream(**fields, tools=ANTHROPIC_TOOLS) as stream:
        assert stream.get_final_message().content[0].signature


def test_input_items_are_listed_page_by_page(saying):
    server = saying("red")
    responses = server.client.responses
    first = responses.create(model="fake", input="one")
    turns = [{"role": "assistant", "content": "two"}, {"role": "user", "content": "three"}]
    second = responses.create(model="fake", input=turns, previous_response_id=first.id)
    for order, step in (("asc", 1), ("desc", -1)):
        items = responses.input_items.list(second.id, limit=3, order=order)
        assert [item.content[0].text for item in items] == ["one", "red", "two", "three"][::step]
    path = f"/v1/responses/{second.id}/input_items"
    ResponseItemList.model_validate_json(server.http.get(path).text, strict=True)
    for query in ({"limit": 0}, {"order": "up"}, {"after": "absent"}):
        assert [server.http.get(path, params=query).json()["error"]["param"]] == list(query)
    assert server.http.get("/v1/responses/absent/input_items").status_code == 404


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"grammar": 'root ::= "blue"'}, "blue"),
        ({"guided_grammar": 'start: "blue"'}, "blue"),
        ({"guided_choice": ["blue"]}, "blue"),
        ({"guided_regex": "blue"}, "blue"),
        ({"guided_json": '{"const": 7}'}, "7"),
        ({"json_schema": {"const": 7}}, "7"),
        ({"grammar": "", "n_predict": 2, "max_tokens": 3}, "one two"),
        ({"n_predict": -1, "max_tokens": 1}, "one"),
        ({"max_new_tokens": 1}, "one"),
        ({"max_tokens": -1}, "one two three four"),
    ],
)
def test_a_peers_spelling(saying, fields, text):
    server = saying("one two three four")
    quiet = fields | {"think": False, "messages": HELLO}
    assert server.http.post(CHAT, json=quiet).json()["choices"][0]["message"]["content"] == text
    answer = server.http.post(TEXT, json=fields | {"prompt": "red"}).json()
    assert answer["choices"][0]["text"] == text


def test_no_limit_lifts_the_default_of_a_text_completion(saying):
    server = saying("red" + " red" * 19)
    for field in ("max_tokens", "n_predict"):
        assert server.complete(extra_body={field: -1}).usage.completion_tokens == 21


@pytest.mark.parametrize(
    ("off", "on"),
    [
        ({"think": False}, {"think": "high"}),
        ({"thinking": False}, {"reasoning": "low"}),
        ({"enable_thinking": False}, {"enable_thinking": True}),
        ({"reasoning": {"enabled": False}}, {"reasoning": {"effort": "low"}}),
        ({"thinking": {"type": "disabled"}}, {"thinking": {"type": "enabled"}}),
    ],
)
def test_a_peers_switch_for_reasoning(saying, off, on):
    prompts = (prompt_of(saying("hello"), CHAT, {"messages": HELLO} | each) for each in (off, on))
    assert ["</think>" in prompt for prompt in prompts] == [True, False]


def test_token_ids_are_returned_where_vllm_puts_them(saying):
    server, asked = saying("one two"), {"return_token_ids": True}
    for route, body in ((CHAT, {"messages": HELLO, **asked}), (TEXT, {"prompt": "red", **asked})):
        with server.submissions() as submitted:
            whole, events = (
                server.http.post(route, json=body).json(),
                events_of(server, route, body),
            )
        for answer in (whole, events[0]):
            place = answer if route == CHAT else answer["choices"][0]
            assert place["prompt_token_ids"] == submitted[0].prompt_token_ids
        streamed = [id_ for event in events for id_ in event["choices"][0].get("token_ids", ())]
        assert whole["choices"][0]["token_ids"] == streamed
        assert server.engine.model.tokenizer.decode(streamed) == "one two<|im_end|>"
