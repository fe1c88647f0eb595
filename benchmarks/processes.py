"""Starts, freezes and stops a contender's processes, and gives a target to drive. Linux only."""

import asyncio
import itertools
import json
import os
import re
import signal
import socket
import sys
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from contenders import NO_TELEMETRY, PORT, Launch

from ropeway.bench.client import connect
from ropeway.bench.workloads import PROMPT_TOKEN_IDS, BenchError, Figures, Target, Timeline

START_TIMEOUT_S = 1800  # vLLM's first start compiles the model.
STALL_S = 5
# Left set, these slow a contender's start or its arithmetic.
UNSET_VARIABLES = {"OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE"}


@dataclass
class _PipeRequest:
    started: asyncio.Event
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    arrivals: list[float] = field(default_factory=list)
    tokens: int = 0


class PipeTarget:
    """Drives `openvino_worker.py`, which times its own steps on the clock that we share."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process
        self._ids = itertools.count()
        self._requests: dict[int, _PipeRequest] = {}
        self._reader = asyncio.create_task(self._read_steps())

    async def complete(
        self, prompt: list[int], output_tokens: int, started: asyncio.Event
    ) -> Timeline:
        request_id, request = next(self._ids), _PipeRequest(started)
        self._requests[request_id] = request
        sent_at = time.perf_counter()
        if not self._reader.done():
            line = json.dumps([request_id, prompt, output_tokens]) + "\n"
            self._process.stdin.write(line.encode())
            await request.ended.wait()
        if request.tokens != output_tokens:
            raise BenchError(f"The worker gave {request.tokens} of {output_tokens} tokens.")
        return Timeline(sent_at, request.arrivals)

    async def _read_steps(self) -> None:
        try:
            async for line in self._process.stdout:
                stepped_at, progress = json.loads(line)
                for request_id, new_tokens, finished in progress:
                    request = self._requests[request_id]
                    request.tokens += new_tokens
                    request.arrivals.append(stepped_at)
                    request.started.set()
                    if finished:
                        self._requests.pop(request_id).ended.set()
        finally:
            for request in self._requests.values():
                request.ended.set()


class Server:
    """One launch of a contender, in a process group of its own."""

    target: Target
    url: str

    def __init__(self, launch: Launch, log: Path) -> None:
        self.launch = launch
        self._log = log
        self._cleanup = AsyncExitStack()

    async def start(self) -> float:
        """Return the seconds from starting the process to its first one-token answer."""
        port = free_port()
        piped = PORT not in self.launch.command
        inherited = {k: v for k, v in os.environ.items() if k not in UNSET_VARIABLES}
        started_at = time.perf_counter()
        with self._log.open("ab") as log:
            self._process = await asyncio.create_subprocess_exec(
                *(str(port) if word == PORT else word for word in self.launch.command),
                env=inherited | NO_TELEMETRY | self.launch.environment,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE if piped else log,
                stderr=log,
                process_group=0,
            )
        self._cleanup.push_async_callback(self._kill)
        if piped:
            self.target = PipeTarget(self._process)
            await self._answer()
        else:
            self.url = f"http://127.0.0.1:{port}"
            await self._await_http(started_at)
        return time.perf_counter() - started_at

    def freeze(self) -> None:
        """Some servers spin while idle, which would take cores from the next contender."""
        self._signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self._signal(signal.SIGCONT)

    def peak_rss_mb(self) -> float:
        """The sum of each process's own peak."""
        peaks_kib = re.findall(r"VmHWM:\s+(\d+)", "".join(self._read_each("status")))
        return sum(map(int, peaks_kib)) * 1024 / 1e6

    async def unless_stalled(self, work: Awaitable[Figures]) -> Figures:
        """A server that loses a request would leave its client waiting for minutes."""
        task, used_s = asyncio.ensure_future(work), self._cpu_s()
        try:
            while not (await asyncio.wait([task], timeout=STALL_S))[0]:
                before_s, used_s = used_s, self._cpu_s()
                if used_s - before_s < STALL_S / 100:
                    raise BenchError("It went idle with a request unanswered.")
            return task.result()
        finally:
            task.cancel()

    @property
    def pid(self) -> int:
        return self._process.pid

    async def stop(self, *, gently: bool = False) -> None:
        """Ray's workers are in groups of their own, so only a gentle stop ends them."""
        if gently and self._process.returncode is None:
            self._process.terminate()
            await self._process.wait()
        await self._cleanup.aclose()

    def _read_each(self, name: str) -> list[str]:
        """A file of /proc, for each of its processes."""
        texts = []
        for path in Path("/proc").glob(f"[0-9]*/{name}"):
            with suppress(OSError):
                if os.getpgid(int(path.parent.name)) == self._process.pid:
                    texts.append(path.read_text())
        return texts

    def _cpu_s(self) -> float:
        fields = [stat.rpartition(")")[2].split() for stat in self._read_each("stat")]
        return sum(int(each[11]) + int(each[12]) for each in fields) / os.sysconf("SC_CLK_TCK")

    async def _answer(self) -> None:
        await self.target.complete(list(PROMPT_TOKEN_IDS[:8]), 1, asyncio.Event())

    async def _await_http(self, started_at: float) -> None:
        while True:
            try:
                async with AsyncExitStack() as attempt:
                    self.target = await attempt.enter_async_context(connect(self.url))
                    await self._answer()
                    self._cleanup.push_async_exit(attempt.pop_all())
                    return
            except BenchError:
                if self._process.returncode is not None:
                    raise BenchError(f"It exited with status {self._process.returncode}.") from None
                waited_s = time.perf_counter() - started_at
                if waited_s > START_TIMEOUT_S:
                    raise
            # Often enough to time the start within about 1%, and too seldom to slow it.
            await asyncio.sleep(max(0.015, waited_s / 100))

    async def _kill(self) -> None:
        self._signal(signal.SIGKILL)
        await self._process.wait()

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)


@asynccontextmanager
async def ropeway_server(log: Path, *arguments: str, gently: bool = False) -> AsyncIterator[Server]:
    command = [sys.executable, "-m", "ropeway", "serve", *arguments, "--speculate=off"]
    server = Server(Launch([*command, "--port", PORT]), log)
    try:
        await server.start()
        yield server
    finally:
        await server.stop(gently=gently)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
