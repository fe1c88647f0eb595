"""Large requests and responses are converted away from the event loop, and come out the same."""

import gzip
import threading
from pathlib import Path
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import orjson
import pytest
from tritonclient import grpc, http
from tritonclient.grpc import service_pb2

from ropeway.server.http.listener import address_of, listen
from ropeway.server.triton.grpc.port import grpc_port
from ropeway.server.triton.http import generate as http_generate
from ropeway.server.triton.http import infer as http_infer
from ropeway.server.triton.service import repository_service
from ropeway.tensor_models import signature
from ropeway.tensor_models.settings import RepositorySettings
from tests.support.http2_peer import Peer, connect
from tests.support.http_server import serving
from tests.support.repository_server import fetch

VALUES = list(range(300_000))


@pytest.fixture(scope="module")
def server():
    settings = RepositorySettings([Path(__file__).parent / "models"], True, ["echo"])
    with listen("127.0.0.1", 0) as listener:
        address = address_of(listener)
        with serving(repository_service(settings, grpc_port(listener), None)) as url:
            yield SimpleNamespace(url=f"{url}/v2/models/echo", grpc_address=address)


def tensor(values):
    return {"name": "TYPE_INT32", "datatype": "INT32", "shape": [len(values)]}


def test_large_json_is_neither_read_nor_written_in_the_servers_process(server, monkeypatch):
    for module in (http_infer, http_generate):
        monkeypatch.setattr(module, "parse_object", None)
        monkeypatch.setattr(module, "data_as_json", None)
    body = gzip.compress(orjson.dumps({"inputs": [tensor(VALUES) | {"data": VALUES}]}), 1)
    status, text = fetch(f"{server.url}/infer", body, {"Content-Encoding": "gzip"})
    assert status == 200
    assert orjson.loads(text)["outputs"][0]["data"] == VALUES
    for route in ("generate", "generate_stream"):
        text = fetch(f"{server.url}/{route}", {"TYPE_INT32": VALUES})[1]
        assert orjson.loads(text.removeprefix("data: "))["TYPE_INT32_OUT"] == VALUES
    status, text = fetch(f"{server.url}/generate", {"TYPE_INT32": [*VALUES, "one"]})
    assert (status, "'TYPE_INT32' as INT32" in text) == (400, True)


def test_many_strings_are_counted_away_from_the_loop(server, monkeypatch):
    threads, split_strings = [], signature.split_strings

    def split_and_note(data, at_most):
        threads.append(threading.current_thread().name)
        return split_strings(data, at_most)

    monkeypatch.setattr(signature, "split_strings", split_and_note)
    strings = np.array([b"x" * 96] * 3000, object)
    for kind, address in ((grpc, server.grpc_address), (http, server.url.split("/")[2])):
        given = kind.InferInput("TYPE_STRING", [3000], "BYTES").set_data_from_numpy(strings)
        with kind.InferenceServerClient(address) as client:
            assert len(client.infer("echo", [given]).as_numpy("TYPE_STRING_OUT")) == 3000
            with pytest.raises(grpc.InferenceServerException, match="expected 3001 string"):
                client.infer("echo", [given.set_shape([3001])])
    assert fetch(f"{server.url}/generate", {"TYPE_STRING": ["x" * 96] * 3000})[0] == 200
    assert [name.startswith(("ropeway-grpc", "ropeway-tensors")) for name in threads] == [True] * 5


def test_a_request_has_only_so_many_parts(server):
    parameters = {f"p{number}": 1 for number in range(10_001)}
    for route in ("infer", "generate"):
        body = {"parameters": parameters} | ({"inputs": []} if route == "infer" else {})
        status, text = fetch(f"{server.url}/{route}", body)
        assert (status, "more than 10000" in text) == (400, True)
    with (
        grpc.InferenceServerClient(server.grpc_address) as client,
        pytest.raises(grpc.InferenceServerException, match="more than 10000"),
    ):
        client.infer("echo", [], parameters=parameters)


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_stream_keeps_its_order_among_large_and_small_messages(server, compression):
    sizes, results = [1_500_000, 1, 100_000, 2, 3, 1_500_000, 4], SimpleQueue()
    with grpc.InferenceServerClient(server.grpc_address) as client:
        client.start_stream(
            lambda result, error: results.put(error or result), compression_algorithm=compression
        )
        for size in sizes:
            given = grpc.InferInput("TYPE_INT32", [size], "INT32")
            given.set_data_from_numpy(np.full(size, size, np.int32))
            client.async_stream_infer("echo", [given])
        client.stop_stream()
    for size in sizes:
        assert np.array_equal(results.get(timeout=20).as_numpy("TYPE_INT32_OUT"), [size] * size)


def test_typed_contents_of_many_slices(server):
    given = tensor(VALUES) | {"contents": {"int_contents": VALUES}}
    with grpc.InferenceServerClient(server.grpc_address) as client:
        request = service_pb2.ModelInferRequest(model_name="echo", inputs=[given])
        [data] = client._client_stub.ModelInfer(request).raw_output_contents
    assert np.frombuffer(data, np.int32).tolist() == VALUES


def test_a_web_page_cannot_call_the_grpc_port(server):
    with connect(server) as connection:
        peer = Peer(connection)
        peer.call(1, "RepositoryIndex", ("origin", "https://elsewhere.example"))
        peer.h2.send_data(1, bytes(5), end_stream=True)
        assert peer.answer() == (b"", 7)  # PERMISSION_DENIED
