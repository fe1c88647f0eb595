"""`ropeway bench` over real sockets, against Ropeway and a server that misbehaves on request."""

import functools
import json
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from ropeway.cli.main import app
from ropeway.compute.cpu import limits
from tests.support.http_server import serve_process


def event(body):
    return f"data: {json.dumps(body)}\r\n\r\n"


class Handler(BaseHTTPRequestHandler):
    """The model's name chooses the fault."""

    def do_GET(self):
        self.answer(200, json.dumps({"data": [{"id": "[bold]sound"}]}))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers["Authorization"], request))
        fault = request["model"]
        if fault == "refuses":
            self.answer(400, json.dumps({"error": {"message": "too long"}}, indent=2))
            return
        written = 1 if fault == "stops-early" else request["max_tokens"]
        usage = {"prompt_tokens": len(request["prompt"]), "completion_tokens": written}
        ending = {
            "no-usage": "",
            "fails-midway": event({"error": {"message": "out of memory"}}),
            "garbles": "data: {oops\n\n",
        }.get(fault, event({"choices": [], "usage": usage}) + "data: [DONE]\n\n")
        body = ": comment\n\n" + event({"choices": [{"text": "a"}]}) * written + ending
        self.answer(200, body, missing_bytes=10 if fault == "hangs-up" else 0)

    def answer(self, status, body, missing_bytes=0):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body) + missing_bytes))
        self.end_headers()
        for start in range(0, len(body), 7):  # Splits events across reads.
            self.wfile.write(body[start : start + 7].encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def bench(*arguments):
    command = [sys.executable, "-c", "from ropeway.cli.main import main; main()", "bench"]
    return subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=60)


measure_limits_once = functools.cache(limits.measure_limits)


@pytest.fixture
def output_of(monkeypatch):
    """Runs the command in this process, where the machine need be measured only once."""
    monkeypatch.setattr(limits, "measure_limits", measure_limits_once)
    return lambda *arguments: CliRunner().invoke(app, ["bench", *arguments]).stdout


def only_error(result):
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


def test_it_measures_a_real_server(output_of):
    with serve_process("HuggingFaceTB/SmolLM2-135M-Instruct") as (_, url, _):
        report = json.loads(output_of(url, "-w", "decode", "--repeats", "1", "--json"))
    assert report["model"] == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert report["workloads"]["decode"]["decode_tokens_per_s"]["median"] > 0


def test_without_a_url_it_measures_only_the_machine(output_of):
    report = json.loads(output_of("--json"))
    assert list(report) == ["machine"]
    assert report["machine"]["read_gb_per_s"] > 0


def test_json_holds_every_sample_and_their_median(server, output_of):
    output = output_of(f"{server.url}/v1/", "-w", "prefill-512", "--json", "--api-key", "key")
    report = json.loads(output)
    rate = report["workloads"]["prefill-512"]["prefill_tokens_per_s"]
    assert len(rate["samples"]) == 3
    assert rate["median"] == sorted(rate["samples"])[1]

    path, authorization, request = server.requests[-1]
    assert (path, authorization) == ("/v1/completions", "Bearer key")
    assert len(request.pop("prompt")) == 512
    assert request == {
        "model": "[bold]sound",
        "max_tokens": 1,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def test_table_shows_the_models_name_as_plain_text(server, output_of):
    table = output_of(server.url, "-w", "prefill-2048", "--repeats", "1")
    assert "[bold]sound" in table
    assert "Prefill (tokens/s)" in table
    assert "GB/s read" in table


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("refuses", 'HTTP 400: { "error": { "message": "too long" } }'),
        ("stops-early", "2 out, but the server counted 32 and 1"),
        ("no-usage", "no usage"),
        ("fails-midway", "out of memory"),
        ("garbles", "malformed event: {oops"),
        ("hangs-up", "broke off"),
    ],
)
def test_a_faulty_server_gets_one_line_and_no_figures(server, fault, cause):
    result = bench(server.url, "-w", "decode", "--model", fault)
    assert cause in only_error(result)
    assert result.stdout == ""


def test_a_dead_server_is_named():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        assert f"Cannot connect to {url}" in only_error(bench(url))


def test_a_url_needs_its_scheme(server):
    assert "must start with http://" in only_error(bench(server.url.removeprefix("http://")))


def test_an_unknown_workload_lists_the_known_ones(server):
    result = bench(server.url, "-w", "fast")
    assert result.returncode == 2
    assert "long-context" in result.stderr
