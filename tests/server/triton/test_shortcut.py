"""Requests that repeat a head or a form, which are served without being read afresh."""

import json
import socket
import struct
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from http.client import HTTPResponse
from pathlib import Path
from random import Random

import pytest

from ropeway.server.access import ApiKeys
from ropeway.server.triton.grpc import codec
from ropeway.server.triton.http import infer_shortcut
from ropeway.server.triton.http.infer import decode_request
from ropeway.tensor_models.config.messages import protocol
from tests.support.triton_in_process import kserve

MODELS = Path(__file__).parent / "models"
REFUSED = 13
X = {"name": "X", "datatype": "INT32", "shape": [1, 1], "parameters": {"binary_data_size": 4}}
KEYS = ApiKeys(["key"])


@pytest.fixture(scope="module")
def server():
    with kserve([MODELS], keys=KEYS, explicit_control=True, startup_models=["total"]) as server:
        yield server


@pytest.fixture
def whole_way(monkeypatch):
    """Has an entry for each request that has come to the route through the ASGI stack."""
    seen, infer = [], infer_shortcut.infer
    monkeypatch.setattr(infer_shortcut, "infer", lambda *given: seen.append(1) or infer(*given))
    return seen


def request(x, flags="", *, model="total", key="key", more="", sequence_id=1, **parameters):
    """Requests to one model have one head, whatever `x` and `flags` are."""
    steering = {"sequence_start": "S" in flags, "sequence_end": "E" in flags}
    parameters |= steering | {"sequence_id": sequence_id}
    fields = json.dumps({"id": "r", "inputs": [X], "parameters": parameters}).ljust(300).encode()
    head = (
        f"POST /v2/models/{model}/infer HTTP/1.1\r\nHost: localhost\r\nX-Api-Key: {key}\r\n{more}"
        "Inference-Header-Content-Length: 300\r\nContent-Length: 304\r\n\r\n"
    )
    return head.encode() + fields + struct.pack("<i", x)


class Connection:
    def __init__(self, opened):
        self.send = opened.sendall
        self._file = opened.makefile("rb")

    def makefile(self, mode):
        return self._file

    def receive(self):
        response = HTTPResponse(self)
        response.begin()
        response.fp = None  # Or it would close the file.
        headers = {name: value for name, value in response.getheaders() if name != "date"}
        return response.status, headers, self._file.read(int(headers["content-length"]))

    def ask(self, data):
        self.send(data)
        return self.receive()


@contextmanager
def connected(server):
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), 20) as opened:
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection = Connection(opened)
        with connection.makefile("rb"):
            yield connection


def total(response):
    return json.loads(response[2])["outputs"][0]["data"][0]


@pytest.mark.parametrize(
    ("x", "flags", "options", "status"),
    [
        (5, "SE", {}, 200),
        (5, "SE", {"binary_data_output": True}, 200),
        (5, "SE", {"more": "Accept-Encoding: deflate\r\n"}, 200),
        (REFUSED, "SE", {}, 400),
        (5, "", {"sequence_id": 99}, 400),
    ],
    ids=["json", "binary", "compressed", "the model refuses", "the batcher refuses"],
)
def test_the_second_answer_is_the_first(server, whole_way, x, flags, options, status):
    unique = f"X-Case: {x} {flags} {''.join(options)}\r\n"
    data = request(x, flags, **options | {"more": options.get("more", "") + unique})
    with connected(server) as connection:
        first, second = connection.ask(data), connection.ask(data)
    assert (first[0], second, len(whole_way)) == (status, first, 1)


def test_requests_run_once_and_in_order_however_their_bytes_are_cut(server, whole_way):
    random, size = Random(0), len(request(1))
    with connected(server) as connection:
        expected = total(connection.ask(request(1, "S")))
        for _ in range(60):
            data = request(1) * random.choice([1, 1, 3])
            cuts = sorted(random.choice([size, size - 304, random.randrange(size)]) for _ in "ab")
            for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True):
                connection.send(data[start:end])
            for _ in range(len(data) // size):
                expected += 1
                assert total(connection.receive()) == expected
        before = len(whole_way)
        assert total(connection.ask(request(1, "E"))) == expected + 1
    assert len(whole_way) == before


def test_a_known_head_inside_a_body_is_no_request(server):
    inner = request(1, "SE")
    outer = "POST /v2/absent HTTP/1.1\r\nX-Api-Key: key\r\nContent-Length: %d\r\n\r\n"
    with connected(server) as connection:
        connection.ask(inner)
        assert connection.ask((outer % len(inner)).encode())[0] == 404
        connection.send(inner)
        assert total(connection.ask(request(2, "SE"))) == 2


def test_a_key_is_checked_every_time(server):
    KEYS.replace_saved(["passing"])
    with connected(server) as connection:
        statuses = [connection.ask(request(1, "SE", key="passing"))[0] for _ in range(2)]
        KEYS.replace_saved([])
        refused = [connection.ask(request(1, "SE", key=key)) for key in ("passing", "bad", "bad")]
    assert statuses == [200, 200]
    assert refused == [(401, *refused[-1][1:])] * 3


def test_a_waiting_request_is_cancelled_if_its_client_leaves_and_answered_at_a_stop(whole_way):
    backlog = "ropeway_sequence_backlog", "probe"

    def start(sequence_id):
        return request(1, "S", model="probe", sequence_id=sequence_id)

    with ExitStack() as sockets:
        with kserve([MODELS], explicit_control=True, startup_models=["probe"]) as server:
            staying = sockets.enter_context(connected(server))
            assert [total(staying.ask(start(name))) for name in "ab"] == [1, 1]
            with connected(server) as leaving:
                leaving.send(start("c"))
                server.wait_for_metric(*backlog, 1)
            server.wait_for_metric(*backlog, 0)
            staying.send(start("d"))
            server.wait_for_metric(*backlog, 1)
        assert (staying.receive()[0], len(whole_way)) == (503, 1)


def fields(request):
    names = "inputs output_names id sequence_id start end priority timeout_us parameters"
    return [getattr(request, name) for name in names.split()]


@pytest.mark.parametrize(
    "head",
    [
        '{"id":"%d","inputs":[X],"parameters":{"sequence_id":"s","priority":2,"timeout":9,"a":1}}',
        '{"id": "%d", "inputs":[X],"outputs":[{"name":"Y","parameters":{"binary_data":true}}]}',
        '{"inputs":[X],"id":"%d"}',
        '{"id":"a\\n%d","inputs":[X]}',
        '{"id":"%d","inputs":[X],"id":"?"}',
        '{"id":"%d","inputs":[{"name":"W","datatype":"INT8","shape":[1],"data":[3]},X]}',
        '{"id":"%d","inputs":[X],"outputs":[{"name":"Y","parameters":{"classification":1}}]}',
    ],
)
def test_a_json_form_gives_what_decoding_does(head):
    for number in range(3):
        text = (head % number).replace("X", json.dumps(X)).encode()
        body = text + struct.pack("<i", number)
        filled, decoded = infer_shortcut._decode(body, len(text)), decode_request(body, len(text))
        assert fields(filled.request) == fields(decoded.request)
        assert replace(filled, request=decoded.request) == decoded
        filled.request.parameters["changed"] = True


def test_a_grpc_form_gives_what_decoding_does():
    for number in range(4):
        message = protocol.ModelInferRequest(
            id=str(number),
            inputs=[{"name": name, "datatype": "INT8", "shape": [1]} for name in "ab"],
            outputs=[{"name": "Y"}],
            parameters={
                "sequence_id": {"int64_param": -1 - number // 2},
                "a": {"bool_param": True},
            },
            raw_input_contents=[bytes([number]), b"b"],
        )
        decoded, filled, _ = codec.decode_inference(message.SerializeToString())
        assert (decoded.id, fields(filled)) == (message.id, fields(codec._request(message)[0]))
        filled.parameters["changed"] = True
