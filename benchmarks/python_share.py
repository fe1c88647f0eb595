"""Python's share of a 16-stream decode tick, HTTP included. Linux only.

Arguments go to `ropeway serve`, which runs here under the serving workload. The share is the CPU
time of the HTTP thread, and of the engine's thread outside the kernels, over the time of the tick.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from processes import free_port

from ropeway.cli.main import main as run_cli
from ropeway.compute.cpu.executor import CpuExecutor

STREAMS = 16


class Step(NamedTuple):
    is_full_decode: bool
    started_s: float
    python_cpu_s: float  # since the process began


def record_steps() -> list[Step]:
    steps: list[Step] = []
    http_clock = time.pthread_getcpuclockid(threading.main_thread().ident)
    untimed_step, kernels_cpu_s = CpuExecutor.step, 0.0

    def step(executor, batch):
        nonlocal kernels_cpu_s
        is_full_decode = [len(segment.token_ids) for segment in batch.segments] == [1] * STREAMS
        engine_cpu_s = time.thread_time()
        python_cpu_s = engine_cpu_s - kernels_cpu_s + time.clock_gettime(http_clock)
        steps.append(Step(is_full_decode, time.perf_counter(), python_cpu_s))
        result = untimed_step(executor, batch)
        kernels_cpu_s += time.thread_time() - engine_cpu_s
        return result

    CpuExecutor.step = step
    return steps


def drive(port: int) -> None:
    time.sleep(2)  # The port is bound before the model loads, so from then on requests just wait.
    command = [Path(sys.executable).with_name("ropeway"), "bench", f"http://127.0.0.1:{port}"]
    subprocess.run([*command, "-w", "serving", "--repeats", "1"], stdout=subprocess.DEVNULL)
    os.kill(os.getpid(), signal.SIGINT)


def main() -> None:
    steps, port = record_steps(), free_port()
    threading.Thread(target=drive, args=(port,), daemon=True).start()
    sys.argv[1:] = ["serve", *sys.argv[1:], "--port", str(port)]
    with suppress(SystemExit):
        run_cli()
    ticks = [(a, b) for a, b in pairwise(steps) if a.is_full_decode and b.is_full_decode]
    tick_ms = 1000 * sum(b.started_s - a.started_s for a, b in ticks) / len(ticks)
    python_ms = 1000 * sum(b.python_cpu_s - a.python_cpu_s for a, b in ticks) / len(ticks)
    share = python_ms / tick_ms
    print(f"{len(ticks)} ticks of {tick_ms:.1f} ms, Python {python_ms:.2f} ms: {share:.1%}")


if __name__ == "__main__":
    main()
