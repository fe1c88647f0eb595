"""The files in deploy/: their own commands, variables and probes, on a real server."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import yaml
from starlette.testclient import TestClient

from ropeway.server.access import ApiKeys
from ropeway.server.asgi.gate import Gate
from ropeway.server.service import Service
from ropeway.server.settings import ServerSettings
from tests.support.http_server import ROPEWAY, serving
from tests.support.requirements import require
from tests.support.tiny_models import write_tiny_model

DEPLOY = Path(__file__).parents[2] / "deploy"
DOCKERFILE, UNIT = (DEPLOY / "Dockerfile").read_text(), (DEPLOY / "ropeway.service").read_text()
IMAGE_VARIABLES = dict(re.findall(r"^ENV (?!PATH)(\w+)=(.*)", DOCKERFILE, re.MULTILINE))
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DRAINING_S = ServerSettings().repository.exit_timeout_s


def instruction(name):
    return json.loads(re.search(rf"^{name} (\[.*\])", DOCKERFILE, re.MULTILINE)[1])


def directives(name):
    return re.findall(rf"^{name}=(.*)", UNIT, re.MULTILINE)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_tiny_model(tmp_path_factory.mktemp("model"), "llama"))


@pytest.fixture
def running(tmp_path, model):
    """Runs a command with its absolute paths under a folder, a tiny model and any free port."""

    def placed(text):
        text = re.sub(r"(^|=)/", rf"\1{tmp_path}/", text)
        return text.replace(MODEL, model)

    @contextmanager
    def run(arguments, variables):
        (tmp_path / "etc/ropeway").mkdir(parents=True)
        (tmp_path / "etc/ropeway/keys").write_text("key\n")
        variables = os.environ | {name: placed(value) for name, value in variables.items()}
        command = [*ROPEWAY, *map(placed, arguments), "--port=0"]
        with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True) as server:
            try:
                log = ""
                while not (ready := re.search(r"Ready at \S+:(\d+)", log)):
                    line = server.stderr.readline()
                    assert line, log
                    log += line
                assert "no effect" not in log
                with httpx.Client(base_url=f"http://127.0.0.1:{ready[1]}", timeout=60) as http:
                    body = {"prompt": "Hi", "max_tokens": 1}
                    for key, status in (("other", 401), ("key", 200)):
                        answer = http.post("/v1/completions", json=body, headers={"x-api-key": key})
                        assert answer.status_code == status
                    yield http
                server.terminate()
                assert server.wait(60) == 0
            finally:
                server.kill()

    return run


def test_the_images_command_and_health_check(running):
    def check(port):
        command = [sys.executable, *instruction(" +CMD")[1:]]
        return subprocess.run(command, env={"ROPEWAY_PORT": str(port)}, capture_output=True)

    assert instruction("ENTRYPOINT") == ["ropeway"]
    given = {"ROPEWAY_API_KEY": "key", "ROPEWAY_MODEL": MODEL}
    with running(instruction("CMD"), IMAGE_VARIABLES | given) as http:
        assert check(http.base_url.port).returncode == 0
    with serving(Service(is_healthy=lambda: False)) as url:
        assert check(url.rpartition(":")[2]).returncode == 1


def test_the_units_command(running):
    [command], [stop_s] = directives("ExecStart"), directives("TimeoutStopSec")
    variables = dict(line.split("=") for line in directives("Environment"))
    with running(shlex.split(command)[1:], variables):
        assert int(stop_s) > DRAINING_S


def test_systemd_takes_the_unit(tmp_path):
    require(shutil.which("systemd-analyze"), "This test needs systemd-analyze on PATH.")
    unit = tmp_path / "ropeway.service"
    unit.write_text(UNIT.replace("/opt/ropeway/bin/ropeway", sys.executable))
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (result.returncode, "ropeway" in result.stderr) == (0, False), result.stderr


def test_the_pods_command_and_probes(running):
    workload, service = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    pod = workload["spec"]["template"]["spec"]
    [container], user = pod["containers"], pod["securityContext"]["runAsUser"]
    [port] = container["ports"]
    assert f"\nUSER {user}:" in DOCKERFILE
    assert port["containerPort"] == int(IMAGE_VARIABLES["ROPEWAY_PORT"])
    assert service["spec"]["ports"][0]["targetPort"] == port["name"]
    pause_s = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] > pause_s + DRAINING_S
    probes = [container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "liveness", "readiness")]
    assert {probe["port"] for probe in probes} == {port["name"]}

    def statuses(http):
        return [http.get(probe["path"]).status_code for probe in probes]

    with running(container["args"], IMAGE_VARIABLES) as http:
        assert statuses(http) == [200, 200, 200]
    loading = TestClient(Gate(ApiKeys(["key"])))
    assert statuses(loading) == [200, 200, 503]
