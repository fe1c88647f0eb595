import json
import socket
from urllib.parse import urlsplit

import pytest

BACKLOG = "ropeway_sequence_backlog"
PENDING = "nv_inference_pending_request_count"


def ends_heard(server):
    return json.loads(server.grpc.infer("probe", 0, "ask", "SE").as_numpy("ENDS").item())


def test_responses_keep_request_order_and_an_error_does_not_end_the_stream(stream):
    stream.send("doubler", 50)
    stream.send("absent", 1)
    stream.send("total", 1, 404)
    stream.send("doubler", 1)
    slow, unknown, unstarted, quick = stream.values(4, "Y")
    assert (slow, quick) == (100, 2)
    assert "unknown model" in unknown
    assert "START flag" in unstarted


def test_a_backlogged_sequence_stalls_no_other_on_its_stream(server, stream):
    for name, value, flags in [("a", 1, "S"), ("b", 2, "S"), ("c", 30, "S"), ("c", 1, "E")]:
        stream.send("probe", value, name, flags)
    stream.send("probe", 4, "a")
    assert stream.values(3) == [1, 2, 5]
    assert server.metric(BACKLOG, "probe") == 1
    for name in "ab":
        server.http.infer("probe", 0, name, "E")
    assert stream.values(2) == [30, 31]


def test_closing_the_sending_side_still_gets_every_response(server, stream):
    for value in range(200):
        stream.send("total", 1, 1, "S" * (value == 0) + "E" * (value == 199))
    stream.send("absent", 1)
    stream.triton.stop_stream()
    assert stream.values(201)[:-1] == list(range(1, 201))


def test_an_iterative_request_streams_until_its_model_is_done(stream):
    stream.send("counter", 3, 5, "SE", request_id="r", enable_empty_final_response=True)
    responses = [stream.receive().get_response() for _ in range(4)]
    assert [
        (r.id, len(r.outputs), r.parameters["triton_final_response"].bool_param) for r in responses
    ] == [("r", 1, False)] * 3 + [("r", 0, True)]


def test_leaving_stops_an_iterative_request(server):
    with server.stream() as stream:
        stream.send("counter", 2**31 - 1)
        assert stream.values(2, "N") == [1, 2]
    server.wait_for_metric("ropeway_sequence_slots_used", "counter", 0)


def test_cancelling_a_stream_reaches_the_model_and_ends_the_sequence(server):
    with server.stream() as stream:
        stream.send("probe", 1, "gone", "S")
        stream.receive()
        stream.send("probe", -4, "gone")
        stream.send("probe", 1, "gone")
        server.wait_for_metric(PENDING, "probe", 1)
    server.wait_for_metric("ropeway_sequence_slots_used", "probe", 0)
    assert ends_heard(server)[-1] == ["gone", "cancelled"]


def test_closing_an_idle_stream_leaves_its_sequence_alive(server):
    with server.stream() as stream:
        stream.send("total", 2, 1, "S")
        stream.receive()
    assert server.http.total("total", 3, 1, "E") == 5


@pytest.mark.parametrize("route", ["generate", "generate_stream"])
def test_an_http_client_that_leaves_gives_up_its_place(server, route):
    for name in "ab":
        server.http.infer("probe", 1, name, "S")
    body = json.dumps({"X": 1, "parameters": {"sequence_id": "c", "sequence_start": True}})
    head = f"POST /v2/models/probe/{route} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        server.wait_for_metric(BACKLOG, "probe", 1)
    server.wait_for_metric(BACKLOG, "probe", 0)
    for name in "ab":
        server.http.infer("probe", 1, name, "E")
