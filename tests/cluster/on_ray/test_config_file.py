"""The example's Serve config, behind Serve's own proxy, as Ray scales it up and down."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import yaml
from tritonclient import http

from ropeway.server.http.listener import listen
from tests.support.http_server import wait_until
from tests.support.ray_nodes import running_replicas, serve_client
from tests.support.repository_server import Client

EXAMPLE = Path(__file__).parents[3] / "examples/cluster/serve.yaml"
QUICKLY = {"upscale_delay_s": 0, "downscale_delay_s": 1, "look_back_period_s": 1}


@pytest.fixture
def address(ray_address):
    from ray import serve
    from ray.serve.schema import ServeDeploySchema

    config = yaml.safe_load(EXAMPLE.read_text("utf-8"))
    [application] = config["applications"]
    application["args"]["model_repository"] = str(Path(__file__).parents[1] / "models")
    scaling = {"min_replicas": 1, "max_replicas": 2, "target_ongoing_requests": 5}
    scaling |= QUICKLY | {"metrics_interval_s": 0.5}
    application["deployments"] = [{"name": "Replica", "autoscaling_config": scaling}]
    with listen("127.0.0.1", 0) as free:
        port = free.getsockname()[1]
    serve.shutdown()
    serve.start(http_options=config["http_options"] | {"port": port})
    serve_client().deploy_apps(ServeDeploySchema(applications=[application]), _blocking=True)
    yield f"127.0.0.1:{port}"
    serve.shutdown()


@pytest.mark.slow
def test_no_request_or_sequence_is_lost_as_replicas_come_and_go(address):
    tensors, is_busy = Client(http, address), threading.Event()
    body = {"prompt": "Once upon", "max_tokens": 12, "seed": 1, "ignore_eos": True}

    def answer():
        response = httpx.post(f"http://{address}/v1/completions", json=body, timeout=120)
        return response.raise_for_status().json()["choices"][0]["text"]

    def keep_asking():
        answers = set()
        while is_busy.is_set():
            answers.add(answer())
        return answers

    def add(sequence_id, flags=""):
        result = tensors.infer("whereabouts", 1, sequence_id, flags)
        totals[sequence_id] = totals.get(sequence_id, 0) + 1
        assert result.as_numpy("SUM").item() == totals[sequence_id]
        return result.as_numpy("PID").item()

    def replica_count():
        [line] = (
            line
            for line in httpx.get(f"http://{address}/metrics").text.splitlines()
            if line.startswith("ropeway_replicas ")
        )
        return float(line.split()[1])

    for header in ({"origin": "https://elsewhere.example"}, {"host": "elsewhere.example"}):
        assert httpx.get(f"http://{address}/v1/models", headers=header).status_code == 403
    expected, totals = answer(), {}
    first = add(1, "S")
    is_busy.set()
    with ThreadPoolExecutor(10) as pool:
        askers = [pool.submit(keep_asking) for _ in range(10)]
        try:
            wait_until(lambda: add(1) == first and replica_count() == 2, timeout_s=120)
            second = add(2, "S")
        finally:
            is_busy.clear()
    assert second != first
    assert set.union(*(asker.result() for asker in askers)) == {expected}

    def goes_on_and_has_shrunk():
        assert (answer(), add(1), add(2)) == (expected, first, second)
        return len(running_replicas()) == replica_count() == 1

    wait_until(goes_on_and_has_shrunk, timeout_s=120)
    assert (add(1, "E"), add(2, "E")) == (first, second)
