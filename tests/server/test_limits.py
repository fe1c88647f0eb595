"""At each stated limit a request is served, and past it refused with the cause."""

import gzip
import zlib

import orjson
import pytest

from ropeway.server.asgi import http_server
from ropeway.server.http import connection
from ropeway.server.http.connection import MAX_HEAD_BYTES
from ropeway.server.http.json_io import MAX_BODY_BYTES, MAX_JSON_CONTAINERS, MAX_JSON_DEPTH
from tests.support.fake_executor import TOKENIZER, ScriptedExecutor
from tests.support.http_server import wait_until

TEXT = "/v1/completions"
BODY = b'{"prompt": "red", "max_tokens": 1}'


def refusal(response):
    return response.status_code, response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("as_sent", "encoding"),
    [
        (bytes, "identity"),
        (lambda body: iter([body]), "identity"),
        (lambda body: gzip.compress(body, 1), "gzip"),
        (lambda body: zlib.compress(body, 1), "deflate"),
    ],
    ids=["sized", "chunked", "gzip", "deflate"],
)
def test_body_size(server, as_sent, encoding):
    def post(size_bytes):
        headers = {"content-encoding": encoding}
        return server.http.post(TEXT, content=as_sent(BODY.ljust(size_bytes)), headers=headers)

    assert post(MAX_BODY_BYTES).status_code == 200
    assert refusal(post(MAX_BODY_BYTES + 1)) == (413, "The request body is larger than 8 MiB.")


@pytest.mark.parametrize(("encoding", "status"), [("gzip", 400), ("br", 415)])
def test_an_encoding_that_cannot_be_read(server, encoding, status):
    found, message = refusal(
        server.http.post(TEXT, content=BODY, headers={"content-encoding": encoding})
    )
    assert (found, encoding in message) == (status, True)


def test_json_depth_even_where_the_answer_repeats_it(server):
    def post(depth):
        nested = orjson.Fragment(b"[" * (depth - 4) + b"]" * (depth - 4))
        tool = {"type": "function", "name": "a", "parameters": {"default": nested}}
        body = {"input": "red", "tools": [tool], "tool_choice": "none"}
        return server.http.post("/v1/responses", content=orjson.dumps(body))

    assert post(MAX_JSON_DEPTH).status_code == 200
    assert refusal(post(MAX_JSON_DEPTH + 1)) == (400, "The JSON is nested more than 128 deep.")


def test_json_parts(server):
    def post(count):
        return server.http.post(TEXT, json={"prompt": "red", "metadata": [[]] * (count - 2)})

    assert post(MAX_JSON_CONTAINERS).status_code == 200
    assert "100,000 objects and arrays" in refusal(post(MAX_JSON_CONTAINERS + 1))[1]


def test_logprobs_in_all(start_server):
    server = start_server(ScriptedExecutor([], page_count=128))
    body = {"prompt": "red", "n": 128, "logprobs": 20}
    assert server.http.post(TEXT, json=body | {"max_tokens": 1488}).status_code == 200
    status, message = refusal(server.http.post(TEXT, json=body | {"max_tokens": 1489}))
    assert (status, "4,000,000" in message) == (400, True)


def test_a_stored_conversation_cannot_grow_in_fields_that_no_template_shows(server):
    body = {"input": [{"role": "user", "content": "red", "note": "x" * (MAX_BODY_BYTES // 2)}]}
    for _ in range(2):
        body["previous_response_id"] = server.http.post("/v1/responses", json=body).json()["id"]
    assert "8 MiB" in refusal(server.http.post("/v1/responses", json=body))[1]


@pytest.mark.parametrize("ending", [b"\r\n\r\n", b""], ids=["whole", "endless"])
def test_head_size(server, ending):
    assert (
        server.http.get("/health", headers={"a": "x" * (MAX_HEAD_BYTES - 999)}).status_code == 200
    )
    with server.connect() as client, client.makefile("rb") as reader:
        client.sendall(b"GET /health HTTP/1.1\r\na: " + b"x" * MAX_HEAD_BYTES + ending)
        assert reader.readline().startswith(b"HTTP/1.1 400")
        assert b"larger than 64 KiB" in reader.read1()


@pytest.fixture
def impatient(monkeypatch):
    """Silence is too long at the second sweep, and sweeps come with every tick."""
    monkeypatch.setattr(connection, "MAX_SILENCE_S", 0.15)
    monkeypatch.setattr(http_server, "_TICKS_PER_SWEEP", 1)


def test_a_silent_client_is_dropped_but_not_one_that_waits_for_us(start_server, impatient):
    server = start_server("one", admit_coalesce_ms=3_600_000, max_in_flight=2)
    head = b"POST /v1/completions HTTP/1.1\r\nContent-Length: 9\r\n\r\n"
    with server.send_without_reading() as waiting:
        for sent in (b"", head[:20], head + b"{"):
            with server.connect() as silent:
                silent.sendall(sent)
                assert silent.recv(1) == b""
        with server.send_without_reading():  # Now the burst is whole.
            assert waiting.recv(12) == b"HTTP/1.1 200"


def start_wordy_server(start_server):
    """Its streams soon fill a socket's buffers: every event repeats the model's name."""
    executor = ScriptedExecutor(TOKENIZER.encode(" red") * 100_000, page_count=4096)
    return start_server(executor, model_name="m" * 200_000, speculate="off")


def test_a_client_that_reads_nothing_is_dropped(start_server, impatient):
    server = start_wordy_server(start_server)
    with server.send_without_reading(stream=True, max_tokens=60_000):
        wait_until(lambda: server.engine.stats.requests_by_outcome["aborted"] == 1)


def test_a_reader_that_is_far_behind_is_told_why_its_stream_ends(start_server, monkeypatch):
    monkeypatch.setattr("ropeway.server.llm.answer.MAX_UNREAD_CHUNKS", 10)
    monkeypatch.setattr("ropeway.server.llm.answer.KEEP_ALIVE_INTERVAL_S", 0.01)
    server = start_wordy_server(start_server)
    body = {"prompt": "red", "stream": True, "max_tokens": 60_000}
    with server.http.stream("POST", TEXT, json=body) as response:
        wait_until(lambda: server.engine.stats.requests_by_outcome["aborted"] == 1)
        assert b"waiting to be read" in response.read()[-300:]
