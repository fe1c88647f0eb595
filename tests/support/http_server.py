"""Real servers on free loopback ports: in a thread, or as a `ropeway serve` process."""

import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

from ropeway.server.asgi.http_server import HttpServer
from ropeway.server.http.listener import listen
from ropeway.server.settings import ServerSettings

ROPEWAY = [sys.executable, "-c", "from ropeway.cli.main import main; main()"]


def wait_until(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never became true"
        time.sleep(0.002)


@contextmanager
def serving(service, **access):
    """Yields the URL of a server that runs `service` in a thread."""
    server = HttpServer(ServerSettings(**access), service)
    with listen("127.0.0.1", 0) as listener:
        url = f"{'https' if access.get('tls') else 'http'}://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.is_ready or not thread.is_alive())
            yield url
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def serve_process(*arguments, program=ROPEWAY):
    """Yields a `ropeway serve` process that is ready, its URL, and its log so far."""
    command = [*program, "serve", *arguments, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (ready := re.search(r"Ready at (\S+)", log)):
                line = process.stderr.readline()
                assert line, f"the server exited:\n{log}"
                log += line
            yield process, ready[1], log
        finally:
            process.send_signal(signal.SIGTERM)
            try:
                process.wait(30)
            finally:
                process.kill()
