"""The real `ropeway serve` process, the real model and the stock `openai` client."""

import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import anthropic
import httpx
import openai
import pydantic
import pytest

from tests.support.chat_models import CITY, TOOLS
from tests.support.http_server import ROPEWAY, serve_process

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def connect(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def client():
    with serve_process(MODEL) as (_, url, _), connect(url) as client:
        yield client


def ask(client, question, **fields):
    messages = [{"role": "user", "content": question}]
    return client.chat.completions.create(model=MODEL, messages=messages, **fields)


def test_a_question_is_answered_whole_and_streamed(client):
    whole = ask(client, "What is the capital of France?", temperature=0)
    assert "Paris" in whole.choices[0].message.content
    assert whole.choices[0].finish_reason == "stop"
    *chunks, last = ask(
        client,
        "What is the capital of France?",
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
    )
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert streamed == whole.choices[0].message.content
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens > 0


class Capital(pydantic.BaseModel):
    city: str
    continent: Literal["Africa", "America", "Asia", "Europe", "Oceania"]


def test_each_client_parses_a_pydantic_model(client):
    question = "What is the capital of France, and on which continent is it? Answer in JSON."
    messages = [{"role": "user", "content": question}]
    greedy = {"model": MODEL, "extra_body": {"temperature": 0}}
    chat = client.chat.completions.parse(messages=messages, response_format=Capital, **greedy)
    response = client.responses.parse(input=messages, text_format=Capital, **greedy)
    with anthropic.Anthropic(base_url=str(client.base_url.join("/")), api_key="none") as other:
        message = other.messages.parse(
            messages=messages, output_format=Capital, max_tokens=64, **greedy
        )
    parsed = [chat.choices[0].message.parsed, response.output_parsed, message.parsed_output]
    assert parsed == [Capital(city="Paris", continent="Europe")] * 3


def test_a_tool_round_trip_on_a_template_that_knows_no_tools(client):
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    fields = {"model": MODEL, "tools": TOOLS[:1], "temperature": 0, "max_tokens": 60}
    first = client.chat.completions.create(messages=messages, tool_choice="required", **fields)
    [call] = first.choices[0].message.tool_calls
    assert first.choices[0].finish_reason == "tool_calls"
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "weather",
        {"city": "Oslo"},
    )
    result = {"role": "tool", "tool_call_id": call.id, "content": "Snow, 17 degrees below zero."}
    messages += [first.choices[0].message, result]
    assert (
        "17"
        in client.chat.completions.create(messages=messages, **fields).choices[0].message.content
    )


def test_a_required_call_says_length_whenever_the_limit_ended_it(client):
    fields = {"tools": TOOLS, "tool_choice": TOOLS[0], "temperature": 0}
    whole = ask(client, "Weather in Oslo?", **fields)
    assert json.loads(whole.choices[0].message.tool_calls[0].function.arguments).keys() == {
        *CITY["required"]
    }

    def finish_reason(limit):
        answer = ask(client, "Weather in Oslo?", max_tokens=limit, stream=limit % 2 == 0, **fields)
        return (answer if limit % 2 else list(answer)[-1]).choices[0].finish_reason

    with ThreadPoolExecutor(16) as pool:
        reasons = list(pool.map(finish_reason, range(1, 41)))
    cut = whole.usage.completion_tokens - 1
    assert reasons == ["length"] * cut + ["tool_calls"] * (40 - cut)


def test_a_seeded_answer_is_the_same_alone_and_among_others(client):
    def story(seed):
        fields = {"seed": seed, "temperature": 1, "max_tokens": 12, "logprobs": True}
        return ask(client, "Tell me a story.", **fields).choices[0]

    alone = [story(0), story(7)]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(story, range(8)))
    assert [together[0], together[7]] == alone
    assert len({choice.message.content for choice in together}) > 1


@pytest.mark.parametrize("odd", [{"temperature": 1e-40}, {"temperature": 1, "top_p": 1e-12}])
def test_vanishing_sampling_settings_are_greedy(client, odd):
    greedy = ask(client, "Name a colour.", temperature=0, max_tokens=6)
    assert ask(client, "Name a colour.", max_tokens=6, **odd).choices == greedy.choices


def test_scoring_a_text_gives_the_logprobs_it_was_generated_with(client):
    fields = {"model": MODEL, "echo": True, "logprobs": 1, "temperature": 0}
    made = client.completions.create(prompt="One, two, three,", max_tokens=6, **fields).choices[0]
    assert made.text.startswith("One, two, three, four")
    scored = client.completions.create(prompt=made.text, max_tokens=0, **fields).choices[0]
    assert scored.logprobs == made.logprobs


def test_flags_apply_and_the_exit_timeout_ends_streams():
    flags = "--served-model-name small --max-model-len 4000 --no-prefix-cache --threads 1"
    flags += " --exit-timeout-secs 0.2"
    with serve_process(SMALL_MODEL, *flags.split()) as (process, url, _), connect(url) as client:
        assert httpx.get(f"{url}/health").status_code == 200
        assert [(m.id, m.max_model_len) for m in client.models.list()] == [("small", 4000)]
        fields = {"model": "small", "prompt": "red " * 40, "extra_body": {"ignore_eos": True}}
        for _ in range(2):
            usage = client.completions.create(max_tokens=1, **fields).usage
            assert usage.prompt_tokens_details.cached_tokens == 0
        stream = client.completions.create(max_tokens=3900, stream=True, **fields)
        next(stream)
        process.terminate()
        with pytest.raises(openai.APIError) as caught:
            list(stream)
        assert caught.value.code == "shutting_down"
        assert process.wait(30) == 0
        assert "Traceback" not in process.stderr.read()


def only_line_of_failure(*arguments):
    run = subprocess.run([*ROPEWAY, "serve", *arguments], capture_output=True, text=True)
    assert run.returncode == 1
    [line] = run.stderr.splitlines()
    return line


def test_a_port_in_use_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        line = only_line_of_failure(SMALL_MODEL, "--port", port)
    assert line == f"error: Cannot listen on 127.0.0.1 port {port}: Address already in use."


def test_a_missing_model_is_one_line(tmp_path):
    assert "no-such" in only_line_of_failure(str(tmp_path / "no-such"), "--port", "0")
