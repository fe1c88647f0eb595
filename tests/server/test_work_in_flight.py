"""All requests together hold only so many bytes, and only one large one is worked on at a time."""

import gzip
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import orjson
import pytest

from ropeway.core.errors import ExecutionError
from ropeway.server.http.json_io import parse_body
from ropeway.server.llm import routes
from tests.support.http_server import wait_until

BODY = b'{"prompt": "red"}'
BUDGET = "ropeway.server.http.request_budget"


def test_large_bodies_are_prepared_one_at_a_time_and_small_ones_pass_them(server, monkeypatch):
    inside, may_go_on, most = [], threading.Event(), set()

    def held_parse(body, *rest):
        if len(body) > 1 << 20:
            inside.append(body)
            may_go_on.wait(30)
            most.add(len(inside))
            inside.pop()
        return parse_body(body, *rest)

    def post(size_bytes):
        return server.http.post("/tokenize", content=BODY.ljust(size_bytes)).status_code

    monkeypatch.setattr(routes, "parse_body", held_parse)
    with ThreadPoolExecutor(3) as pool:
        large = [pool.submit(post, 2 << 20) for _ in range(3)]
        wait_until(lambda: inside)
        assert [post(size) for size in (100, 10_000, 500_000) * 3] == [200] * 9
        may_go_on.set()
    assert ([future.result() for future in large], most) == ([200] * 3, {1})


@pytest.fixture
def clock(monkeypatch):
    now_s = [0]
    monkeypatch.setattr(f"{BUDGET}.MAX_BYTES", 250_000)
    monkeypatch.setattr(f"{BUDGET}.monotonic", lambda: now_s[0])
    return now_s


def test_a_full_budget_refuses_until_a_slow_sender_gives_way(server, clock):
    def post(size_bytes):
        return server.http.post("/tokenize", content=BODY.ljust(size_bytes))

    head = b"POST /tokenize HTTP/1.1\r\nContent-Length: 8000000\r\n\r\n"
    with ExitStack() as connections:
        idle, slow = (connections.enter_context(server.connect()) for _ in range(2))
        idle.sendall(head)
        assert post(250_000).status_code == 200  # What is only announced takes no room.
        slow.sendall(head + bytes(240_000))
        for _ in range(8):  # Each takes a turn of the loop, in which the upload is read.
            server.http.get("/health")
        wait_until(lambda: post(100_000).status_code == 429)
        assert post(100_000).headers["retry-after"] == "1"
        assert post(60_000).status_code == 200
        clock[0] += 2
        assert post(100_000).status_code == 200
        assert slow.recv(12) == b"HTTP/1.1 429"
    assert post(250_000).status_code == 200


def test_a_body_counts_as_it_is_decompressed_and_is_given_back_after_errors(server, clock):
    def post(data):
        return server.http.post("/tokenize", content=data, headers={"content-encoding": "gzip"})

    fitting = gzip.compress(BODY.ljust(240_000))
    assert post(gzip.compress(BODY.ljust(260_000))).status_code == 429
    assert post(fitting[:-4]).status_code == post(fitting + b"0").status_code == 400
    assert post(fitting).status_code == 200


def test_a_large_body_of_too_many_parts_is_never_parsed_by_the_server(server, monkeypatch):
    monkeypatch.setattr(routes, "parse_body", None)
    response = server.http.post("/tokenize", json={"prompt": [[]] * 400_000})
    assert (response.status_code, "100,000 objects" in response.text) == (400, True)


def test_a_response_that_is_written_in_pieces_is_the_same():
    from ropeway.server.http.json_io import large_json_response

    logprobs = {"content": [{"top": [1.5, None]}] * 1025, "few": [[], {}], "none": []}
    content = {"choices": [{"logprobs": logprobs, 'é"': {}}] * 2, "ids": list(range(1024))}
    assert large_json_response(content).body == orjson.dumps(content)


def test_a_worker_process_that_dies_fails_one_call():
    from ropeway.server.http.worker_process import WorkerProcess

    worker = WorkerProcess()
    with pytest.raises(ExecutionError, match="status 3"):
        worker.call(os._exit, (3,))
    assert worker.call(os.getppid, ()) == os.getpid()
    with pytest.raises(ExecutionError):  # This one fails in our process, when it is half sent.
        worker.call(len, ([bytes(1 << 17), threading.Lock()],))
    assert worker.call(len, ("next",)) == 4
