"""A connection as a sequence, through the `websockets` client."""

import json
import shutil
import struct
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from ropeway.server.access import ApiKeys
from ropeway.server.http import request_budget
from ropeway.server.triton.common import limits
from ropeway.server.triton.http import websocket
from ropeway.storage.directory import StateDirectory
from tests.support.http_server import wait_until
from tests.support.triton_in_process import kserve

KEY, OTHER_KEY = "one/key(1)", "another"
REFUSED, WAIT_FOR_CANCEL = 13, -4
X = {"name": "X", "datatype": "INT32", "shape": [1, 1]}


@pytest.fixture(scope="module")
def keyed():
    """In this process, so that a test can lower its limits."""
    settings = {"explicit_control": True, "startup_models": ["probe", "counter"]}
    keys = ApiKeys([KEY, OTHER_KEY])
    with kserve([Path(__file__).parent / "models"], keys=keys, **settings) as server:
        fetch = server.fetch
        server.fetch = lambda path, body=None: fetch(path, body, {"x-api-key": KEY})
        yield server


def stream(server, model, key=None, **options):
    if key:
        options["subprotocols"] = [f"bearer.{quote(key, safe='')}"]
    return connect(f"ws{server.url[4:]}/v2/models/{model}/stream", proxy=None, **options)


def request(x, request_id="", **parameters):
    return json.dumps({"id": request_id, "inputs": [X | {"data": [x]}], "parameters": parameters})


def ask(socket, message):
    socket.send(message)
    return answer(socket)


def answer(socket):
    fields = json.loads(socket.recv(20))
    return fields["error"] if "error" in fields else fields["outputs"][0]["data"][0]


def close_code(socket):
    with pytest.raises(ConnectionClosed) as closed:
        socket.recv(20)
    return closed.value.rcvd.code


def test_each_connection_has_its_own_state_and_closing_frees_its_slot(server):
    with stream(server, "total") as first, stream(server, "total/versions/1") as second:
        assert [ask(s, request(x)) for s, x in [(first, 1), (second, 10), (first, 2)]] == [1, 10, 3]
        assert ask(second, request(5, sequence_start=True)) == 5
        assert server.metric("ropeway_sequence_slots_used", "total") == 2


def test_errors_keep_their_turn_and_the_sequence_goes_on_until_its_end(server):
    wrong_shape = json.dumps({"inputs": [X | {"shape": [1, 2], "data": [1, 2]}]})
    messages = [wrong_shape, request(1), "{", request(REFUSED), request(1, sequence_id=7), b"\xff"]
    with stream(server, "total") as socket:
        for message in [*messages, request(2, "last", sequence_end=True)]:
            socket.send(message)
        for phrase in ["unexpected shape", "1", "JSON", "unlucky", "no sequence_id", "four bytes"]:
            assert phrase in str(answer(socket))
        last = json.loads(socket.recv(20))
        assert (last["id"], last["outputs"][0]["data"], close_code(socket)) == ("last", [3], 1000)


def test_binary_tensors_in_both_directions(server):
    given = X | {"parameters": {"binary_data_size": 4}}
    head = json.dumps({"inputs": [given], "parameters": {"binary_data_output": True}}).encode()
    with stream(server, "total") as socket:
        for total in (21, 42):
            socket.send(struct.pack("<I", len(head)) + head + struct.pack("<i", 21))
            reply = socket.recv(20)
            end = 4 + int.from_bytes(reply[:4], "little")
            assert json.loads(reply[4:end])["outputs"][0]["parameters"] == {"binary_data_size": 4}
            assert reply[end:] == struct.pack("<i", total)


def test_ensembles_and_stateless_and_decoupled_models(server):
    with stream(server, "chain") as chain, stream(server, "doubler") as doubler:
        assert [ask(chain, request(1)), ask(chain, request(1))] == [2, 6]
        assert ask(doubler, request(4)) == 8
    with stream(server, "counter") as counter:
        counter.send(request(2))
        replies = [json.loads(counter.recv(20)) for _ in range(3)]
    assert [r["parameters"]["triton_final_response"] for r in replies] == [False, False, True]
    assert [output["data"] for r in replies for output in r["outputs"]] == [[1], [2]]


def test_a_lost_sequence_or_model_closes_the_connection_with_the_cause(keyed):
    with stream(keyed, "absent", KEY) as socket:
        assert ("unknown model" in answer(socket), close_code(socket)) == (True, 1008)
    with stream(keyed, "counter", KEY) as socket:
        socket.send(request(0))
        socket.recv(20)
    with stream(keyed, "probe", KEY) as socket:
        assert ask(socket, request(1)) == 1
        assert keyed.fetch("/v2/repository/models/probe/load", {})[0] == 200
        assert ("START flag" in ask(socket, request(1)), close_code(socket)) == (True, 1008)


@pytest.mark.parametrize("is_parked", [False, True])
def test_a_stop_saves_only_sequences_that_can_be_resumed(tmp_path, is_parked):
    folder = shutil.copytree(Path(__file__).parent / "models/total", tmp_path / "models/total")
    config = (folder / "config.pbtxt").read_text().replace("count: 2", "count: 1")
    if is_parked:
        config = config.replace("60000000", "1000")
        config += 'parameters { key: "park_idle_sequences" value { string_value: "true" } }'
    (folder / "config.pbtxt").write_text(config)
    parked = "ropeway_sequence_parked", "total"
    with StateDirectory.open(tmp_path / "state") as directory, ExitStack() as sockets:
        with kserve([folder.parent], state_directory=directory, exit_timeout_s=30) as server:
            socket = sockets.enter_context(stream(server, "total"))
            assert ask(socket, request(1)) == 1
            resumable = request(1, sequence_id=7, sequence_start=True)
            assert server.fetch("/v2/models/total/infer", resumable.encode())[0] == 200
            server.wait_for_metric(*parked, 2 * is_parked)
        assert (answer(socket), close_code(socket)) == ("Server is stopping", 1001)
        with kserve([folder.parent], state_directory=directory) as server:
            assert server.metric(*parked) == 1


def test_another_site_is_refused_and_the_servers_own_is_not(server):
    with pytest.raises(InvalidStatus) as refused:
        stream(server, "total", origin="https://elsewhere.example").close()
    response = refused.value.response
    assert (response.status_code, b"--allowed-origin" in response.body) == (403, True)
    with stream(server, "total", origin=server.url) as socket:
        assert ask(socket, request(1)) == 1


def test_a_key_is_needed_as_a_header_or_a_subprotocol(keyed):
    for key in (None, "wrong"):
        with pytest.raises(InvalidStatus, match="401"):
            stream(keyed, "probe", key).close()
    header = {"authorization": f"Bearer {OTHER_KEY}"}
    with (
        stream(keyed, "probe", KEY) as one,
        stream(keyed, "probe", additional_headers=header) as two,
    ):
        assert [ask(one, request(1)), ask(two, request(2))] == [1, 2]
        assert one.subprotocol.startswith("bearer.")
    keyed.wait_for_metric("ropeway_sequence_slots_used", "probe", 0)


def test_a_connection_is_not_read_while_too_many_requests_are_open(keyed, monkeypatch):
    monkeypatch.setattr(websocket, "MAX_OPEN_REQUESTS", 3)
    pending = "nv_inference_pending_request_count"
    with stream(keyed, "probe", KEY) as one, stream(keyed, "probe", KEY) as two:
        assert [ask(one, request(1)), ask(two, request(1))] == [1, 1]
        with stream(keyed, "probe", KEY) as backlogged:
            for _ in range(10):
                backlogged.send(request(1))
            keyed.wait_for_metric(pending, "probe", 3)
            assert (ask(one, request(1)), keyed.metric(pending, "probe")) == (2, 3)
            one.close()
            assert [answer(backlogged) for _ in range(10)] == list(range(1, 11))


def test_closing_cancels_what_is_running(keyed):
    with stream(keyed, "probe", KEY) as socket:
        assert ask(socket, request(1)) == 1
        socket.send(request(WAIT_FOR_CANCEL))
    keyed.wait_for_metric("ropeway_sequence_slots_used", "probe", 0)


def test_a_client_that_falls_behind_is_told_and_loses_its_slot(keyed, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNREAD_BYTES", -1)
    with stream(keyed, "counter", KEY) as socket:
        assert ("unread" in ask(socket, request(2**30)), close_code(socket)) == (True, 1008)
    keyed.wait_for_metric("ropeway_sequence_slots_used", "counter", 0)


def test_half_a_message_counts_against_the_budget_until_its_connection_ends(keyed, monkeypatch):
    monkeypatch.setattr(request_budget, "MAX_BYTES", 25_000)
    monkeypatch.setattr(request_budget, "RESERVE_BYTES", 0)
    monkeypatch.setattr(request_budget, "monotonic", lambda: 0)

    def is_full():
        return keyed.fetch("/v2/repository/index", b"{}" + b" " * 10_000)[0] == 503

    def send_half(socket):
        socket.socket.sendall(b"\x82\xfe" + (60_000).to_bytes(2) + bytes(20_000))

    with stream(keyed, "probe", KEY) as first, stream(keyed, "probe", KEY) as second:
        assert [ask(first, request(1) + " " * 20_000) for _ in range(2)] == [1, 2]
        send_half(first)
        wait_until(is_full)
        send_half(second)
        assert close_code(second) == 1013
        first.socket.shutdown(2)
    wait_until(lambda: not is_full())


def test_a_message_past_the_limit_is_refused_by_its_length(server):
    with stream(server, "total") as socket:
        socket.socket.sendall(b"\x82\xff" + (limits.MAX_REQUEST_BYTES + 1).to_bytes(8) + bytes(4))
        assert close_code(socket) == 1009
