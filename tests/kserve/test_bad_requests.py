"""Requests that tritonclient would never send."""

import json
import socket

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2

SCALARS = st.sampled_from([None, True, 0, 1, -1, 2**64, 1e300, "", "X", "INT32", "BYTES", "BF16"])
KEYS = st.sampled_from(["name", "shape", "data", "binary_data_size", "sequence_id", "timeout", "X"])
VALUES = st.recursive(SCALARS, lambda v: st.lists(v, max_size=3) | st.dictionaries(KEYS, v))
INPUT = {"name": "X", "datatype": "INT32", "shape": [1, 1], "data": [1]}


@pytest.fixture
def infer(server):
    with grpc.insecure_channel(server.grpc_address) as channel:
        method = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        yield lambda data: method(data, timeout=20)


def message(**fields):
    tensor = {"name": "X", "datatype": "INT32", "shape": [1, 1], "contents": {"int_contents": [4]}}
    request = service_pb2.ModelInferRequest(model_name="doubler", inputs=[tensor], **fields)
    return request.SerializeToString()


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(
    field=st.sampled_from([*INPUT, "parameters", "inputs", "outputs", "id"]),
    value=VALUES,
    nested=st.booleans(),
    route=st.sampled_from(["infer", "generate"]),
)
def test_no_json_body_is_a_server_error(shared_server, field, value, nested, route):
    if route == "generate":
        body = {"X": value} if nested else {"X": 1, field: value}
    else:
        body = {"inputs": [INPUT | {field: value}]} if nested else {"inputs": [INPUT], field: value}
    status, text = shared_server.fetch(f"/v2/models/doubler/{route}", body)
    assert status in (200, 400)
    assert ("error" in json.loads(text)) == (status == 400)


@pytest.mark.parametrize(
    ("body", "headers", "phrase"),
    [
        (b"{", {}, "failed to parse the request JSON"),
        (b"{}", {"Inference-Header-Content-Length": "3"}, "Inference-Header-Content-Length"),
        (b"{}", {"Content-Encoding": "gzip"}, "not gzip"),
        ({"inputs": [INPUT | {"data": [1, 2]}]}, {}, "byte size mismatch"),
        ({"inputs": [INPUT | {"data": [1.5]}]}, {}, "Unable to parse the data of 'X'"),
        ({"inputs": [INPUT, INPUT]}, {}, "more than once"),
        ({"inputs": [INPUT], "parameters": {"sequence_id": -1}}, {}, "Unable to parse"),
        ({"inputs": [INPUT], "parameters": {"triton_x": 1}}, {}, "reserved for Triton usage"),
    ],
)
def test_a_bad_body_is_named(server, body, headers, phrase):
    status, text = server.fetch("/v2/models/doubler/infer", body, headers)
    assert status == 400
    assert phrase in json.loads(text)["error"]


def test_typed_contents_in_and_raw_contents_out(infer):
    response = service_pb2.ModelInferResponse.FromString(infer(message()))
    assert response.raw_output_contents == [(8).to_bytes(4, "little")]


@pytest.mark.parametrize(
    ("data", "phrase"),
    [
        (message(parameters={"sequence_id": {"uint64_param": 1}}), "invalid value type for"),
        (message(parameters={"sequence_end": {"int64_param": 1}}), "invalid value type for"),
        (message(raw_input_contents=[b"", b""]), "one entry for each input"),
        (b"\xff\xff", "Error parsing message"),
    ],
)
def test_a_bad_message_is_named(infer, data, phrase):
    with pytest.raises(grpc.RpcError) as caught:
        infer(data)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert phrase in caught.value.details()


def test_http_on_the_grpc_port_is_hung_up_on(server):
    host, port = server.grpc_address.split(":")
    with socket.create_connection((host, int(port)), timeout=20) as connection:
        connection.sendall(b"GET /v2/health/live HTTP/1.1\r\nHost: x\r\n\r\n")
        while connection.recv(1000):
            pass
    assert server.grpc.triton.is_server_live()
