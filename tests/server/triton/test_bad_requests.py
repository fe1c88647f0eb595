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


SIZES = st.sampled_from([0, 0, 1, 1, 1, 2, -1, 2**31, 2**62])
DATATYPES = st.sampled_from(["INT32", "INT32", "BYTES", "BF16", "FP16", "BOOL", "INT8", "", "雨"])
NAMES = st.sampled_from(["X", "X", "TYPE_STRING", "TYPE_BF16", "TYPE_INT8", "Y", ""])
DATA = st.sampled_from([b"", bytes(1), bytes(2), bytes(4), bytes(8), b"\xff" * 4, b"\1\0\0\0\xff"])
MODELS = st.sampled_from(["doubler", "echo", "grid", "grid", "history"])
PARAMETER_NAMES = st.sampled_from(
    ["sequence_id", "sequence_start", "sequence_end", "priority", "timeout", "classification", "x"]
)
PARAMETERS = st.dictionaries(
    PARAMETER_NAMES,
    st.sampled_from(
        [
            {},
            {"bool_param": True},
            {"int64_param": -(2**63)},
            {"int64_param": 1},
            {"uint64_param": 2**64 - 1},
            {"double_param": float("nan")},
            {"string_param": "\0雨" * 100},
        ]
    ),
    max_size=2,
)
TENSOR = {"name": NAMES, "datatype": DATATYPES, "shape": st.lists(SIZES, max_size=3)}
CONTENTS = [{"int_contents": [-(2**31)]}, {"bytes_contents": [b"\xff"]}, {"bool_contents": [True]}]
MESSAGES = st.fixed_dictionaries(
    {
        "model_name": MODELS,
        "inputs": st.lists(
            st.fixed_dictionaries(TENSOR, optional={"contents": st.sampled_from(CONTENTS)}),
            max_size=2,
        ),
    },
    optional={
        "raw_input_contents": st.lists(DATA, max_size=2),
        "parameters": PARAMETERS,
        "outputs": st.lists(st.fixed_dictionaries({"name": NAMES, "parameters": PARAMETERS})),
    },
)


@pytest.fixture(scope="module")
def channel(shared_server):
    with grpc.insecure_channel(shared_server.grpc_address) as opened:
        yield opened


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(fields=MESSAGES, cut=st.sampled_from([None, None, None, -1, 9]))
def test_no_grpc_message_is_a_server_error(channel, fields, cut):
    data = service_pb2.ModelInferRequest(**fields).SerializeToString()[:cut]
    try:
        channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(data, timeout=20)
    except grpc.RpcError as error:
        status = error.code().name
        if cut and "Error parsing message" in error.details():
            assert status == "INTERNAL"  # As from grpcio's server.
            return
    else:
        status = "OK"
    assert status in ("OK", "INVALID_ARGUMENT", "NOT_FOUND", "UNIMPLEMENTED")


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(
    model=MODELS,
    tensor=st.fixed_dictionaries(TENSOR),
    data=DATA,
    errors=st.tuples(*[st.sampled_from([0, 0, 0, 1, -1, 2**64])] * 2),
)
def test_no_binary_body_is_a_server_error(shared_server, model, tensor, data, errors):
    sized = tensor | {"parameters": {"binary_data_size": len(data) + errors[0]}}
    head = json.dumps({"inputs": [sized]}).encode()
    headers = {"Inference-Header-Content-Length": str(len(head) + errors[1])}
    assert shared_server.fetch(f"/v2/models/{model}/infer", head + data, headers)[0] in (200, 400)


@pytest.mark.parametrize("depth", [40, 300, 1000, 5000])
@pytest.mark.parametrize(
    ("route", "template"),
    [
        ("generate", '{"X": %s}'),
        ("generate", '{"X": 1, "timeout": %s}'),
        ("infer", '{"inputs": [{"name": "X", "datatype": "INT32", "shape": [1], "data": [%s]}]}'),
    ],
)
def test_deep_nesting_is_refused(shared_server, route, template, depth):
    for opening, closing in ("[]", ('{"a":', "}")):
        body = template % (opening * depth + "null" + closing * depth)
        assert shared_server.fetch(f"/v2/models/doubler/{route}", body.encode())[0] == 400


@pytest.mark.parametrize(
    ("model", "tensor"),
    [
        ("grid", INPUT | {"shape": [0, 2**40, 2**40], "data": []}),
        ("echo", {"name": "TYPE_STRING", "datatype": "BYTES", "shape": [2**21], "data": []}),
    ],
)
def test_a_huge_shape_is_refused_whatever_its_data(server, model, tensor):
    status, text = server.fetch(f"/v2/models/{model}/infer", {"inputs": [tensor]})
    assert (status, "is too large" in text) == (400, True)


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
