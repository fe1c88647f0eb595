"""Starting, loading, unloading and stopping. Each test has a server of its own."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest
from tritonclient.utils import InferenceServerException

from tests.support.http_server import ROPEWAY, wait_until
from tests.support.repository_server import repository_server

MODELS = Path(__file__).parent / "models"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(MODELS, tmp_path / "models")


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_explicit_control(folder):
    with repository_server(folder, "--model-control-mode=explicit") as server:
        http, grpc = server.http.triton, server.grpc.triton
        assert {"name": "doubler"} in http.get_model_repository_index()
        grpc.load_model("counting_chain")
        assert http.is_model_ready("doubler")

        shutil.copytree(folder / "doubler" / "1", folder / "doubler" / "2")
        edit(folder / "doubler" / "2" / "model.py", "2 * x", "3 * x")
        http.load_model("doubler")
        assert server.http.infer("doubler", 1).as_numpy("Y") == 3

        with pytest.raises(InferenceServerException, match="max_batch_size: must not be negative"):
            http.load_model("doubler", config=json.dumps({"max_batch_size": -1}))
        with pytest.raises(InferenceServerException, match="no such model"):
            grpc.load_model("../models/doubler")
        outside = {"backend": "python", "default_model_filename": "../../total/1/model.py"}
        with pytest.raises(InferenceServerException, match="leads out of the model's folder"):
            grpc.load_model("doubler", config=json.dumps(outside))
        circular = {"ensemble_scheduling": {"step": [{"model_name": "counting_chain"}]}}
        with pytest.raises(InferenceServerException, match="contains itself"):
            grpc.load_model("doubler", config=json.dumps(circular))
        assert http.is_model_ready("doubler", "2")

        grpc.unload_model("counting_chain", unload_dependents=True)
        assert not any(http.is_model_ready(name) for name in ("counting_chain", "counter"))
        assert http.is_server_ready()


def test_a_sequence_expires_when_idle_but_not_while_another_step_holds_it_up(folder):
    edit(folder / "total" / "config.pbtxt", "60000000", "300000")
    flags = ["--model-control-mode=explicit", "--load-model=chain"]
    with repository_server(folder, *flags) as server, server.stream() as stream:
        for name in "ab":
            server.http.infer("probe", 1, name, "S")
        stream.send("chain", 1, "held", "S")
        stream.send("chain", 1, "held", "E")
        server.wait_for_metric("ropeway_sequence_backlog", "probe", 1)
        server.http.infer("total", 1, "idle", "S")
        server.wait_for_metric("ropeway_sequence_expired_total", "total", 1)
        for name in "ab":
            server.http.infer("probe", 1, name, "E")
        assert stream.values(2) == [2, 6]


def test_a_launch_script_for_triton_and_a_graceful_stop(folder):
    flags = ["--model-control-mode", "explicit", "--load-model", "total", "--metrics-port", "0"]
    flags += ["--pinned-memory-pool-byte-size=1024", "--cuda-memory-pool-byte-size", "0:1024"]
    with repository_server(folder, *flags) as server:
        assert "--cuda-memory-pool-byte-size has no effect" in server.log
        metrics_url = re.search(r"Metrics at (\S+)/metrics", server.log)[1]
        with urlopen(f"{metrics_url}/metrics") as response:
            assert b"nv_inference_count{" in response.read()
        with pytest.raises(HTTPError, match="404"):
            urlopen(f"{metrics_url}/v2/models/total")

        server.grpc.infer("total", 1, 1, "S")
        server.process.terminate()
        while server.grpc.triton.is_server_ready():
            server.grpc.infer("total", 0, 1)
        with pytest.raises(InferenceServerException, match="Server is stopping"):
            server.grpc.infer("total", 1, 2, "S")
        assert server.grpc.total("total", 1, 1, "E") == 2
        assert server.process.wait(20) == 0


def test_a_process_that_cannot_restart_fails_requests_until_it_can(folder):
    file = folder / "probe" / "1" / "orders.py"
    with repository_server(folder, "--model-control-mode=explicit", "--load-model=probe") as server:
        moved = file.rename(folder / "orders")
        for value, phrase in [(-3, "process died"), (1, "could not be restarted")]:
            with pytest.raises(InferenceServerException, match=phrase):
                server.http.infer("probe", value, "a", "S")
        assert not server.http.triton.is_server_ready()
        moved.rename(file)
        wait_until(server.http.triton.is_server_ready)
        assert server.http.total("probe", 1, "a", "SE") == 1


def test_a_model_that_fails_to_load_stops_the_start_with_its_cause(tmp_path):
    (tmp_path / "m" / "1").mkdir(parents=True)
    (tmp_path / "m" / "1" / "model.py").write_text("import no_such_library")
    command = [*ROPEWAY, "serve", f"--model-repository={tmp_path}", "--port=0", "--grpc-port=0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert re.search(r"error: .*m/1/model\.py: .*no_such_library'$", result.stderr)


def test_serving_a_language_model_imports_nothing_of_this():
    modules = "ropeway.cli.main, ropeway.server.asgi.http_server, ropeway.server.llm.service"
    script = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"grpc", "hpack", "google.protobuf", "onnxruntime"} & set(loaded)
