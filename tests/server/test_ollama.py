"""Ollama's API, through its own client."""

import json
import math

import ollama
import pytest

from ropeway.batch.input_file import Line
from ropeway.batch.runner import run_lines
from ropeway.core.errors import InvalidRequestError
from ropeway.server.llm import answer
from ropeway.server.llm.ollama.keep_alive import keep_alive_s
from ropeway.serving.served_model import ServedModel
from tests.support.chat_models import CALLS, CITY, TOOLS, TWO_CALLS, ChatExecutor
from tests.support.fake_executor import RAISES

HELLO = [{"role": "user", "content": "hello"}]


def client_of(server):
    return ollama.Client(str(server.http.base_url), timeout=30)


@pytest.fixture(scope="module")
def client(server):
    return client_of(server)


@pytest.fixture(scope="module")
def thinker(start_shared_server):
    executor = ChatExecutor("hermes", max_model_len=2048)
    server = start_shared_server(executor)
    return server, client_of(server), executor.say


def test_a_chat_is_the_same_whole_and_streamed(server, client):
    whole = client.chat("fake:latest", HELLO)
    *parts, last = client.chat("fake", HELLO, stream=True)
    assert (
        whole.message.content == "".join(p.message.content for p in parts) == "one two three four"
    )
    assert (whole.model, whole.done_reason, last.done_reason) == ("fake:latest", "stop", "stop")
    assert not any(part.done for part in parts)
    usage = server.chat().usage
    for ending in (whole, last):
        assert (ending.prompt_eval_count, ending.eval_count) == (
            usage.prompt_tokens,
            usage.completion_tokens,
        )
        assert 0 < ending.eval_duration < ending.total_duration
    unasked = server.http.post("/api/chat", json={"model": "fake", "messages": HELLO})
    assert unasked.headers["content-type"] == "application/x-ndjson"


def test_options_reach_the_engine(server, client):
    same = {"temperature": 0.5, "top_k": 7.0, "top_p": 0.5, "min_p": 0.25, "seed": 3}
    others = {
        "num_predict": 2,
        "repeat_penalty": 1.5,
        "num_ctx": 9,
        "mirostat": None,
        "stop": ["x"],
    }
    with server.submissions() as submitted:
        reply = client.chat("fake", HELLO, options=same | others, logprobs=True, top_logprobs=1)
        assert client.chat("fake", HELLO, options={"num_predict": -1}).done_reason == "stop"
    assert {name: getattr(submitted[0], name) for name in same} == same
    assert (submitted[0].repetition_penalty, submitted[0].stop) == (1.5, ["x"])
    assert (reply.done_reason, len(reply.logprobs)) == ("length", 2)


def test_generate_is_templated_unless_raw_and_continues_its_context(server, client):
    with server.submissions() as submitted:
        first = client.generate("fake", "hello", system="red")
        client.chat("fake", [{"role": "system", "content": "red"}, *HELLO])
        client.generate("fake", "hello", system="red", context=first.context)
        raw = client.generate("fake", "hello", raw=True)
    templated, chatted, continued, plain = (request.prompt_token_ids for request in submitted)
    assert (first.response, raw.context) == ("one two three four", None)
    assert templated == chatted == first.context[: first.prompt_eval_count]
    assert continued == first.context + templated
    assert server.engine.model.tokenizer.decode(plain) == "hello"


def test_thoughts_and_calls_make_a_round_trip(thinker):
    server, client, say = thinker
    say(TWO_CALLS["hermes"])
    message = client.chat("fake", HELLO, tools=TOOLS, think=True).message
    parts = [part.message for part in client.chat("fake", HELLO, tools=TOOLS, stream=True)]
    assert message.thinking == "".join(part.thinking or "" for part in parts) == "red"
    assert message.tool_calls == [call for part in parts for call in part.tool_calls or ()]
    called = [(call.function.name, call.function.arguments) for call in message.tool_calls]
    assert called == [(name, json.loads(arguments)) for name, arguments in CALLS]

    say("blue")
    result = {"role": "tool", "tool_name": "weather", "content": "green"}
    with server.submissions() as submitted:
        reply = client.chat("fake", [*HELLO, message, result], tools=TOOLS, think=False)
    prompt = server.engine.model.tokenizer.decode(submitted[0].prompt_token_ids)
    assert (reply.message.content, prompt.count("<tool_call>")) == ("blue", 2)
    assert "green" in prompt
    assert prompt.endswith("</think>\n\n")
    assert client.show("fake").capabilities == ["completion", "tools", "thinking"]


def test_a_call_that_is_cut_short_is_not_made(thinker):
    server, client, say = thinker
    text = '<tool_call>\n{"name": "weather", "arguments": {"city": "red'
    say(text + ' green"}}\n</tool_call>')
    options = {"num_predict": len(server.engine.model.tokenizer.encode(text))}
    reply = client.chat("fake", HELLO, tools=TOOLS, options=options)
    assert (reply.done_reason, reply.message.tool_calls) == ("length", None)
    assert reply.message.content.endswith('{"city": "red')


@pytest.mark.parametrize("format_", ["json", CITY])
def test_a_format_binds_the_answer_and_not_the_thought(thinker, format_):
    _, client, say = thinker
    say('<think>\nred\n</think>\n\n{"city": "blue"} green')
    reply = client.generate("fake", "hello", format=format_)
    assert (reply.thinking, json.loads(reply.response)) == ("red", {"city": "blue"})


def test_the_client_reads_a_stream_that_is_kept_alive(server, client, monkeypatch):
    monkeypatch.setattr(answer, "KEEP_ALIVE_INTERVAL_S", 0)
    parts = client.generate("fake", "hello", stream=True)
    assert "".join(part.response for part in parts) == "one two three four"


def test_listings(server, client):
    assert [model.model for model in client.list().models] == ["fake:latest", "org/alias:latest"]
    [loaded] = client.ps().models
    assert (loaded.model, loaded.context_length) == ("fake:latest", 128)
    assert client.generate("fake").done_reason == "load"
    assert server.http.get("/api/version").json()["version"].count(".") == 2


@pytest.mark.parametrize(
    ("call", "status", "words"),
    [
        (lambda c: c.chat("/etc/model", HELLO), 404, "'fake'"),
        (lambda c: c.show("org/other"), 404, "'fake'"),
        (lambda c: c.generate("other", keep_alive=0), 404, "'fake'"),
        (lambda c: c.pull("org/other"), 403, "ropeway pull"),
        (lambda c: c.copy("fake", "other"), 403, "--config"),
        (lambda c: c.delete("fake"), 403, "ropeway rm"),
        (lambda c: c.chat("fake", HELLO, options={"top_p": 2}), 400, "options.top_p"),
        (lambda c: c.chat("fake", HELLO, keep_alive="soon"), 400, "keep_alive"),
        (lambda c: c.chat("fake", [{"role": "user", "images": [b"x"]}]), 400, "images"),
        (lambda c: c.generate("fake", "red", suffix="blue"), 400, "suffix"),
        (lambda c: c.generate("fake", "red", context=[-1]), 400, "context"),
        (lambda c: c.generate("fake", "red " * 200), 400, "128"),
        (lambda c: [*c.generate("fake", "red", context=[RAISES], stream=True)], -1, "fail"),
    ],
)
def test_errors(client, call, status, words):
    with pytest.raises(ollama.ResponseError) as raised:
        call(client)
    assert raised.value.status_code == status
    assert words in raised.value.error


def test_durations():
    seconds = {"1h30m": 5400, "1.5s": 1.5, "250ms": 0.25, "0": 0, 7: 7, -1: math.inf, None: None}
    seconds |= {"-1m": math.inf, "-1": math.inf, "-0s": 0}
    assert {value: keep_alive_s({"keep_alive": value}) for value in seconds} == seconds
    for value in ("", "5x", "m", "nan", True, [5]):
        with pytest.raises(InvalidRequestError):
            keep_alive_s({"keep_alive": value})


def test_a_batch_line_gets_its_text(server):
    model = ServedModel("fake", server.engine.pipeline, server.engine.backend)
    request = {"custom_id": "1", "url": "/api/chat", "body": {"messages": HELLO}}
    [result] = run_lines(model, [Line(1, "id", json.dumps(request), False)], 1)
    assert result["response"]["body"]["message"]["content"] == "one two three four"
