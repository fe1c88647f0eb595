"""Several models in one server: sharing the cores, loading on demand, and giving memory back."""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from random import Random
from typing import Any

from ropeway.bench.workloads import PROMPT_TOKEN_IDS

STREAMS, PROMPT_TOKENS, OUTPUT_TOKENS = 4, 16, 48
CHAT = [{"role": "user", "content": "Hello"}]
RANDOM = Random(0)


class Server:
    """A `ropeway serve` process."""

    def __init__(self, pid: int, url: str) -> None:
        self.pid = pid
        self.url = url

    def post(self, path: str, **body: Any) -> Any:
        headers = {"content-type": "application/json"}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request) as response:
            return json.load(response)

    def work_s(self, *models: str) -> float:
        """The time that a fixed amount of work for each of the models takes, all at once."""

        def complete(model: str) -> None:
            prompt = RANDOM.choices(PROMPT_TOKEN_IDS, k=PROMPT_TOKENS)
            fields = {"max_tokens": OUTPUT_TOKENS, "ignore_eos": True, "temperature": 0}
            answer = self.post("/v1/completions", model=model, prompt=prompt, **fields)
            assert answer["usage"]["completion_tokens"] == OUTPUT_TOKENS

        started_s = time.perf_counter()
        with ThreadPoolExecutor(STREAMS * len(models)) as pool:
            list(pool.map(complete, models * STREAMS))
        return time.perf_counter() - started_s

    def first_token_s(self, model: str) -> float:
        started_s = time.perf_counter()
        self.post("/v1/chat/completions", model=model, messages=CHAT, max_tokens=1)
        return time.perf_counter() - started_s

    def wait_until_unloaded(self) -> None:
        while True:
            time.sleep(0.3)
            with urllib.request.urlopen(f"{self.url}/metrics") as response:
                if not re.search(rb"^ropeway_model_loaded\S+ 1", response.read(), re.M):
                    time.sleep(0.3)  # Its memory goes just after its name.
                    return

    @property
    def resident_mb(self) -> float:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(re.findall(r"VmRSS:\s+(\d+)", status)[0]) * 1024 / 1e6


@contextmanager
def serving(*arguments: str) -> Iterator[Server]:
    command = [sys.executable, "-m", "ropeway", "serve", *arguments, "--port=0", "--speculate=off"]
    with (
        tempfile.NamedTemporaryFile("a") as log,
        subprocess.Popen(command, stderr=log) as process,
    ):
        try:
            while not (ready := re.search(r"Ready at (\S+)", Path(log.name).read_text())):
                if process.poll() is not None:
                    sys.exit(Path(log.name).read_text())
                time.sleep(0.05)
            yield Server(process.pid, ready[1])
        finally:
            process.terminate()


def spread(samples: list[float]) -> str:
    return f"{statistics.median(samples):.2f} ({min(samples):.2f} to {max(samples):.2f})"


def measure_sharing(model: str, other: str, rounds: int, flags: list[str]) -> None:
    """Two equal servers show the noise. The three take turns in an order that rotates."""
    with ExitStack() as stack:
        commands = (model, other), (model,), (model,)
        both, lone, twin = (stack.enter_context(serving(*each, *flags)) for each in commands)
        servers = [both, lone, twin]
        both.work_s(other)
        for server in servers:
            server.work_s(model)
        time.sleep(3)  # For the weights to be written, or moved to huge pages.
        beside_idle, noise, together = [], [], []
        for _ in range(rounds):
            servers.append(servers.pop(0))
            took_s = {server: server.work_s(model) for server in servers}
            beside_idle.append(took_s[lone] / took_s[both])
            noise.append(took_s[lone] / took_s[twin])
            together.append((took_s[both] + both.work_s(other)) / both.work_s(model, other))
    print(f"Speed beside an idle model, over speed as the only one: {spread(beside_idle)}")
    print(f"  the same ratio for two servers that have only it: {spread(noise)}")
    print(f"Speed of two busy models, over taking turns: {spread(together)}")


def measure_loading(model: str, rounds: int, flags: list[str]) -> None:
    with serving(model, "--keep-alive-secs=1", *flags) as server:
        before_mb, unloaded_s, loaded_s, after_mb = server.resident_mb, [], [], []
        for _ in range(1 + rounds):
            unloaded_s.append(server.first_token_s(model))
            loaded_s.append(server.first_token_s(model))
            loaded_mb = server.resident_mb
            server.wait_until_unloaded()
            after_mb.append(f"{server.resident_mb:.0f}")
    print(f"Seconds to a first token, at the server's first load: {unloaded_s[0]:.2f}")
    print(f"  after an unload: {spread(unloaded_s[1:])}; loaded, prompt cached: {spread(loaded_s)}")
    print(f"Resident MB: {before_mb:.0f} at the start, {loaded_mb:.0f} loaded, ", end="")
    print(f"and after each unload {', '.join(after_mb)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the servers.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--other", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    arguments, flags = parser.parse_known_args()
    measure_sharing(arguments.model, arguments.other, arguments.rounds, flags)
    measure_loading(arguments.model, arguments.rounds, flags)


if __name__ == "__main__":
    main()
