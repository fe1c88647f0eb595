"""The soak's own `ropeway serve`, on loopback. Linux only."""

import asyncio
import json
import re
import secrets
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

from prometheus_client.parser import text_string_to_metric_families

from .record import Sample

MAX_IN_FLIGHT = 16
# Small enough that requests wait for pages and the queue overflows.
_LIMITS = (
    *("--max-in-flight", str(MAX_IN_FLIGHT), "--kv-cache-tokens", "3072"),
    *("--max-queue-size", "32", "--admission-timeout-ms", "8000", "--priority-aging-ms", "6000"),
)
_START_TIMEOUT_S = 600
_STOP_TIMEOUT_S = 60


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    log: Path
    keys: list[str]
    url: str
    grpc_address: str

    async def sample(self) -> Sample:
        return await asyncio.to_thread(self._sample)

    def stop(self) -> int:
        self.process.terminate()
        return self.process.wait(_STOP_TIMEOUT_S)

    def request_lines(self) -> list[dict[str, Any]]:
        return list(map(json.loads, re.findall(r" INFO request (\{.*)", self.log.read_text())))

    def error_lines(self) -> list[str]:
        return re.findall(r"^(?:\S+ (?:ERROR|CRITICAL) |Traceback).*", self.log.read_text(), re.M)

    def _sample(self) -> Sample:
        request = Request(f"{self.url}/metrics", headers={"x-api-key": self.keys[0]})
        with urlopen(request, timeout=30) as response:
            text, at_s = response.read().decode(), time.monotonic()
        metrics = Counter[str]()
        for family in text_string_to_metric_families(re.sub(r".*_bucket\{.*\n", "", text)):
            for name, labels, value, *_ in family.samples:
                metrics[name] += value
                if "outcome" in labels:
                    metrics[f"{name}:{labels['outcome']}"] += value
        return Sample(at_s, metrics, _resident_mb(self.process.pid))


@contextmanager
def serving(model: str, flags: list[str], log: Path) -> Iterator[Server]:
    keys = [secrets.token_hex(16) for _ in range(2)]
    command = [
        *(sys.executable, "-m", "ropeway", "serve", model, "--speculate", "off", *_LIMITS),
        *("--model-repository", str(Path(__file__).with_name("models"))),
        *(word for key in keys for word in ("--api-key", key)),
        *flags,
        *("--host", "127.0.0.1", "--port", "0", "--grpc-port", "0"),
    ]
    with log.open("wb") as output, subprocess.Popen(command, stderr=output) as process:
        try:
            deadline_s = time.monotonic() + _START_TIMEOUT_S
            while not (ready := re.search(r"Ready at (\S+)\n", text := log.read_text())):
                if process.poll() is not None or time.monotonic() > deadline_s:
                    sys.exit(f"The server did not start:\n{log.read_text()}")
                time.sleep(0.1)
            yield Server(process, log, keys, ready[1], re.findall(r"gRPC at (\S+)", text)[0])
        finally:
            process.kill()


def _resident_mb(pid: int) -> float:
    """Of a process and its descendants."""
    folder = Path(f"/proc/{pid}")
    own_kib = sum(map(int, re.findall(r"VmRSS:\s+(\d+)", (folder / "status").read_text())))
    children = []
    # A child is listed under the thread that started it, and a thread may end at any time.
    for path in folder.glob("task/*/children"):
        with suppress(OSError):
            children += path.read_text().split()
    return own_kib * 1024 / 1e6 + sum(_resident_mb(int(child)) for child in children)
