"""The gRPC port while a model's `initialize` is still running."""

import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

from tritonclient.grpc import InferenceServerClient

from tests.support.http_server import ROPEWAY, wait_until

MODEL = """
import os, time

class TritonPythonModel:
    def initialize(self, args):
        open({begun!r}, "w").close()
        while os.path.exists({begun!r}):
            time.sleep(0.01)

    def execute(self, requests):
        return []
"""


def test_health_checks_are_answered_at_once_and_other_calls_wait(tmp_path):
    begun, folder = tmp_path / "begun", tmp_path / "models" / "slow"
    (folder / "1").mkdir(parents=True)
    (folder / "1" / "model.py").write_text(MODEL.format(begun=str(begun)))
    (folder / "config.pbtxt").write_text(
        """input { name: "X" data_type: TYPE_INT32 dims: 1 }
        output { name: "Y" data_type: TYPE_INT32 dims: 1 }"""
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]  # The log names a port of 0 only once the models have loaded.
    flags = [f"--model-repository={folder.parent}", "--port=0", f"--grpc-port={port}"]
    with subprocess.Popen([*ROPEWAY, "serve", *flags]) as process:
        try:
            wait_until(begun.exists, timeout_s=60)
            with InferenceServerClient(f"127.0.0.1:{port}") as client, ThreadPoolExecutor() as pool:
                waiting = pool.submit(client.is_model_ready, "slow", client_timeout=30)
                assert client.is_server_live(client_timeout=10)
                assert not client.is_server_ready(client_timeout=10)
                assert not waiting.done()
                begun.unlink()
                assert waiting.result()
                assert client.is_server_ready()
        finally:
            begun.unlink(missing_ok=True)
            process.terminate()
