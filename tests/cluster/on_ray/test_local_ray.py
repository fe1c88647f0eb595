import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ropeway.compute.cpu.machine import usable_memory_bytes
from tests.support.loopback_only import is_isolated, unroutable_count
from tests.support.onnx_models import write_onnx
from tests.support.ray_nodes import MODEL
from tests.support.repository_server import repository_server

KV_BYTES_PER_TOKEN = 23_040
MOST_OF_THE_MEMORY = f"--kv-cache-tokens={usable_memory_bytes() * 4 // 5 // KV_BYTES_PER_TOKEN}"


def test_the_ray_that_the_command_starts_carries_large_tensors_and_contacts_nothing(tmp_path):
    assert is_isolated()
    folder = shutil.copytree(Path(__file__).parents[1] / "models", tmp_path / "models")
    write_onnx(folder / "negate", None, "g (float[1,N] X) => (float[1,N] Y) { Y = Neg(X) }")
    large = np.arange(15 << 20, dtype=np.float32)[None]  # 60 MiB, of the 64 that a request may have
    with repository_server(folder, "--replicas=1") as server:
        assert np.array_equal(server.grpc.infer("negate", {"X": large}).as_numpy("Y"), -large)
        assert server.grpc.total("whereabouts", 2, 1, "SE") == 2
    assert (server.process.returncode, unroutable_count()) == (0, 0)
    assert "ERROR" not in server.log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "cause", "is_brief"),
    [
        ([f"{MODEL}-mistyped"], "could not be fetched", True),
        ([MODEL, "--device=cuda"], "1 needed, but Ray finds 0", True),
        ([MODEL, "--max-replicas=2", MOST_OF_THE_MEMORY], "Each replica's share", False),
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


@pytest.mark.slow
def test_sigterm_while_replicas_load_ends_the_command_cleanly():
    assert is_isolated()
    command = [sys.executable, "-m", "ropeway", "serve", "--replicas=1", "--port=0", MODEL]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "ServeReplica" in line)
        process.terminate()
        log = process.stderr.read()
    assert (process.returncode, "SIGTERM received" in log) == (0, False), log
