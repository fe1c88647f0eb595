"""Shared memory, classification and compressed responses, through Triton's own clients."""

import gzip
import json
import os
import secrets
import sys
import zlib
from pathlib import Path
from urllib.request import Request, urlopen

import numpy as np
import pytest
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException

from tests.support.http2_peer import Peer, connect, framed
from tests.support.onnx_models import write_onnx
from tests.support.repository_server import repository_server

ONE, OTHER = {"x-api-key": "one"}, {"x-api-key": "other"}
SCORES = np.array([[-1, -3, -2], [-5, 0.25, -5]], np.float32)
needs_shm = pytest.mark.skipif(sys.platform != "linux", reason="Shared memory needs /dev/shm.")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("extensions")
    tensors = """max_batch_size: 100000 input { name: "X" data_type: TYPE_FP32 dims: 3 }
        output { name: "Y" data_type: TYPE_FP32 dims: 3 %s }"""
    graph = "g (float[N,3] X) => (float[N,3] Y) { Y = Neg(X) }"
    write_onnx(root / "negate", tensors % 'label_filename: "labels.txt"', graph)
    write_onnx(root / "prying", tensors % 'label_filename: "../negate/labels.txt"', graph)
    (root / "negate" / "labels.txt").write_text("gondola\nfunicular é\n")
    (root / "outer" / "1").mkdir(parents=True)
    (root / "outer" / "config.pbtxt").write_text(
        tensors % ""
        + """platform: "ensemble" ensemble_scheduling { step { model_name: "negate"
        model_version: -1 input_map { key: "X" value: "X" }
        output_map { key: "Y" value: "Y" } } }"""
    )
    write_onnx(root / "bytes", None, "g (uint8[N] X) => (uint8[N] Y) { Y = Identity(X) }")
    (root / "bytes" / "config.pbtxt").write_text(
        'input { name: "X" data_type: TYPE_UINT8 dims: -1 }'
    )
    flags = ["--allow-client-shm", "--grpc-infer-response-compression-level=low"]
    with repository_server(root, *flags, "--api-key=one,other") as started:
        yield started
    assert "Traceback" not in started.log


@pytest.fixture
def memory(client):
    """A file of 64 bytes, whose last 56 are the region `r`. The scores are 8 bytes into that."""
    path = Path("/dev/shm") / f"ropeway-test-{secrets.token_hex(8)}"
    path.write_bytes((bytes(16) + SCORES.tobytes()).ljust(64, b"\0"))
    try:
        client.triton.register_system_shared_memory("r", f"/{path.name}", 56, 8, headers=dict(ONE))
        yield path
    finally:
        path.unlink()
        client.triton.unregister_system_shared_memory(headers=dict(ONE))


def shared(client, source=(24, 8), target=(24, 32)):
    """An input and an output, each at a size and an offset within the region."""
    given = client.protocol.InferInput("X", [2, 3], "FP32")
    wanted = client.protocol.InferRequestedOutput("Y")
    given.set_shared_memory("r", *source)
    wanted.set_shared_memory("r", *target)
    return {"inputs": [given], "outputs": [wanted]}


def classes(client, model, array, count):
    wanted = [client.protocol.InferRequestedOutput("Y", class_count=count)]
    return client.infer(model, {"X": array}, outputs=wanted, headers=ONE).as_numpy("Y").tolist()


@needs_shm
def test_tensors_pass_through_a_region(server, client, memory):
    before = memory.read_bytes()
    result = client.triton.infer("negate", **shared(client), headers=dict(ONE))
    output = result.get_output("Y")
    assert list(output["shape"] if client is server.http else output.shape) == [2, 3]
    assert memory.read_bytes() == before[:40] + (-SCORES).tobytes()
    status = server.http.triton.get_system_shared_memory_status(headers=dict(ONE))
    assert status == [{"name": "r", "key": f"/{memory.name}", "offset": 8, "byte_size": 56}]
    regions = server.grpc.triton.get_system_shared_memory_status("r", headers=ONE).regions
    assert regions["r"].byte_size == 56
    client.triton.unregister_cuda_shared_memory(headers=dict(ONE))
    assert "system_shared_memory" in str(client.triton.get_server_metadata(headers=dict(ONE)))


@needs_shm
@pytest.mark.parametrize("client", ["grpc"], indirect=True)
def test_a_stream_keeps_its_order_with_and_without_regions(server, client, memory):
    with server.stream(ONE) as stream:
        stream.triton.async_stream_infer("negate", **shared(client), request_id="shared")
        stream.triton.async_stream_infer("negate", **shared(client, target=(4, 0)))
        stream.triton.async_stream_infer("negate", **shared(client, source=(24, 40)))
        stream.send("negate", {"X": SCORES})
        assert stream.receive().get_response().id == "shared"
        assert "should be at least 24 bytes" in stream.receive().message()
        assert "Invalid offset + byte size" in stream.receive().message()
        assert stream.receive().as_numpy("Y").tobytes() == memory.read_bytes()[40:]


@needs_shm
def test_every_offset_and_size_is_checked(client, memory):
    before = memory.read_bytes()
    for spans, phrase in [
        ({"source": (24, 33)}, "Invalid offset . byte size"),
        ({"source": (24, 56)}, "Invalid offset for"),
        ({"source": (2**63 - 1, 8)}, "Invalid offset . byte size"),
        ({"source": (24, -8)}, "not negative"),
        ({"source": (20, 8)}, "byte size mismatch"),
        ({"target": (24, 33)}, "Invalid offset . byte size"),
        ({"target": (23, 32)}, "should be at least 24 bytes"),
    ]:
        with pytest.raises(InferenceServerException, match=phrase):
            client.triton.infer("negate", **shared(client, **spans), headers=dict(ONE))
    assert memory.read_bytes() == before
    os.truncate(memory, 20)
    with pytest.raises(InferenceServerException, match="made smaller"):
        client.triton.infer("negate", **shared(client), headers=dict(ONE))


@needs_shm
def test_only_a_part_of_a_shared_memory_object_can_be_registered(client, memory, tmp_path):
    outside, link = tmp_path / "outside", memory.with_suffix(".link")
    outside.write_bytes(bytes(8))
    link.symlink_to(outside)
    try:
        for arguments, phrase in [
            (("r", memory.name, 8), "already in manager"),
            (("s", memory.name, 64, 1), "invalid args"),
            (("s", memory.name, 8, 2**63 - 1), "invalid args"),
            (("s", f"../..{outside}", 8), "Unable to open"),
            (("s", link.name, 8), "Unable to open"),
            (("s", "..", 8), "Unable to open"),
        ]:
            with pytest.raises(InferenceServerException, match=phrase):
                client.triton.register_system_shared_memory(*arguments, headers=dict(ONE))
    finally:
        link.unlink()


@needs_shm
def test_a_region_is_private_to_its_key(client, memory):
    triton = client.triton
    with pytest.raises(InferenceServerException, match="Unable to find"):
        triton.infer("negate", **shared(client), headers=dict(OTHER))
    with pytest.raises(InferenceServerException, match="Unable to find"):
        triton.get_system_shared_memory_status("r", headers=dict(OTHER))
    with pytest.raises(InferenceServerException, match="Unable to open"):
        triton.register_system_shared_memory("mine", memory.name, 8, headers=dict(OTHER))
    triton.unregister_system_shared_memory(headers=dict(OTHER))
    triton.infer("negate", **shared(client), headers=dict(ONE))


@pytest.mark.parametrize("model", ["negate", "outer"])
def test_classes_come_highest_first_with_their_labels(client, model):
    assert classes(client, model, SCORES, 2) == [
        ["3.000000:1:funicular é".encode(), b"2.000000:2"],
        [b"5.000000:0:gondola", b"5.000000:2"],
    ]


def test_classes_of_integers_with_no_batch_and_their_limits(client):
    assert classes(client, "bytes", np.array([0, 255, 7], np.uint8), 9) == [
        b"255:1",
        b"7:2",
        b"0:0",
    ]
    with pytest.raises(InferenceServerException, match="at most 16384"):
        classes(client, "bytes", np.zeros(20_000, np.uint8), 20_000)
    with pytest.raises(InferenceServerException, match="not a readable file in the folder"):
        classes(client, "prying", SCORES, 1)


@pytest.mark.parametrize(
    ("accepted", "rows", "coding"),
    [
        ("gzip", 1, "gzip"),
        ("gzip;q=0.5, deflate", 20_000, "deflate"),
        ("br, gzip", 200, "gzip"),
        ("gzip, deflate", 1, None),
        ("gzip;q=0", 200, None),
    ],
)
def test_http_responses_are_compressed_as_the_client_prefers(server, accepted, rows, coding):
    given = {"name": "X", "datatype": "FP32", "shape": [rows, 3], "data": [1, 2, 3] * rows}
    body, headers = json.dumps({"inputs": [given]}).encode(), ONE | {"accept-encoding": accepted}
    with urlopen(Request(f"{server.url}/v2/models/negate/infer", body, headers)) as response:
        assert response.headers["content-encoding"] == coding
        text = {"gzip": gzip.decompress, "deflate": zlib.decompress, None: bytes}[coding]
        assert json.loads(text(response.read()))["outputs"][0]["data"] == [-1, -2, -3] * rows


def test_tritons_clients_read_compressed_responses(server):
    many = {"X": np.tile(SCORES, (20_000, 1))}
    options = {"headers": ONE, "response_compression_algorithm": "gzip"}
    with server.stream(ONE) as stream:
        stream.send("negate", many)
        for result in [
            server.http.infer("negate", many, **options),
            server.grpc.infer("negate", many, headers=ONE),
            stream.receive(),
        ]:
            assert np.array_equal(result.as_numpy("Y"), -many["X"])


@pytest.mark.parametrize("accepted", ["identity", "identity,gzip"])
def test_grpc_responses_are_compressed_only_for_a_client_that_accepts_it(server, accepted):
    tensor = {"name": "X", "datatype": "FP32", "shape": [2, 3]}
    request = service_pb2.ModelInferRequest(
        model_name="negate", inputs=[tensor], raw_input_contents=[SCORES.tobytes()]
    )
    with connect(server) as connection:
        peer = Peer(connection)
        peer.call(1, "ModelInfer", *ONE.items(), ("grpc-accept-encoding", accepted))
        peer.h2.send_data(1, framed(request), end_stream=True)
        body, _ = peer.answer()
    assert (gzip.decompress(body) if "gzip" in accepted else body).endswith((-SCORES).tobytes())
