import os
import subprocess
import sys

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["80", "90"])
def test_every_kernel_compiles_ahead_of_time(capability, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.compute.cuda.compile_ahead", capability]
    assert subprocess.run(command, env=environment).returncode == 0
