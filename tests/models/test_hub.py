"""Hub ids, through the real Hub client and a small local stand-in for the Hub."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

COMMIT = "ab" * 20
FIND = """
import sys
from ropeway.core.errors import ModelLoadError
from ropeway.models.hub import find_model_folder

try:
    print(*sorted(path.name for path in find_model_folder(sys.argv[1]).iterdir()))
except ModelLoadError as error:
    print(error)
"""


class Hub(BaseHTTPRequestHandler):
    """Holds one model, acme/tiny."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.paths.append(path)
        files = self.server.files
        if "/acme/gated/" in path:
            self.answer(403, b"{}", {"X-Error-Code": "GatedRepo"})
        elif "/acme/tiny/" not in path:
            self.answer(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif "/resolve/" in path:
            content = files[path.rpartition("/")[2]]
            self.answer(200, content, {"ETag": digest(content), "X-Repo-Commit": COMMIT})
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(content), "oid": digest(content)}
                for name, content in files.items()
            ]
            self.answer(200, json.dumps(tree).encode(), {})
        else:
            info = {"id": "acme/tiny", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
            self.answer(200, json.dumps(info).encode(), {})

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def digest(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(pristine_llama):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths = []
        server.files = {path.name: path.read_bytes() for path in pristine_llama.iterdir()}
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def find(hub, tmp_path):
    """In a process of its own, as the client reads its settings when it is imported."""
    environment = {name: value for name, value in os.environ.items() if "HF_" not in name} | {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "NO_PROXY": "127.0.0.1",
    }
    return lambda hub_id, **variables: subprocess.check_output(
        [sys.executable, "-c", FIND, hub_id], env=environment | variables, text=True, timeout=60
    )


def test_only_what_is_needed_is_fetched_and_only_once(hub, find, tmp_path):
    needed = sorted(hub.files)
    hub.files |= {"pytorch_model.bin": b"pickle", "consolidated.safetensors": b"a second copy"}
    assert find("acme/tiny").split() == needed

    hub.paths.clear()
    assert find("acme/tiny").split() == needed
    assert hub.paths == []

    max(tmp_path.glob("hub/*/snapshots/*/model-*.safetensors")).unlink()
    assert find("acme/tiny").split() == needed


def test_a_mistyped_id(find):
    assert "acme/tiyn is neither a folder nor a model" in find("acme/tiyn")


def test_a_gated_model(find):
    assert "acme/gated is gated" in find("acme/gated")


def test_offline_with_nothing_cached(hub, find):
    assert "could not be fetched" in find("acme/tiny", HF_HUB_OFFLINE="1")
    assert hub.paths == []
