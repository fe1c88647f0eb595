"""Ropeway beside Triton: the same Python model, the same clients, in alternating runs.

python benchmarks/sequences/beside_triton.py --triton CMD --perf-analyzer CMD
"""

import argparse
import os
import re
import shlex
import signal
import socket
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from queue import Empty

import clients
import cpu_time
import tritonclient.http
from tritonclient.utils import InferenceServerException

HOST = "127.0.0.1"
MAX_FAILURES = 20
FAILURES = InferenceServerException, subprocess.TimeoutExpired, Empty, OSError


class Server:
    """Both take tritonserver's flags."""

    def __init__(self, command):
        self._command = command
        self.failures = 0
        self._start()

    def _start(self):
        flags = [f"--model-repository={Path(__file__).parent.absolute() / 'models'}"]
        self.addresses = {}
        with ExitStack() as probes:
            for protocol in ("http", "grpc", "metrics"):
                port = probes.enter_context(socket.create_server((HOST, 0))).getsockname()[1]
                self.addresses[protocol] = f"{HOST}:{port}"
                flags += [f"--{protocol}-address={HOST}", f"--{protocol}-port={port}"]
        quiet = subprocess.DEVNULL
        self._process = subprocess.Popen(
            [*self._command, *flags], stdout=quiet, stderr=quiet, process_group=0
        )
        while self._process.poll() is None:
            client = tritonclient.http.InferenceServerClient(self.addresses["http"])
            with client, suppress(OSError):
                if client.is_model_ready(clients.MODEL):
                    return
            time.sleep(0.2)
        sys.exit(f"{shlex.join(self._process.args)} did not start")

    def measure(self, workload):
        """The workload's figure, the time that it took, and how many requests were answered.

        A run that fails or hangs is counted, and repeated on a fresh server.
        """
        while self.failures < MAX_FAILURES:
            try:
                answered, before_s = self._answered(), cpu_time.snapshot(self._process.pid)
                figure = workload(self.addresses)
                spent_s = cpu_time.snapshot(self._process.pid) - before_s
                return figure, spent_s, self._answered() - answered
            except FAILURES as error:
                state = "running" if self._process.poll() is None else self._process.returncode
                print(f"{self._command[0]} ({state}): {type(error).__name__}", file=sys.stderr)
            self.failures += 1
            self._kill()
            self._start()
        sys.exit(f"{self._command[0]} failed {self.failures} runs")

    def _answered(self):
        with tritonclient.http.InferenceServerClient(self.addresses["http"]) as client:
            (model,) = client.get_inference_statistics(clients.MODEL)["model_stats"]
        return model["inference_count"]

    def close(self):
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=3)
        self._kill()

    def _kill(self):
        """The whole group, since Triton can leave its model's process behind."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def throughput(client, protocol, seconds, addresses):
    started_s = time.perf_counter()
    return len(client(addresses[protocol], 64, seconds)) / (time.perf_counter() - started_s)


def latency_us(client, protocol, seconds, addresses):
    return statistics.median(client(addresses[protocol], 1, seconds / 2)) * 1e6


def perf_analyzer(command, protocol, seconds, addresses):
    flags = ["-m", clients.MODEL, "-i", protocol, "-u", addresses[protocol]]
    flags += ["--concurrency-range", "64", "--stability-percentage", "999"]
    flags += ["--measurement-interval", str(round(seconds * 1000 / 3))]  # It takes three windows.
    flags += ["--streaming"] if protocol == "grpc" else []
    output = subprocess.run([*command, *flags], capture_output=True, text=True, timeout=seconds + 5)
    found = re.search(r"Throughput: ([\d.]+) infer/sec", output.stdout)
    if not found:
        raise InferenceServerException(output.stdout + output.stderr)
    return float(found[1])


def workloads(analyzer):
    return {
        "stream-64": ("requests/s", partial(throughput, clients.grpc_stream, "grpc")),
        "http-64": ("requests/s", partial(throughput, clients.http, "http")),
        "stream-1": ("median µs", partial(latency_us, clients.grpc_stream, "grpc")),
        "http-1": ("median µs", partial(latency_us, clients.http, "http")),
        "perf-stream-64": ("requests/s", partial(perf_analyzer, analyzer, "grpc")),
        "perf-http-64": ("requests/s", partial(perf_analyzer, analyzer, "http")),
    }


def compare(servers, workload, seconds, runs):
    results = {name: [] for name in servers}
    for server in servers.values():
        server.measure(partial(workload, seconds / 4))  # To warm up.
    for _ in range(runs):
        for name, server in servers.items():
            results[name].append(server.measure(partial(workload, seconds)))
    lines, medians = [], []
    for name, measured in results.items():
        figures, spent_s, counts = zip(*measured, strict=True)
        medians.append(statistics.median(figures))
        lines.append(
            f"  {name:7} {medians[-1]:.0f} ({min(figures):.0f} to {max(figures):.0f}); "
            + cpu_time.describe(sum(spent_s), sum(counts))
        )
    return "\n".join([f"ratio {medians[0] / medians[1]:.2f}", *lines])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--triton", type=shlex.split, default="tritonserver")
    parser.add_argument("--perf-analyzer", type=shlex.split, default="perf_analyzer")
    parser.add_argument("--only", nargs="+", choices=workloads(None), default=workloads(None))
    parser.add_argument("--seconds", type=float, default=1.5, help="the length of one run")
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    commands = {"Ropeway": [sys.executable, "-m", "ropeway", "serve"], "Triton": arguments.triton}
    with ExitStack() as stack:
        servers = {name: stack.enter_context(closing(Server(c))) for name, c in commands.items()}
        for name in arguments.only:
            unit, workload = workloads(arguments.perf_analyzer)[name]
            figures = compare(servers, workload, arguments.seconds, arguments.runs)
            print(f"{name}, {unit}: {figures}", flush=True)
        print("Failed runs:", {name: server.failures for name, server in servers.items()})


if __name__ == "__main__":
    main()
