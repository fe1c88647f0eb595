"""A `ropeway serve` process from its first health check to its exit, and its settings."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest
from typer import BadParameter
from typer.testing import CliRunner

from ropeway import RopewayError
from ropeway.cli import access
from ropeway.cli.main import app
from ropeway.server import startup
from ropeway.server.asgi.http_server import HttpServer
from ropeway.server.http.listener import listen
from ropeway.storage.directory import StateDirectory
from tests.support.fake_command import HELD
from tests.support.http_server import wait_until

TEXT = "/v1/completions"


@pytest.fixture
def launch():
    """Gives a process that answers health checks, and a client for it."""
    with ExitStack() as stack:

        def launch(*arguments, **environment):
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            process = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "tests.support.fake_command",
                    "serve",
                    f"--port={port}",
                    *arguments,
                ],
                stdin=subprocess.PIPE,
                stderr=subprocess.PIPE,
                bufsize=0,
                cwd=Path(__file__).parents[2],
                env=os.environ | environment,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            http = stack.enter_context(
                httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30)
            )

            def is_listening():
                assert process.poll() is None, process.stderr.read()
                with suppress(httpx.ConnectError):
                    return http.get("/health/live")

            wait_until(is_listening)
            return process, http

        yield launch


def health(http):
    """The state, and the statuses of readiness and of liveness."""
    ready, live = http.get("/health"), http.get("/health/live")
    return ready.json()["status"], ready.status_code, live.status_code


def assert_exits_cleanly(process):
    assert process.wait(30) == 0
    log = process.stderr.read()
    assert b"Traceback" not in log
    assert b"ERROR" not in log


def test_it_is_alive_while_loading_and_finishes_its_work_when_told_to_stop(launch):
    process, http = launch("slow-to-load")
    assert health(http) == ("loading", 503, 200)
    with ThreadPoolExecutor() as pool:
        early = pool.submit(http.post, TEXT, json={"prompt": "red"})
        process.stdin.write(b"\n")
        assert early.result().status_code == 200
    assert health(http) == ("ok", 200, 200)
    with http.stream("POST", TEXT, json={"prompt": [HELD], "stream": True}) as running:
        process.terminate()
        wait_until(lambda: health(http) == ("draining", 503, 200))
        refused = http.post(TEXT, json={"prompt": "red"})
        assert (refused.status_code, refused.json()["error"]["code"]) == (503, "shutting_down")
        process.stdin.write(b"\n")
        assert b'"finish_reason":"stop"' in running.read()
    assert_exits_cleanly(process)


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_the_loading(launch, stop_signal):
    process, _ = launch("slow-to-load")
    assert process.stderr.read(7) == b"loading"
    process.send_signal(stop_signal)
    assert_exits_cleanly(process)


def test_a_second_signal_ends_the_draining(launch):
    process, http = launch("fake", "--exit-timeout-secs", "3600")
    with http.stream("POST", TEXT, json={"prompt": [HELD], "stream": True}) as running:
        process.send_signal(signal.SIGINT)
        wait_until(lambda: health(http)[0] == "draining")
        process.send_signal(signal.SIGINT)
        assert b"shutting_down" in next(running.iter_bytes())
        process.stdin.write(b"\n")
    assert_exits_cleanly(process)


def test_settings_come_from_the_environment_and_responses_outlast_a_kill(launch, tmp_path):
    environment = {
        "ROPEWAY_MODEL": "fake",
        "ROPEWAY_SERVED_MODEL_NAME": "red blue",
        "ROPEWAY_API_KEY": "first,second:normal",
        "ROPEWAY_STATE_DIR": str(tmp_path),
        "ROPEWAY_STATE_DIR_SIZE": "5MB",
        "ROPEWAY_PORT": "1",  # The flag wins.
    }
    process, http = launch(**environment)
    assert http.get("/v1/models").status_code == 401
    key = {"x-api-key": "second"}
    assert [model["id"] for model in http.get("/v1/models", headers=key).json()["data"]] == [
        "red",
        "blue",
    ]
    made = http.post("/v1/responses", json={"input": "red"}, headers=key).json()
    process.kill()
    process.wait()
    _, http = launch(**environment)
    assert http.get(f"/v1/responses/{made['id']}", headers=key).json() == made
    with pytest.raises(RopewayError, match="in use"):
        StateDirectory.open(tmp_path)


@pytest.fixture
def serve(monkeypatch):
    """Runs the command up to where it would serve."""
    monkeypatch.setattr(HttpServer, "load_and_run", lambda *_: None)
    return lambda *flags, **env: CliRunner().invoke(app, ["serve", "fake", *flags], env=env)


@pytest.mark.parametrize(
    ("flags", "environment", "words"),
    [
        ("", {"ROPEWAY_API_KEY": ""}, "ROPEWAY_API_KEY is set, but empty"),
        ("--api-key=", {}, "API key 1"),
        (f"--api-key-file {os.devnull}", {}, "holds no API key"),
        (f"--ssl-keyfile {os.devnull}", {}, "need --ssl-certfile"),
        ("--allowed-origin app.example", {}, "https://host"),
        ("--allowed-host app.example:80", {}, "no scheme or port"),
        ("--state-dir-size 1GB", {}, "needs a --state-dir"),
        ("--state-dir-size 10", {}, "such as 500MB"),
        ("", {"ROPEWAY_MAX_IN_FLIGHT": "many"}, "--max-in-flight"),
    ],
)
def test_a_bad_setting_is_named(serve, flags, environment, words):
    result = serve(*flags.split(), **environment)
    assert (result.exit_code, words in result.output) == (2, True), result.output


def test_a_key_file_as_people_save_it(tmp_path):
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbf# ours\r\nfirst \r\n\r\nsecond:High")
    keys = access.read_keys(["third"], tmp_path / "keys")
    names = [
        keys.identify(None, key).highest_priority.name for key in (b"first", b"second", b"third")
    ]
    assert names == ["CRITICAL", "HIGH", "CRITICAL"]


def test_a_key_file_in_another_encoding_is_named(tmp_path):
    (tmp_path / "keys").write_text("first", "utf-16")
    with pytest.raises(BadParameter, match="keys, read as UTF-8: API key 1 must be ASCII"):
        access.read_keys(["second"], tmp_path / "keys")


def test_a_comma_in_a_key_file_is_part_of_the_key_and_warns(tmp_path, caplog):
    (tmp_path / "keys").write_text("first\nsecond,third")
    assert access.read_keys([], tmp_path / "keys").identify(None, b"second,third").id
    assert caplog.messages == [
        f"API key 2 of {tmp_path / 'keys'} includes a comma: each line is one key"
    ]


def test_the_port_variable_that_kubernetes_sets_is_passed_over(serve, monkeypatch):
    ports = []
    monkeypatch.setattr(startup, "listen", lambda host, port: ports.append(port) or listen(host, 0))
    assert (
        serve(ROPEWAY_PORT="tcp://10.0.0.1:80").exit_code == serve(ROPEWAY_PORT="7").exit_code == 0
    )
    assert ports == [8000, 7]


@pytest.mark.parametrize(
    "flags",
    [
        "--host 0.0.0.0",
        "--grpc-port 0 --grpc-address 0.0.0.0",
        "--metrics-port 0 --metrics-address 0.0.0.0",
        "--host 0.0.0.0 --replicas 2",
    ],
)
def test_listening_beyond_loopback_needs_a_key_or_the_flag_that_there_is_none(serve, flags):
    flags = ["--port=0", *flags.split()]
    assert "--no-api-key" in str(serve(*flags).exception)
    if "--replicas" not in flags:
        assert serve(*flags, "--api-key=a").exit_code == 0
        assert serve(*flags, "--no-api-key").exit_code == 0
        assert serve(*flags, ROPEWAY_NO_API_KEY="1").exit_code == 0


def test_origins_are_spelt_as_browsers_send_them():
    given = ["HTTPS://A.example:443/", "http://a.example:80", "http://a.example:443"]
    sent = ["https://a.example", "http://a.example", "http://a.example:443"]
    assert access.read_origins(given) == sent
