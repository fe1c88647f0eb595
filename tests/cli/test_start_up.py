"""What a server imports before its first answer, and on which thread."""

import re
import subprocess
import sys

import httpx
import pytest

from tests.support.tiny_models import write_tiny_model

# Tells of each import on stdout.
WATCHED = """
import sys, threading

class Watcher:
    def find_spec(self, name, path, target=None):
        print(threading.current_thread().name, name, flush=True)

sys.meta_path.insert(0, Watcher())
from ropeway.__main__ import main
main()
"""
NOT_FOR_A_COMPLETION = {
    *("aiohttp", "google.protobuf", "grpc", "httpx", "huggingface_hub.hf_api", "jinja2"),
    *("llguidance", "onnxruntime", "PIL", "prometheus_client", "ray", "rich", "tomllib"),
    *("websockets", "ropeway.models.checkpoint.gguf.checkpoint", "ropeway.models.loading.library"),
    *("ropeway.server.llm.anthropic.messages", "ropeway.storage.directory"),
    "ropeway.tensor_models.repository",
}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
REQUESTS = {
    "/v1/chat/completions": CHAT | {"stream": True},
    "/v1/messages": CHAT,
    "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
    "/api/generate": {"prompt": "Hi", "options": {"num_predict": 1}},
    **dict.fromkeys(("/v1/models", "/api/tags", "/api/version", "/dashboard/state", "/metrics")),
}


@pytest.fixture(scope="module")
def imports(tmp_path_factory):
    """The threads and modules of three times: until ready, until a first answer, and later."""
    folder = tmp_path_factory.mktemp("start")
    model = write_tiny_model(folder / "model", "llama")
    command = [sys.executable, "-c", WATCHED, "serve", model, "--port=0", "--device=cpu"]
    with (
        (folder / "imports").open("w") as written,
        (folder / "imports").open() as told,
        subprocess.Popen(command, stdout=written, stderr=subprocess.PIPE, text=True) as server,
    ):
        try:
            url = next(filter(None, (re.search(r"Ready at (\S+)", x) for x in server.stderr)))[1]
            times = [told.readlines()]
            with httpx.Client(base_url=url, timeout=60) as client:
                first = {"/v1/completions": {"prompt": "Hi", "max_tokens": 1}}
                for requests in (first, REQUESTS):
                    for path, body in requests.items():
                        body = body and body | {"model": str(model)}
                        answer = client.request("POST" if body else "GET", path, json=body)
                        answer.raise_for_status()
                    times.append(told.readlines())
        finally:
            server.kill()
    return [[line.split() for line in lines] for lines in times]


def test_a_first_completion_waits_for_nothing_that_it_does_not_need(imports):
    ready, answered, later = ({name for _, name in time} for time in imports)
    assert NOT_FOR_A_COMPLETION & (ready | answered) == set()
    assert {"jinja2", "prometheus_client"} <= later


def test_no_request_imports_on_the_event_loop(imports):
    ready, *requests = ([n for thread, n in time if "ropeway-http" in thread] for time in imports)
    assert ready, "the loop's thread has another name"
    assert requests == [[], []]
