"""Overload, failures, and clients that leave or stall."""

import gzip
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from types import NoneType

import openai
import pytest
from openai.types import Completion

from ropeway import GenerationRequest
from ropeway.engine.scheduling.scheduler import StepScheduler
from ropeway.server.access import ApiKeys
from tests.support.fake_executor import RAISES, TOKENIZER, ScriptedExecutor
from tests.support.http_server import wait_until

ENDLESS = {"max_tokens": 900, "ignore_eos": True}
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@contextmanager
def held_at_step(executor, step_number):
    """Keeps the model inside that step, counted from now. Yields an event for its start."""
    reached, released, steps = threading.Event(), threading.Event(), []

    def hold(batch):
        steps.append(batch)
        if len(steps) == step_number:
            reached.set()
            released.wait()

    executor.before_step = hold
    try:
        yield reached
    finally:
        released.set()


@pytest.fixture
def executor():
    return ScriptedExecutor(TOKENIZER.encode("one two three four"))


def count(server, outcome):
    return server.engine.stats.requests_by_outcome[outcome]


@both_ways
@pytest.mark.parametrize("step_number", [2, 6], ids=["prefilling", "decoding"])
def test_leaving_aborts_a_running_request(start_server, executor, stream, step_number, caplog):
    server = start_server(executor, prefill_token_budget=16)
    with held_at_step(executor, step_number) as reached:
        with server.send_without_reading(prompt=[5] * 64, stream=stream, **ENDLESS):
            assert reached.wait(30)
        wait_until(lambda: count(server, "aborted") == 1)
    wait_until(lambda: server.engine.kv_free_pages == executor.page_count)
    assert server.engine.stats.ticks <= step_number
    assert not caplog.records


@both_ways
def test_leaving_aborts_a_queued_request(start_server, executor, stream):
    server = start_server(executor, max_in_flight=1)
    with held_at_step(executor, 1) as reached, server.send_without_reading():
        assert reached.wait(30)
        with server.send_without_reading(stream=stream):
            wait_until(lambda: server.engine.queue_size == 1)
        wait_until(lambda: count(server, "aborted") == 1)
        assert (server.engine.queue_size, server.engine.in_flight) == (0, 1)


def test_a_reader_that_stalls_holds_up_nobody_and_loses_nothing(start_server):
    executor = ScriptedExecutor(TOKENIZER.encode(" red") * 400)
    # Far more than the socket's buffers hold: every event repeats the model's name.
    server = start_server(executor, model_name="m" * 50_000)
    with server.send_without_reading(stream=True, max_tokens=400) as stalled:
        wait_until(lambda: count(server, "length") == 1)
        assert server.engine.kv_free_pages == executor.page_count
        assert server.complete(max_tokens=2).choices[0].text == " red red"
        with stalled.makefile("rb") as reader:
            events = takewhile(lambda line: line != b"data: [DONE]\n", reader)
            assert sum(b'" red"' in event for event in events) == 400


@pytest.fixture
def full_server(start_server, executor):
    server = start_server(executor, max_in_flight=1, max_queue_size=1)
    with held_at_step(executor, 1) as reached, server.send_without_reading():
        assert reached.wait(30)
        with server.send_without_reading():
            wait_until(lambda: server.engine.queue_size == 1)
            yield server


@both_ways
@pytest.mark.parametrize("prompt", ["red", [5]], ids=["text", "tokens"])
def test_a_full_queue_is_429(full_server, stream, prompt):
    with pytest.raises(openai.RateLimitError) as caught:
        full_server.complete(prompt, stream=stream)
    assert caught.value.response.headers["retry-after"] == "1"
    assert caught.value.code == "queue_full"
    assert count(full_server, "rejected") == 1


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("completions", {"prompt": "red"}),
        ("chat/completions", {"messages": [{"role": "user", "content": "red"}]}),
        ("responses", {"input": "red"}),
        ("messages", {"messages": [{"role": "user", "content": "red"}], "max_tokens": 4}),
    ],
)
def test_a_full_queue_refuses_without_tokenizing(full_server, monkeypatch, route, body):
    tokenized = []
    monkeypatch.setattr(TOKENIZER, "encode", lambda *text, **_: tokenized.append(text) or [5])
    response = full_server.http.post(f"/v1/{route}", json=body)
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    assert "The queue is full (1 waiting)" in response.json()["error"]["message"]
    assert (tokenized, count(full_server, "rejected")) == ([], 1)


def test_a_full_queue_counts_each_prompt_of_a_body(full_server):
    with pytest.raises(openai.RateLimitError):
        full_server.complete(["red", "green", "blue"])
    assert count(full_server, "rejected") == 3


def test_a_full_queue_still_names_a_bad_option_and_counts_tokens(full_server):
    with pytest.raises(openai.BadRequestError, match="top_p"):
        full_server.chat(top_p=7)
    messages = [{"role": "user", "content": "red"}]
    assert full_server.anthropic.messages.count_tokens(model="fake", messages=messages).input_tokens
    assert count(full_server, "rejected") == 0


@pytest.mark.parametrize(("queued", "urgent"), [("background", "normal"), ("normal", -1)])
def test_an_urgent_request_turns_a_queued_stream_away_with_429(
    start_server, executor, queued, urgent
):
    server = start_server(executor, max_in_flight=1, max_queue_size=1)
    with held_at_step(executor, 1) as reached, server.send_without_reading():
        assert reached.wait(30)
        with server.send_without_reading(stream=True, priority=queued) as displaced:
            wait_until(lambda: server.engine.queue_size == 1)
            with server.send_without_reading(priority=urgent):
                assert displaced.recv(12) == b"HTTP/1.1 429"


def test_a_queue_that_one_key_has_filled_has_room_for_another(start_server, executor):
    keys = ApiKeys(["greedy", "modest"])
    server = start_server(executor, access={"keys": keys}, max_in_flight=1, max_queue_size=2)
    with ThreadPoolExecutor() as pool, held_at_step(executor, 1) as reached:
        pool.submit(server.with_key("greedy").complete)
        assert reached.wait(30)
        queued = [pool.submit(server.with_key("greedy").complete) for _ in range(2)]
        wait_until(lambda: server.engine.queue_size == 2)
        with pytest.raises(openai.RateLimitError):
            server.with_key("greedy").complete()
        assert server.engine.activity.ended_traces[-1].prompt_tokens == 0
        newcomer = pool.submit(server.with_key("modest").complete)
        wait_until(lambda: count(server, "rejected") == 2)
    assert newcomer.result().choices
    assert {type(each.exception()) for each in queued} == {NoneType, openai.RateLimitError}


@both_ways
def test_an_admission_timeout_is_503(start_server, executor, stream):
    server = start_server(executor, admission_timeout_ms=1, admit_coalesce_ms=60_000)
    with pytest.raises(openai.InternalServerError) as caught:
        server.chat(stream=stream)
    assert (caught.value.status_code, caught.value.code) == (503, "admission_timeout")
    assert caught.value.request_id == server.engine.activity.ended_traces[-1].request_id


@both_ways
def test_a_model_failure_reaches_the_client_and_harms_no_later_request(start_server, stream):
    server = start_server(ScriptedExecutor([*TOKENIZER.encode("one"), RAISES]))
    with pytest.raises(openai.APIError, match="poisoned"):
        list(server.chat(stream=stream))
    assert server.chat(max_tokens=1).choices[0].message.content == "one"


def complete_compressed(server):
    body = gzip.compress(json.dumps({"prompt": "red " * 1024}).encode())
    headers = {"content-encoding": "gzip", "content-type": "application/json"}
    return Completion(**server.http.post("/v1/completions", content=body, headers=headers).json())


@pytest.mark.parametrize(
    "send",
    [
        lambda server: server.complete("red " * 1024),
        lambda server: server.complete(extra_body={"cache_salt": "not a quick field"}),
        complete_compressed,
        lambda server: server.chat(),
    ],
    ids=["long", "unusual", "compressed", "the first of its kind"],
)
def test_health_answers_while_a_prompt_is_being_tokenized(
    start_server, executor, monkeypatch, send
):
    reached, released = threading.Event(), threading.Event()

    def slow_encode(*arguments, **options):
        reached.set()
        released.wait(60)
        return [5]

    server = start_server(executor)
    server.complete()
    monkeypatch.setattr(TOKENIZER, "encode", slow_encode)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(send, server)
        assert reached.wait(30)
        assert server.http.get("/health").status_code == 200
        released.set()
        assert answer.result().usage.prompt_tokens == 1


@both_ways
def test_a_stuck_step_fails_health_and_its_requests(start_server, executor, stream):
    server = start_server(executor, step_timeout_ms=50)
    with held_at_step(executor, 1):
        with pytest.raises(openai.APIError, match="stuck"):
            list(server.chat(stream=stream))
        assert server.http.get("/health/live").json() == {"status": "failed"}


def test_a_worker_stuck_with_its_lock_and_a_full_queue_hangs_no_request(
    start_server, executor, monkeypatch
):
    server = start_server(executor, max_in_flight=1, max_queue_size=1, step_timeout_ms=200)
    released = threading.Event()

    def fill_the_queue(batch):
        server.engine.submit(GenerationRequest("red"))
        monkeypatch.setattr(StepScheduler, "commit", lambda *_: released.wait())

    executor.before_step = fill_the_queue
    server.engine.submit(GenerationRequest("red"))
    try:
        wait_until(lambda: not server.engine.is_alive)
        assert server.http.post("/v1/completions", json={"prompt": "red"}).status_code == 503
    finally:
        released.set()


def test_a_closed_engine_fails_health_and_requests(start_server, executor):
    server = start_server(executor)
    server.engine.close()
    for path in ("/health", "/health/live", "/v2/health/ready", "/v2/health/live"):
        assert server.http.get(path).status_code == 503
    assert server.http.post("/v1/completions", json={"prompt": "red"}).status_code == 503


@pytest.mark.parametrize("max_in_flight", [1, 2], ids=["queued", "prefilling"])
@pytest.mark.parametrize(
    ("route", "keep_alive", "end"),
    [
        ("chat/completions", ": keep-alive", "data: [DONE]"),
        ("responses", "event: response.in_progress", "event: response.completed"),
        ("messages", "event: ping", "event: message_stop"),
    ],
)
def test_a_waiting_stream_is_kept_alive(
    start_server, executor, monkeypatch, max_in_flight, route, keep_alive, end
):
    monkeypatch.setattr("ropeway.server.llm.answer.KEEP_ALIVE_INTERVAL_S", 0.01)
    server = start_server(executor, max_in_flight=max_in_flight)
    messages = [{"role": "user", "content": "red"}]
    body = {"stream": True, "input" if route == "responses" else "messages": messages}
    with ExitStack() as stack:
        with held_at_step(executor, 1) as reached:
            if max_in_flight == 1:
                stack.enter_context(server.send_without_reading())
                assert reached.wait(30)
            response = stack.enter_context(server.http.stream("POST", f"/v1/{route}", json=body))
            lines = response.iter_lines()
            assert all(keep_alive in lines for _ in range(3))
        assert end in lines


def test_a_retry_reuses_the_prefill_of_a_client_that_gave_up(start_server, executor):
    server = start_server(executor, prefill_token_budget=32)
    with held_at_step(executor, 4) as reached:
        with server.send_without_reading(prompt=[5] * 200, stream=True):
            assert reached.wait(30)
        wait_until(lambda: count(server, "aborted") == 1)
    assert server.complete([5] * 200).usage.prompt_tokens_details.cached_tokens >= 96
