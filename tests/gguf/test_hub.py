"""`repo:quant`, through the command line and the real Hub client, against a local Hub."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ropeway.models.gguf.hub import _matches, _models
from tests.support.gguf_files import write_gguf

COMMIT = "1" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        files, path = self.server.files, self.path.partition("?")[0]
        if path == "/api/models/acme/tiny-GGUF":
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps(
                {"id": "acme/tiny-GGUF", "sha": COMMIT, "siblings": siblings}
            ).encode()
        else:
            body = files.get(path.removeprefix(f"/acme/tiny-GGUF/resolve/{COMMIT}/"), b"")
        self.send_response(200 if body else 404)
        if not body:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    write_gguf(tmp_path / "tiny-Q4_0.gguf", type_of=lambda _: "Q4_0", split_max_tensors=12)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {f"Q4_0/{path.name}": path.read_bytes() for path in tmp_path.iterdir()}
        server.files |= {"tiny-Q8_0.gguf": b"unwanted", "README.md": b"unwanted"}
        server.requests = []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def generate(hub, cache, model):
    settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_CACHE": str(cache)}
    return subprocess.run(
        [sys.executable, "-m", "ropeway", "generate", model, "hello", "--max-tokens=4", "--seed=1"],
        env=os.environ | settings | {"HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"},
        capture_output=True,
        text=True,
    )


def test_a_quant_is_fetched_once(hub, tmp_path):
    first = generate(hub, tmp_path / "cache", "acme/tiny-GGUF:q4_0")
    assert first.returncode == 0, first.stderr
    assert not any("Q8_0" in path or "README" in path for path in hub.requests)
    hub.requests.clear()
    second = generate(hub, tmp_path / "cache", "acme/tiny-GGUF:Q4_0")
    assert (second.returncode, second.stdout, hub.requests) == (0, first.stdout, [])


@pytest.mark.parametrize(
    ("model", "hint"),
    [
        ("acme/tiny-GGUF:Q6_K", "tiny-Q8_0.gguf"),
        ("acme/other:Q4_0", "spelling"),
        ("acme/tiny-GGUF", "acme/tiny-GGUF:Q4_K_M"),
    ],
)
def test_a_wrong_name_is_explained(hub, tmp_path, model, hint):
    result = generate(hub, tmp_path / "cache", model)
    assert result.returncode != 0
    assert hint in result.stderr


@pytest.mark.parametrize(
    ("quant", "expected"),
    [
        ("F16", ["m.f16.gguf"]),
        ("Q4_0", ["m-Q4_0.gguf"]),
        ("Q6_K", ["m-Q6_K.gguf"]),
        ("UD-Q6_K", ["m-UD-Q6_K.gguf"]),
        ("m-BF16.gguf", ["m-BF16.gguf"]),
        ("Q4", []),
    ],
)
def test_a_quant_names_the_end_of_a_file_name(quant, expected):
    stems = ["m.f16", "m-BF16", "mmproj-F16", "m-Q4_0", "m-Q4_0_4_4", "m-Q6_K", "m-UD-Q6_K"]
    assert _matches(_models(f"{stem}.gguf" for stem in stems), quant) == expected
