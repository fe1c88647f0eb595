import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from shutil import which

import pytest

from ropeway.models.loading.opening import open_checkpoint
from tests.support.loopback_only import UNSHARE, isolated
from tests.support.ray_nodes import MODEL


def test_on_a_real_ray_that_can_reach_only_loopback():
    if not find_spec("ray"):
        pytest.skip("The cluster extra is not installed.")
    if not which("unshare") or subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("This system makes no network namespace for this user.")
    open_checkpoint(MODEL, None)  # Downloads it while that is still possible.
    folder = Path(__file__).with_name("on_ray")
    command = [sys.executable, "-m", "pytest", "--tb=short", "--disable-warnings", str(folder)]
    assert subprocess.run(isolated(command), timeout=600).returncode == 0


def test_the_plain_server_never_imports_ray():
    modules = "ropeway.cli.main, ropeway.server.http_server, ropeway.server.triton.protocol"
    script = f"import sys, {modules}; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
