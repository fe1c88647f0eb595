import logging
import os
import signal
from pathlib import Path

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Tests import onnxruntime before Ropeway does.

HAS_GPU = Path("/dev/nvidiactl").exists()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when anything first imports it.

# Under `nohup`, servers would ignore the hang-ups that tests send. A handler is not inherited.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.fixture(autouse=True)
def _keep_log_level():
    """The command line raises it for the whole process, which later tests' `caplog` would see."""
    logger = logging.getLogger("ropeway")
    level = logger.level
    yield
    logger.setLevel(level)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="It needs a real NVIDIA GPU."))
