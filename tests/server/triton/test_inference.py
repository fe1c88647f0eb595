import json

import ml_dtypes
import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

HTTP_STATUS = {"INVALID_ARGUMENT": "400", "NOT_FOUND": "404", "INTERNAL": "500"}
HTTP_STATUS |= {"UNIMPLEMENTED": "501", "UNAVAILABLE": "503"}
ONE = np.ones((1, 1), np.int32)


def assert_fails(status, phrase, call, *arguments, **options):
    with pytest.raises(InferenceServerException) as caught:
        call(*arguments, **options)
    assert phrase in caught.value.message()
    assert caught.value.status() in (HTTP_STATUS[status], f"StatusCode.{status}")


@pytest.mark.parametrize(("model", "sequence_id"), [("probe", "雨"), ("total", 2**63 - 1)])
def test_a_sequence_runs_over_any_mix_of_transports(server, stream, model, sequence_id):
    assert server.http.total(model, 1, sequence_id, "S") == 1
    assert server.grpc.total(model, 2, sequence_id) == 3
    stream.send(model, 4, sequence_id, "E")
    assert stream.values(1) == [7]


@pytest.mark.parametrize(
    ("status", "phrase", "arguments"),
    [
        ("INVALID_ARGUMENT", "non-zero or non-empty correlation ID", ("total", 1)),
        ("INVALID_ARGUMENT", "sequence 9 to model 'total' must specify the START", ("total", 1, 9)),
        (
            "INVALID_ARGUMENT",
            "must specify batch-size 1",
            ("total", {"X": ONE.repeat(2, 0)}, 1, "S"),
        ),
        ("INVALID_ARGUMENT", "but model 'probe' expects 'STRING'", ("probe", 1, 1, "S")),
        ("INVALID_ARGUMENT", "unexpected shape for input", ("total", {"X": ONE[0]}, 1, "S")),
        ("INVALID_ARGUMENT", "data-type is 'FP64'", ("total", {"X": ONE * 1.0}, 1, "S")),
        ("INVALID_ARGUMENT", "unexpected inference input 'OLD'", ("total", {"OLD": ONE}, 1, "S")),
        ("INVALID_ARGUMENT", "missing: X", ("total", {}, 1, "S")),
        ("INVALID_ARGUMENT", "unlucky", ("total", 13, 1, "SE")),
        ("UNIMPLEMENTED", "longer than 128 characters", ("total", 1, "x" * 129, "S")),
        ("UNIMPLEMENTED", "decoupled transaction policy", ("counter", 1)),
        ("NOT_FOUND", "Request for unknown model", ("absent", 1)),
        ("INTERNAL", "Failed to process the request(s)", ("probe", -1, "a", "SE")),
        ("INTERNAL", "雨 100% as ordered", ("probe", -2, "a", "SE")),
    ],
)
def test_errors_have_tritons_status_and_phrase(client, status, phrase, arguments):
    assert_fails(status, phrase, client.infer, *arguments)


def test_a_failed_request_leaves_its_sequence_and_its_state(client):
    assert client.total("total", 5, 1, "S") == 5
    assert_fails("INVALID_ARGUMENT", "unlucky", client.infer, "total", 13, 1)
    state = [client.protocol.InferRequestedOutput("NEW")]
    phrase = "unexpected inference output"
    assert_fails("INVALID_ARGUMENT", phrase, client.infer, "total", 1, 1, "E", outputs=state)
    assert client.total("total", 1, 1, "E") == 6


def test_a_backlogged_sequence_times_out(client):
    for name in "ab":
        client.infer("probe", 1, name, "S")
    phrase = "timeout of the corresponding sequence has been expired"
    assert_fails("UNAVAILABLE", phrase, client.infer, "probe", 1, "c", "S", timeout=1000)
    for name in "ab":
        client.infer("probe", 1, name, "E")


def test_every_data_type_survives_the_trip_and_dlpack(client):
    arrays = {"TYPE_BOOL": np.array([True, False]), "TYPE_STRING": np.array([b"\xff", b""], object)}
    for bits in (8, 16, 32, 64):
        arrays[f"TYPE_INT{bits}"] = np.array([-(2 ** (bits - 1)), 1], f"int{bits}")
        arrays[f"TYPE_UINT{bits}"] = np.array([2**bits - 1, 1], f"uint{bits}")
    arrays |= {f"TYPE_FP{bits}": np.array([0.1, np.inf], f"float{bits}") for bits in (16, 32, 64)}
    arrays["TYPE_BF16"] = np.array([0.1, -3], ml_dtypes.bfloat16)
    result = client.infer("echo", arrays)
    for name, array in arrays.items():
        np.testing.assert_array_equal(result.as_numpy(f"{name}_OUT"), array, strict=True)


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_a_tensor_larger_than_any_window_or_buffer(client, compression):
    array = np.arange(3 << 20, dtype=np.int32) // 1000
    option = "compression_algorithm" if "grpc" in client.protocol.__name__ else None
    options = {option or "request_compression_algorithm": compression}
    result = client.infer("echo", {"TYPE_INT32": array}, **options)
    assert np.array_equal(result.as_numpy("TYPE_INT32_OUT"), array)


def test_a_request_past_the_size_limit_is_refused(server):
    with pytest.raises(InferenceServerException, match="larger than 64 MiB"):
        server.grpc.infer("echo", {"TYPE_UINT8": np.zeros(65 << 20, np.uint8)})
    status, text = server.fetch("/v2/models/echo/infer", b"", {"Content-Length": str(65 << 20)})
    assert (status, "larger than 64 MiB" in text) == (400, True)


def test_json_tensors_and_parameters(server):
    inputs = [
        {"name": "TYPE_UINT64", "datatype": "UINT64", "shape": [2], "data": [[2**64 - 1], [0]]},
        {"name": "TYPE_STRING", "datatype": "BYTES", "shape": [1], "data": ["<雨>"]},
    ]
    body = {"id": "7", "inputs": inputs, "parameters": {"mood": 0.5, "priority": 1}}
    answer = json.loads(server.fetch("/v2/models/echo/versions/1/infer", body)[1])
    assert (answer["id"], answer["parameters"]) == ("7", {"mood": 0.5})
    assert {output["name"]: output["data"] for output in answer["outputs"]} == {
        "TYPE_UINT64_OUT": [2**64 - 1, 0],
        "TYPE_STRING_OUT": ["<雨>"],
    }


def test_generate_and_generate_stream(server):
    answer = json.loads(server.fetch("/v2/models/doubler/generate", {"X": 4})[1])
    assert answer == {"model_name": "doubler", "model_version": "1", "Y": 8}
    status, text = server.fetch("/v2/models/counter/generate_stream", {"X": 3})
    events = [json.loads(event.removeprefix("data: ")) for event in text.split("\n\n")[:-1]]
    assert (status, [event["N"] for event in events]) == (200, [1, 2, 3])
    assert server.fetch("/v2/models/counter/generate_stream", {"X": "3"})[0] == 400


def test_a_model_calls_other_models(client):
    result = client.infer("caller", 2).as_numpy("SUM")
    assert result.tolist() == [[1 + 2 + 3 + 4]]
    assert_fails("INTERNAL", "not seven", client.infer, "caller", 7)


def test_a_dead_process_fails_its_request_and_restarts(client):
    client.infer("probe", 1, "a", "S")
    assert_fails("INTERNAL", "process died (exit code 3)", client.infer, "probe", -3, "b", "S")
    assert_fails("INVALID_ARGUMENT", "START flag", client.infer, "probe", 1, "a")
    assert client.total("probe", 4, "a", "SE") == 4


def test_implicit_state_outlives_a_dead_process(server):
    server.grpc.infer("total", 5, 1, "S")
    assert_fails("INTERNAL", "process died", server.grpc.infer, "total", 666, 1)
    assert server.grpc.total("total", 1, 1, "E") == 6


def test_an_onnx_model_needs_no_configuration(client):
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    assert np.array_equal(client.infer("bare", {"X": x}).as_numpy("Y"), -x)


def test_onnx_state_grows_with_each_sequence(stream):
    for value, (sequence_id, flags) in enumerate([(1, "S"), (1, ""), (2, "S"), (1, "E"), (2, "E")]):
        stream.send("history", {"X": np.full((1, 1, 1), value + 1, np.float16)}, sequence_id, flags)
    histories = [stream.receive().as_numpy("NEW")[0].tolist() for _ in range(5)]
    assert histories == [[0, 1], [0, 1, 2], [0, 3], [0, 1, 2, 4], [0, 3, 5]]


def test_ragged_onnx_inputs_share_a_batch(stream):
    for values in ([1, 2], [3, 4, 5]):
        stream.send("ragged", {"X": np.array([values], np.int32)})
    results = [stream.receive() for _ in range(2)]
    assert [result.as_numpy("Y").tolist() for result in results] == [[[-1, -2]], [[-3, -4, -5]]]
    assert [result.as_numpy("END").tolist() for result in results] == [[[2]], [[5]]]


def test_a_request_that_an_onnx_graph_rejects_does_not_fail_its_batch_mate(stream):
    stream.send("lookup", 5)
    stream.send("lookup", 1)
    refusal, value = stream.values(2, "Y")
    assert ("out of data bounds" in refusal, value) == (True, 8)
