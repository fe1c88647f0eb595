import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from shutil import which

import pytest

from ropeway.models.loading.opening import open_checkpoint
from tests.support.loopback_only import UNSHARE, isolated
from tests.support.ray_nodes import MODEL
from tests.support.requirements import require


@pytest.mark.parametrize("chosen", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_on_a_real_ray_that_can_reach_only_loopback(chosen):
    require(find_spec("ray"), "Ray's tests need the cluster extra.")
    can_isolate = which("unshare") and not subprocess.run([*UNSHARE, "true"]).returncode
    require(can_isolate, "Ray's tests need `unshare` to make a network namespace for this user.")
    open_checkpoint(MODEL, None)  # Downloads it while that is still possible.
    folder = Path(__file__).with_name("on_ray")
    command = [sys.executable, "-m", "pytest", "--tb=short", "--disable-warnings", str(folder)]
    assert subprocess.run(isolated([*command, "-m", chosen]), timeout=600).returncode == 0


def test_the_plain_server_never_imports_ray():
    modules = (
        "ropeway.cli.main, ropeway.server.asgi.http_server, ropeway.server.triton.grpc.service"
    )
    script = f"import sys, {modules}; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
