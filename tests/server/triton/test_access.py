"""API keys and TLS on Triton's protocol."""

import json
import subprocess
from pathlib import Path

import grpc
import pytest
import tritonclient.grpc
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException

from ropeway import InferenceEngine
from ropeway.server.access import ApiKeys
from ropeway.server.http.tls import Tls
from tests.support.fake_executor import FakeExecutor
from tests.support.http_server import wait_until
from tests.support.triton_in_process import LANGUAGE_MODEL, kserve

ANN, BOB, LOWLY = ({"authorization": f"Bearer {key}"} for key in ("ann", "bob", "lowly"))
METHODS = [m.name for m in service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods]
ASKER = f"""platform: "ensemble"
input {{ name: "text_input" data_type: TYPE_STRING dims: 1 }}
output {{ name: "cached" data_type: TYPE_UINT32 dims: 1 }}
ensemble_scheduling {{ step {{
  model_name: "{LANGUAGE_MODEL}" model_version: -1
  input_map {{ key: "text_input" value: "text_input" }}
  output_map {{ key: "num_cached_tokens" value: "cached" }} }} }}"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    (root / "asker").mkdir()
    (root / "asker" / "config.pbtxt").write_text(ASKER)
    with kserve(
        [Path(__file__).parent / "models", root],
        InferenceEngine(FakeExecutor(vocab_size=1000, max_model_len=128)),
        keys=ApiKeys(["ann", "bob", "lowly:background"]),
        explicit_control=True,
        startup_models=["probe", "asker"],
    ) as started:
        yield started


def status_of(server, path, data=b"", key=None):
    with grpc.insecure_channel(server.grpc_address) as channel:
        try:
            list(channel.unary_stream(path)(data, timeout=20, metadata=[*(key or {}).items()]))
        except grpc.RpcError as error:
            return error.code().name
        return "OK"


@pytest.mark.parametrize("key", [None, {"authorization": "Bearer eve"}], ids=["none", "wrong"])
def test_every_grpc_method_but_health_needs_a_key(server, key):
    paths = [f"/inference.GRPCInferenceService/{method}" for method in [*METHODS, "AddedLater"]]
    paths.append("/grpc.health.v1.Health/Check")
    statuses = {path.rpartition("/")[2]: status_of(server, path, key=key) for path in paths}
    unguarded = {name: status for name, status in statuses.items() if status != "UNAUTHENTICATED"}
    assert unguarded == {"ServerLive": "OK", "ServerReady": "OK", "Check": "OK"}


def test_a_health_check_cannot_be_large(server):
    path = "/inference.GRPCInferenceService/ServerLive"
    assert status_of(server, path, b"\x08\x01" * 1000) == "RESOURCE_EXHAUSTED"


def test_http_refuses_in_tritons_dialect(server):
    status, text = server.fetch("/v2/models/probe")
    assert (status, json.loads(text).keys()) == (401, {"error"})
    assert server.fetch("/v2/health/ready")[0] == 200
    assert server.fetch("/v2/models/probe", headers=ANN)[0] == 200


def test_keys_never_share_a_sequence(server, client):
    client.infer("probe", 1, "same", "S", headers=ANN)
    with pytest.raises(InferenceServerException, match="sequence same to model 'probe' must"):
        client.infer("probe", 10, "same", headers=BOB)
    client.infer("probe", 10, "same", "S", headers=BOB)
    assert client.total("probe", 1, "same", "E", headers=ANN) == 2
    assert client.total("probe", 10, "same", "E", headers=BOB) == 20


def test_keys_never_share_a_context_with_an_integer_id(server):
    path, body = f"/v2/models/{LANGUAGE_MODEL}/generate", {"text_input": "one", "sequence_id": 5}
    assert server.fetch(path, body | {"sequence_start": True, "max_tokens": 1}, ANN)[0] == 200
    status, text = server.fetch(path, body, BOB)
    assert (status, "sequence 5 to model" in text) == (400, True)
    assert server.fetch(path, body | {"sequence_end": True}, ANN)[0] == 200


def test_keys_never_share_cached_prompts_even_through_an_ensemble(server):
    def cached(key):
        _, text = server.fetch("/v2/models/asker/generate_stream", {"text_input": "雨" * 20}, key)
        return json.loads(text.removeprefix("data: "))["cached"]

    assert [cached(key) > 0 for key in (ANN, BOB, ANN)] == [False, False, True]


def test_a_key_gets_no_more_than_its_highest_priority(server):
    def waits(count):
        line = f'ropeway_sequence_backlog{{model="probe",version="1"}} {count}'
        wait_until(lambda: line in server.fetch("/metrics", headers=ANN)[1])

    for name in "ab":
        server.grpc.infer("probe", 1, name, "S", headers=ANN)
    order = []
    for count, (key, priority) in enumerate([(LOWLY, 1), (BOB, 3)], 1):
        server.grpc.triton.async_infer(
            "probe",
            server.grpc.inputs(count),
            lambda result, error: order.append(error or result.as_numpy("SUM").item()),
            sequence_id="c",
            sequence_start=True,
            sequence_end=True,
            priority=priority,
            headers=key,
        )
        waits(count)
    server.grpc.infer("probe", 1, "a", "E", headers=ANN)
    wait_until(lambda: len(order) == 2)
    server.grpc.infer("probe", 1, "b", "E", headers=ANN)
    assert order == [2, 1]


@pytest.mark.parametrize("name", ["../models/doubler", "./doubler", "doubler/", "{here}/doubler"])
def test_a_name_is_never_taken_for_a_path(client, name):
    name = name.format(here=Path(__file__).parent / "models")
    with pytest.raises(InferenceServerException, match="no such model"):
        client.triton.load_model(name, headers=ANN)


def test_grpc_is_served_over_tls(tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    with kserve(tls=Tls(certificate, key)) as server:
        with tritonclient.grpc.InferenceServerClient(
            server.grpc_address, ssl=True, root_certificates=certificate
        ) as client:
            assert client.is_server_live()
        with pytest.raises(InferenceServerException, match="UNAVAILABLE"):
            server.grpc.triton.is_server_live()
