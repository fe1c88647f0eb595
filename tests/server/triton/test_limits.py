"""What a client may have the server hold. The server runs in this process, with small limits."""

import gzip
from pathlib import Path
from types import SimpleNamespace

import pytest
from h2.settings import SettingCodes
from tritonclient.grpc import service_pb2

from ropeway.server.grpc import http2
from ropeway.server.http.listener import address_of, listen
from ropeway.server.triton.common import limits
from ropeway.server.triton.grpc import stream as grpc_stream
from ropeway.server.triton.grpc.port import grpc_port
from ropeway.server.triton.service import repository_service
from ropeway.tensor_models import model
from ropeway.tensor_models.settings import RepositorySettings
from tests.support.http2_peer import Peer, connect, framed
from tests.support.http_server import serving, wait_until
from tests.support.repository_server import Stream, fetch

RESOURCE_EXHAUSTED, INTERNAL, UNAVAILABLE = 8, 13, 14
WAIT_FOR_CANCEL = -4


@pytest.fixture(scope="module")
def server():
    settings = RepositorySettings(
        [Path(__file__).parent / "models"], True, ["counter", "probe"], exit_timeout_s=0
    )
    with listen("127.0.0.1", 0) as listener:
        address = address_of(listener)
        with serving(repository_service(settings, grpc_port(listener), None)) as url:
            yield SimpleNamespace(url=url, grpc_address=address)


def slots_used(server, name):
    line = f'ropeway_sequence_slots_used{{model="{name}",version="1"}} '
    return float(fetch(f"{server.url}/metrics")[1].split(line)[1].split()[0])


def count_to(limit, model_name="counter"):
    tensor = {"name": "X", "datatype": "INT32", "shape": [1, 1]}
    return service_pb2.ModelInferRequest(
        model_name=model_name, inputs=[tensor], raw_input_contents=[limit.to_bytes(4, "little")]
    )


def test_a_grpc_client_that_reads_nothing_loses_its_call_and_its_slot(server, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNREAD_BYTES", 20_000)
    with connect(server) as connection:
        peer = Peer(connection)
        peer.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 100})
        peer.call(1, "ModelStreamInfer")
        peer.h2.send_data(1, framed(count_to(2**30)))
        connection.sendall(peer.h2.data_to_send())
        wait_until(lambda: 'reason="CANCELED",version="1"} 1' in fetch(f"{server.url}/metrics")[1])
        assert slots_used(server, "counter") == 0
        body, status = peer.answer()
        assert (status, len(body) < 21_000) == (RESOURCE_EXHAUSTED, True)
        assert peer.is_live(3)


def test_an_http_client_that_falls_behind_is_told_and_loses_its_slot(server, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNREAD_BYTES", -1)
    status, text = fetch(f"{server.url}/v2/models/counter/generate_stream", {"X": 2**30})
    assert (status, "responses unread" in text) == (503, True)
    wait_until(lambda: slots_used(server, "counter") == 0)


def test_unfinished_messages_are_bounded_over_all_connections(server, monkeypatch):
    monkeypatch.setattr("ropeway.server.http.request_budget.MAX_BYTES", 25_000)
    monkeypatch.setattr("ropeway.server.http.request_budget.RESERVE_BYTES", 0)
    monkeypatch.setattr("ropeway.server.http.request_budget.monotonic", lambda: 0)
    with connect(server) as connection, connect(server) as other_connection:
        peer, other = Peer(connection), Peer(other_connection)
        for sender, number in ((peer, 1), (peer, 3), (other, 1)):
            sender.call(number, "ModelInfer")
            sender.h2.send_data(number, (1 << 20).to_bytes(5) + bytes(10_000))
            if number == 3:
                assert peer.is_live(5)  # So those two have been read.
        assert other.answer() == (b"", UNAVAILABLE)
        status, text = fetch(f"{server.url}/v2/models/probe/generate", bytes(10_000))
        assert (status, "being read or prepared" in text) == (503, True)
        peer.h2.reset_stream(1)
        peer.call(7, "ModelReady")
        message = framed(service_pb2.ModelReadyRequest(name="x" * 12_000))
        peer.h2.send_data(7, message[:-1])
        peer.h2.send_data(7, message[-1:], end_stream=True)
        assert peer.answer()[1] == 0


@pytest.mark.parametrize(("limit", "value"), [("MAX_OPEN_REQUESTS", 2), ("MAX_OPEN_BYTES", 7)])
def test_a_model_takes_only_so_many_unanswered_requests(server, monkeypatch, limit, value):
    monkeypatch.setattr(model, limit, value)
    body = {"X": 1, "sequence_id": "b", "sequence_start": True, "sequence_end": True}
    url = f"{server.url}/v2/models/probe/generate"
    stream = Stream(server.grpc_address)
    stream.send("probe", WAIT_FOR_CANCEL, "a", "S")
    stream.send("probe", 1, "a")
    pending = 'nv_inference_pending_request_count{model="probe",version="1"} 1'
    wait_until(lambda: pending in fetch(f"{server.url}/metrics")[1])
    status, text = fetch(url, body)
    stream.triton.stop_stream(cancel_requests=True)
    assert (status, "2 unanswered requests" in text) == (503, True)
    wait_until(lambda: slots_used(server, "probe") == 0)
    assert fetch(url, body)[0] == 200


def test_refusals_cannot_pile_up_behind_a_slow_request(server, monkeypatch):
    monkeypatch.setattr(grpc_stream, "MAX_OPEN_REQUESTS", 3)
    stream = Stream(server.grpc_address)
    stream.send("probe", WAIT_FOR_CANCEL, "a", "SE")
    for _ in range(4):
        stream.send("absent", 1)
    assert stream.values(1) == ["the stream has more than 3 requests open"]
    stream.triton.stop_stream()
    wait_until(lambda: slots_used(server, "probe") == 0)


@pytest.mark.parametrize(
    ("data", "phrase"),
    [
        (gzip.compress(b'{"X": 1}' + b" " * 2000), "larger than"),
        (gzip.compress(b'{"X": 1}')[:-4], "cut short"),
        (gzip.compress(b'{"X": 1}') * 2, "after its end"),
    ],
    ids=["too large", "cut short", "more after its end"],  # gzip's bytes hold the time.
)
def test_compressed_requests_are_held_to_the_limit_and_to_their_end(
    server, monkeypatch, data, phrase
):
    monkeypatch.setattr(limits, "MAX_REQUEST_BYTES", 1000)
    url = f"{server.url}/v2/models/probe/generate"
    status, text = fetch(url, data, {"Content-Encoding": "gzip"})
    assert (status, phrase in text) == (400, True)
    with connect(server) as connection:
        peer = Peer(connection)
        peer.call(1, "ModelInfer", ("grpc-encoding", "gzip"))
        peer.h2.send_data(1, b"\1" + len(data).to_bytes(4) + data, end_stream=True)
        assert peer.answer() == (b"", RESOURCE_EXHAUSTED if phrase == "larger than" else INTERNAL)


def test_a_connection_that_says_nothing_is_closed(server, monkeypatch):
    monkeypatch.setattr(http2, "_PREFACE_TIMEOUT_S", 0.3)
    with connect(server) as talker, connect(server) as silent:
        peer = Peer(talker)
        assert peer.is_live(1)
        with silent.makefile("rb") as file:
            assert file.read()[-17:-8] == b"\0\0\x08\x07\0\0\0\0\0"  # GOAWAY
        assert peer.is_live(3)
