"""A small stand-in for the Hugging Face Hub, for the real client to talk to."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_COMMIT = "ab" * 20
_ROUTE = re.compile(r"(?:/api/models)?/(acme/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?")
_REFUSALS = {"acme/gated": (403, {"X-Error-Code": "GatedRepo"}), "acme/forbidden": (403, {})}


class LocalHub(ThreadingHTTPServer):
    def __init__(self, home, repositories):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.home, self.repositories, self.paths = home, repositories, []
        self.sends_ranges, self.sent_whole = True, []
        self.listed_commit = _COMMIT
        """A mirror may list one commit as `main`, and hold the files of another."""

    def run_python(self, *arguments, **variables):
        """In a process of its own, as the client reads its settings when it is imported."""
        environment = {name: value for name, value in os.environ.items() if "HF_" not in name} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(self.home),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
        }
        finished = subprocess.run(
            [sys.executable, *arguments],
            env=environment | variables,
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert finished.returncode == 0, finished.stderr
        return finished


@contextmanager
def local_hub(home, repositories):
    """`repositories` gives each id, under acme/, its files by name. `home` gets the cache."""
    with LocalHub(home, repositories) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.paths.append(path)
        route = _ROUTE.fullmatch(path)
        hub_id, action, revision, name = route.groups() if route else [None] * 4
        if (files := self.server.repositories.get(hub_id)) is None:
            self._answer(*_REFUSALS.get(hub_id, (401, {"X-Error-Code": "RepoNotFound"})), b"{}")
        elif revision not in (None, "main", _COMMIT):
            self._answer(404, {"X-Error-Code": "RevisionNotFound"}, b"{}")
        elif action == "resolve" and name not in files:
            self._answer(404, {"X-Error-Code": "EntryNotFound"}, b"{}")
        elif action == "resolve" and self.server.sends_ranges and "Range" in self.headers:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            self._answer(206, {}, files[name][first : last + 1])
        elif action == "resolve":
            self.server.sent_whole += [name] * (self.command == "GET")
            self._answer(200, {"ETag": _digest(files[name]), "X-Repo-Commit": _COMMIT}, files[name])
        elif action == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(content), "oid": _digest(content)}
                for name, content in files.items()
            ]
            self._answer(200, {}, json.dumps(tree).encode())
        else:
            commit = _COMMIT if revision == _COMMIT else self.server.listed_commit
            info = {"id": hub_id, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
            self._answer(200, {}, json.dumps(info).encode())

    def do_HEAD(self):
        self.do_GET()

    def _answer(self, status, headers, body):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def _digest(content):
    return hashlib.sha1(content).hexdigest()
