import json

import pytest
from tritonclient.utils import InferenceServerException


def test_health(client):
    assert client.triton.is_server_live()
    assert client.triton.is_server_ready()
    assert client.triton.is_model_ready("chain", "1")
    assert not client.triton.is_model_ready("chain", "2")


def test_metadata_leaves_out_controls_and_state(server):
    assert server.http.triton.get_model_metadata("total") == {
        "name": "total",
        "versions": ["1"],
        "platform": "python",
        "inputs": [{"name": "X", "datatype": "INT32", "shape": [-1, 1]}],
        "outputs": [{"name": "SUM", "datatype": "INT32", "shape": [-1, 1]}],
    }
    assert server.grpc.triton.get_model_metadata("probe").inputs[0].shape == [-1, 1]
    assert "sequence" in server.grpc.triton.get_server_metadata().extensions


def test_the_config_has_its_defaults_and_64_bit_numbers(server):
    assert server.http.triton.get_model_config("total")["sequence_batching"]["oldest"] == {
        "max_candidate_sequences": 0,
        "preferred_batch_size": [4],
        "max_queue_delay_microseconds": 0,
        "preserve_ordering": True,
    }
    config = server.grpc.triton.get_model_config("history").config
    assert config.sequence_batching.max_sequence_idle_microseconds == 1_000_000
    assert server.grpc.triton.get_model_config("bare").config.max_batch_size == 4


def test_statistics_and_metrics_count_requests_but_not_padding(server):
    def counts():
        (model,) = server.grpc.triton.get_inference_statistics("probe").model_stats
        pairs = sum(b.compute_infer.count for b in model.batch_stats if b.batch_size == 2)
        return [
            model.inference_count,
            model.execution_count,
            model.inference_stats.queue.count,
            server.metric("nv_inference_request_success", "probe"),
            server.metric("nv_inference_request_failure", "probe"),
            pairs,
        ]

    before = counts()
    for name, flags in [("a", "S"), ("b", "SE"), ("a", "E")]:
        server.http.infer("probe", 1, name, flags)
    with pytest.raises(InferenceServerException):
        server.http.infer("probe", 1, "a")
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [3, 3, 3, 3, 1, 1]


def test_statistics_and_the_index_cover_every_model(server):
    index = server.http.triton.get_model_repository_index()
    assert {"name": "chain", "version": "1", "state": "READY"} in index
    names = [entry["name"] for entry in index]
    assert [m.name for m in server.grpc.triton.get_model_repository_index().models] == names
    assert [
        m["name"] for m in json.loads(server.fetch("/v2/models/stats")[1])["model_stats"]
    ] == names


def test_loading_and_shared_memory_are_opt_in(client):
    with pytest.raises(InferenceServerException, match="not allowed"):
        client.triton.unload_model("total")
    with pytest.raises(InferenceServerException, match="--allow-client-shm"):
        client.triton.get_system_shared_memory_status()
    given = client.inputs(1)
    given[0].set_shared_memory("in", 4)
    with pytest.raises(InferenceServerException, match="--allow-client-shm"):
        client.triton.infer("doubler", given)
