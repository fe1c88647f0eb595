import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.loopback_only import is_isolated, unroutable_count
from tests.support.ray_nodes import MODEL
from tests.support.repository_server import repository_server


def test_the_ray_that_the_command_starts_contacts_nothing():
    assert is_isolated()
    with repository_server(Path(__file__).parents[1] / "models", "--replicas=1") as server:
        assert server.grpc.total("whereabouts", 2, 1, "SE") == 2
    assert (server.process.returncode, unroutable_count()) == (0, 0)
    assert "ERROR" not in server.log


@pytest.mark.parametrize(
    ("arguments", "cause", "is_brief"),
    [
        ([f"{MODEL}-mistyped"], "could not be fetched", True),
        ([MODEL, "--device=cuda"], "1 needed, but Ray finds 0", True),
        ([MODEL, "--max-model-len=9999999"], "has only 8192 positions", False),
    ],
)
def test_replicas_that_cannot_start_end_the_command_with_the_cause(arguments, cause, is_brief):
    assert is_isolated()
    command = [sys.executable, "-m", "ropeway", "serve", "--replicas=1", "--port=0", *arguments]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=180)
    assert ended.returncode == 1
    assert cause in ended.stderr.splitlines()[-1]
    assert not (is_brief and "Traceback" in ended.stderr)


def test_sigterm_while_replicas_load_ends_the_command_cleanly():
    assert is_isolated()
    command = [sys.executable, "-m", "ropeway", "serve", "--replicas=1", "--port=0", MODEL]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "ServeReplica" in line)
        process.terminate()
        log = process.stderr.read()
    assert (process.returncode, "SIGTERM received" in log) == (0, False), log
