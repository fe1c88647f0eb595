"""Tools and reasoning in all three dialects, through their own clients."""

import json

import anthropic
import openai
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.chat_models import CALLS, CITY, MODELS, TOOLS, TWO_CALLS, WEATHER, ChatExecutor

HELLO = [{"role": "user", "content": "hello"}]
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
ANTHROPIC_TOOLS = [
    {"name": "weather", "description": WEATHER["description"], "input_schema": CITY},
    {"name": "clock"},
]
THINKING = {"type": "enabled", "budget_tokens": 1024}
ROUTES = {
    "/v1/chat/completions": (
        {"messages": HELLO, "tools": TOOLS},
        ChatCompletion,
        ChatCompletionChunk,
    ),
    "/v1/responses": ({"input": "hello", "tools": FLAT_TOOLS}, Response, ResponseStreamEvent),
    "/v1/messages": (
        {"messages": HELLO, "tools": ANTHROPIC_TOOLS, "thinking": THINKING},
        Message,
        RawMessageStreamEvent,
    ),
}


@pytest.fixture(scope="module")
def saying(start_shared_server):
    """Gives the server of a model that has been told what to say."""
    started = {}

    def get(model, reply):
        if model not in started:
            executor = ChatExecutor(model)
            started[model] = executor, start_shared_server(executor)
        executor, server = started[model]
        executor.say(reply)
        return server

    return get


def chat_both_ways(server, **fields):
    fields = {"model": "fake", "messages": HELLO, **fields}
    whole = server.client.chat.completions.create(**fields).choices[0]
    with server.client.chat.completions.stream(**fields) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices[0]
    first, second = (
        (
            getattr(choice.message, "reasoning_content", None),
            choice.message.content,
            [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()],
            choice.finish_reason,
        )
        for choice in (whole, streamed)
    )
    assert first == second
    return first


@pytest.mark.parametrize("model", MODELS)
def test_calls_in_each_format(saying, model):
    reasoning = "red" if "red" in TWO_CALLS[model] else None
    server = saying(model, TWO_CALLS[model])
    assert chat_both_ways(server, tools=TOOLS) == (reasoning, None, CALLS, "tool_calls")
    assert chat_both_ways(server, tools=TOOLS, parallel_tool_calls=False)[2] == CALLS[:1]


def test_a_call_that_breaks_off_is_not_called_finished(saying):
    server = saying("hermes", TWO_CALLS["hermes"])
    assert chat_both_ways(server, tools=TOOLS, stop="city")[2:] == ([("weather", '{"')], "stop")
    length = server.chat(tools=TOOLS).usage.completion_tokens
    for limit in (*range(1, length, 9), length - 1):
        assert chat_both_ways(server, tools=TOOLS, max_tokens=limit)[3] == "length"


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("limit", [45, 500])
def test_every_shape_validates_against_the_clients_types(saying, route, limit):
    server = saying("hermes", TWO_CALLS["hermes"].replace("\n\n", "\n\nhello\n"))
    body, whole_type, event_type = ROUTES[route]
    body = body | {"max_output_tokens" if "input" in body else "max_tokens": limit}
    whole_type.model_validate_json(server.http.post(route, json=body).text, strict=True)
    lines = server.http.post(route, json=body | {"stream": True}).text.splitlines()
    events = [line.removeprefix("data: ") for line in lines if line.startswith("data: {")]
    assert len(events) > 5
    adapter = pydantic.TypeAdapter(event_type)
    for event in events:
        adapter.validate_json(event, strict=True)


def test_responses(saying):
    responses = saying("hermes", TWO_CALLS["hermes"] + "hello").client.responses
    fields = {"model": "fake", "input": "hello", "tools": FLAT_TOOLS}
    with responses.stream(**fields) as stream:
        events = list(stream)
        streamed = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = [event.delta for event in events if event.type.endswith(".delta")]
    assert "".join(deltas) == f"red{CALLS[0][1]}{{}}hello"
    for response in (responses.create(**fields), streamed):
        reasoning, *calls, _ = response.output
        assert (reasoning.content[0].text, response.output_text) == ("red", "hello")
        assert [(call.name, call.arguments) for call in calls] == CALLS
        assert response.usage.output_tokens_details.reasoning_tokens == 5
    cut = responses.create(**fields, max_output_tokens=3)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    with pytest.raises(openai.BadRequestError, match="conversation"):
        responses.create(**fields, conversation="any")


def messages_both_ways(server, **fields):
    fields = {"model": "fake", "messages": HELLO, "max_tokens": 500, **fields}
    whole = server.anthropic.messages.create(**fields)
    with server.anthropic.messages.stream(**fields) as stream:
        streamed = stream.get_final_message()
    keys = {"thinking", "text", "name", "input"}
    first, second = (
        (
            [block.model_dump(include=keys) for block in message.content],
            message.stop_reason,
            message.stop_sequence,
        )
        for message in (whole, streamed)
    )
    assert first == second
    return first


def test_messages(saying):
    server = saying("hermes", TWO_CALLS["hermes"])
    calls = [{"name": name, "input": json.loads(arguments)} for name, arguments in CALLS]
    answer = messages_both_ways(server, tools=ANTHROPIC_TOOLS, thinking=THINKING)
    assert answer == ([{"thinking": "red"}, *calls], "tool_use", None)
    server = saying("hermes", '<tool_call>{"name": "clock", "arguments": {oops}}')
    assert messages_both_ways(server, tools=ANTHROPIC_TOOLS) == (calls[1:], "end_turn", None)
    server = saying("hermes", f'<tool_call>{{"name": "clock", "arguments": {{"n": {2**70}}}}}')
    call = {"name": "clock", "input": {"n": 2**70}}
    assert messages_both_ways(server, tools=ANTHROPIC_TOOLS) == ([call], "tool_use", None)
    server = saying("hermes", "one two three")
    assert messages_both_ways(server) == ([{"text": "one two three"}], "end_turn", None)
    assert messages_both_ways(server, max_tokens=1) == ([{"text": "one"}], "max_tokens", None)
    stopped = messages_both_ways(server, stop_sequences=["five", "wo th"])
    assert stopped == ([{"text": "one t"}], "stop_sequence", "wo th")


def prompt_of(server, route, body):
    """The text that reaches the model."""
    with server.submissions() as submitted:
        response = server.http.post(route, json=body)
    assert response.status_code == 200, response.text
    return server.engine.model.tokenizer.decode(submitted[0].prompt_token_ids)


@pytest.mark.parametrize("model", MODELS)
def test_a_round_trip_gives_one_prompt_in_every_dialect(saying, model):
    server = saying(model, "hello")
    chat = [{"role": "system", "content": "blue"}, *HELLO, {"role": "assistant", "tool_calls": []}]
    items, uses, results = [*HELLO], [], []
    for name, arguments in CALLS:
        function = {"name": name, "arguments": arguments}
        chat[2]["tool_calls"].append({"id": name, "type": "function", "function": function})
        chat.append({"role": "tool", "tool_call_id": name, "content": f"{name} says 7"})
        items.append({"type": "function_call", "call_id": name, **function})
        uses.append({"type": "tool_use", "id": name, "name": name, "input": json.loads(arguments)})
        results.append({"type": "tool_result", "tool_use_id": name, "content": f"{name} says 7"})
    items += [
        {"type": "function_call_output", "call_id": name, "output": f"{name} says 7"}
        for name, _ in CALLS
    ]
    turns = [*HELLO, {"role": "assistant", "content": uses}, {"role": "user", "content": results}]
    histories = [
        {"messages": chat},
        {"instructions": "blue", "input": items},
        {"system": "blue", "messages": turns},
    ]
    bodies = {route: ROUTES[route][0] | h for route, h in zip(ROUTES, histories, strict=True)}
    [prompt] = {prompt_of(server, route, body) for route, body in bodies.items()}
    for words in (WEATHER["description"], CALLS[0][1], "weather says 7", "clock says 7"):
        assert words in prompt
    tokens = server.http.post("/tokenize", json=bodies["/v1/chat/completions"]).json()
    assert server.http.post("/detokenize", json=tokens).json() == {"prompt": prompt}
    count = server.anthropic.messages.count_tokens(model="fake", **bodies["/v1/messages"])
    assert count.input_tokens == tokens["count"]


@pytest.mark.parametrize("model", ["hermes", "always thinks"])
@pytest.mark.parametrize(
    ("route", "fields", "thinks"),
    [
        ("/v1/chat/completions", {}, True),
        ("/v1/chat/completions", {"reasoning_effort": "none"}, False),
        ("/v1/chat/completions", {"chat_template_kwargs": {"enable_thinking": False}}, False),
        ("/v1/responses", {"reasoning": {"effort": "none"}}, False),
        ("/v1/messages", {}, True),
        ("/v1/messages", {"thinking": None}, False),
    ],
)
def test_reasoning_switches(saying, model, route, fields, thinks):
    prompt = prompt_of(saying(model, "hello"), route, ROUTES[route][0] | fields)
    assert prompt.endswith("</think>\n\n") != thinks


def test_a_request_overrides_the_default_template_arguments(start_server):
    server = start_server(ChatExecutor("hermes"), template_arguments={"enable_thinking": False})
    route, body = "/v1/chat/completions", {"messages": HELLO}
    assert "</think>" in prompt_of(server, route, body)
    assert "</think>" not in prompt_of(server, route, body | {"reasoning_effort": "low"})


def test_an_answer_can_be_begun_for_the_model(saying):
    server = saying("hermes", "hello")
    body = {"messages": [*HELLO, {"role": "assistant", "content": "red"}]}
    chat = prompt_of(server, "/v1/chat/completions", body | {"continue_final_message": True})
    assert chat == prompt_of(server, "/v1/messages", body)
    assert chat.endswith("assistant\nred")


def test_tool_choice_narrows_what_the_model_is_offered(saying):
    server, route = saying("hermes", "hello"), "/v1/chat/completions"
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    for choice, names in (("none", []), (allowed, ["clock"]), ("auto", ["weather", "clock"])):
        prompt = prompt_of(server, route, ROUTES[route][0] | {"tool_choice": choice})
        assert [name for name, _ in CALLS if name in prompt] == names


@pytest.mark.parametrize("route", ROUTES)
def test_a_hosted_tool_is_skipped_with_a_warning(saying, route, caplog):
    server, body = saying("hermes", "hello"), ROUTES[route][0]
    hosted = body | {"tools": [{"type": f"search{route}"}, *body["tools"]]}
    assert prompt_of(server, route, hosted) == prompt_of(server, route, body)
    assert f"search{route}" in caplog.text


def test_each_dialect_words_an_overflow_in_its_own_way(server):
    text = "red" + " red" * 200
    with pytest.raises(openai.BadRequestError, match="your messages resulted in 2") as caught:
        server.chat(text)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="exceeds the context window") as caught:
        server.client.responses.create(model="fake", input=text)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")
    with pytest.raises(
        anthropic.BadRequestError, match=r"too long: \d+ tokens > 127 max"
    ) as caught:
        messages_both_ways(server, messages=[{"role": "user", "content": text}])
    anthropic.types.ErrorResponse.model_validate(caught.value.body, strict=True)


@pytest.mark.parametrize(
    ("model", "parallel", "count"),
    [("no tools", None, 1), ("no tools", True, 2), ("mistral", None, 2), ("mistral", False, 1)],
)
def test_a_forced_call_is_single_unless_asked_where_the_model_knows_no_format(
    saying, model, parallel, count
):
    server = saying(model, TWO_CALLS[model])
    chosen = {} if parallel is None else {"parallel_tool_calls": parallel}
    answer = chat_both_ways(server, tools=TOOLS, tool_choice="required", **chosen)
    assert answer[2:] == (CALLS[:count], "tool_calls")
    response = server.client.responses.create(
        model="fake", input="hello", tools=FLAT_TOOLS, tool_choice="required", **chosen
    )
    assert (len(response.output), response.parallel_tool_calls) == (count, count > 1)
    choice = {"type": "any"} | ({"disable_parallel_tool_use": not parallel} if chosen else {})
    assert len(messages_both_ways(server, tools=ANTHROPIC_TOOLS, tool_choice=choice)[0]) == count


def test_claude_codes_changing_first_line_does_not_reach_the_prompt(server):
    texts = ["x-anthropic-billing-header: cc_version=2; cch=4f2a1;", "blue"]
    blocks = [{"type": "text", "text": text} for text in texts]
    prompts = {
        prompt_of(server, "/v1/messages", {"messages": HELLO, "system": system})
        for system in (blocks, "\n".join(texts), "blue")
    }
    assert len(prompts) == 1


def test_text_documents_and_refusals_are_read_as_text(server):
    document = {"type": "document", "title": "red", "source": {"type": "text", "data": "blue"}}
    body = {"messages": [{"role": "user", "content": [document]}]}
    assert "user\nred\nblue<" in prompt_of(server, "/v1/messages", body)
    refused = {"role": "assistant", "content": [{"type": "refusal", "refusal": "pink"}]}
    body = {"messages": [*HELLO, refused, *HELLO]}
    assert "assistant\npink<" in prompt_of(server, "/v1/chat/completions", body)


def test_responses_counts_input_tokens(server):
    fields = {"model": "fake", "input": "hello", "instructions": "blue"}
    counted = server.client.responses.input_tokens.count(**fields)
    assert counted.input_tokens == server.client.responses.create(**fields).usage.input_tokens


def test_anthropics_client_gets_models_in_its_own_shape(server):
    listed = [model.to_dict(mode="json") for model in server.anthropic.models.list()]
    assert [anthropic.types.ModelInfo.model_validate(m).id for m in listed] == ["fake", "org/alias"]
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        server.anthropic.models.retrieve("other")
