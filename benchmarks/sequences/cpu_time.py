"""The CPU time of a benchmark's client, its server, and the server's model processes, on Linux."""

import os
import time
from contextlib import suppress
from pathlib import Path

import numpy as np


def children(pid):
    found = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):  # The thread has ended.
            found += map(int, path.read_text().split())
    return found


def _seconds(path):
    fields = Path(path, "stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def snapshot(server_pid):
    """Seconds so far: of the wall clock, the client, the server and its children.

    The client is this process, with the children that it has waited for.
    """
    own = os.times()
    return np.array(
        [
            time.perf_counter(),
            time.process_time() + own.children_user + own.children_system,
            _seconds(f"/proc/{server_pid}"),
            sum(_seconds(f"/proc/{child}") for child in children(server_pid)),
        ]
    )


def describe(spent_s, request_count):
    """Takes a difference of snapshots, or a sum of those."""
    wall_s, *cpu_s = spent_s
    shares = zip(("client", "server", "model's process"), cpu_s, strict=True)
    listed = ", ".join(f"{name} {s / request_count * 1e6:.0f}" for name, s in shares if s)
    return f"CPU µs per request: {listed}; {sum(cpu_s) / wall_s:.2f} cores busy"
