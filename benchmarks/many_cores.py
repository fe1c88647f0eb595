"""Prints how a decode tick scales with threads: simulated for all, and measured where they fit.

    python -m benchmarks.many_cores

For each count of threads the kernels cut their work as they would on that many cores. One core then
runs the tasks and times each, and the times are replayed by the pool's rules. That shows serial
work, barriers and uneven tasks, but not memory's bandwidth or traffic between cores.
"""

import argparse
import heapq
import time
from collections import Counter, deque
from typing import NamedTuple

import numpy as np

from benchmarks.random_checkpoint import SHAPES, RandomCheckpoint
from ropeway.compute.batch import SAMPLE, Sampling, Segment
from ropeway.compute.cache_groups import group_caches
from ropeway.compute.cpu import _native
from ropeway.compute.cpu.lowering import lower
from ropeway.compute.cpu.machine import default_thread_count, open_cpu
from ropeway.compute.cpu.memory import allocate
from ropeway.compute.cpu.weights import PackedWeights, matrix_shapes
from ropeway.models.families.registry import record_program

TEAM_SIZE = 8  # as in native/runtime/thread_pool.cpp
STEAL_S = 0.2e-6
SERIAL = "between jobs"


class Job(NamedTuple):
    name: str
    serial_s: float
    task_s: list[float]


def makespan_s(task_s, thread_count):
    """When a job's last task ends. Threads start on their own shares, then help with others'."""
    edges = [len(task_s) * thread // thread_count for thread in range(thread_count + 1)]
    shares = [deque(task_s[edges[thread] : edges[thread + 1]]) for thread in range(thread_count)]
    teams = [shares[first : first + TEAM_SIZE] for first in range(0, thread_count, TEAM_SIZE)]
    free, end_s = [(0.0, thread) for thread in range(thread_count)], 0.0
    while free:
        now_s, thread = heapq.heappop(free)
        end_s = max(end_s, now_s)
        if shares[thread]:
            heapq.heappush(free, (now_s + shares[thread].popleft(), thread))
            continue
        index, place = divmod(thread, TEAM_SIZE)
        within_reach = teams[index][place:] + teams[index][:place]
        within_reach += [team[place % len(team)] for team in teams[index + 1 :] + teams[:index]]
        if share := next(filter(None, within_reach), None):
            heapq.heappush(free, (now_s + STEAL_S + share.pop(), thread))
    return end_s


def critical_path_s(jobs, thread_count, barrier_s):
    """The seconds that each kind of job adds to a tick."""
    path = Counter()
    for job in jobs:
        is_shared = thread_count > 1 and len(job.task_s) > 1
        path[SERIAL] += job.serial_s
        path[job.name] += makespan_s(job.task_s, thread_count) + barrier_s * is_shared
    return path


class Model:
    """Random weights, and a cache in which every stream is `context_tokens` along."""

    def __init__(self, fields, weight_format, most_streams, context_tokens):
        program = record_program(RandomCheckpoint(fields))
        self._weights = PackedWeights(
            open_cpu(), matrix_shapes(program, _native.Format[weight_format])
        )
        for matrix in self._weights.matrices:
            self._weights.pack(matrix)
        self._lowered = lower(program, self._weights)
        self._context_tokens = context_tokens
        group_count = len(group_caches(program).windows)
        self._stream_pages = (context_tokens // _native.PAGE_TOKENS + 1) * group_count
        page_bytes = self._lowered.page_bytes(_native.Format.bfloat16)
        self._pages = allocate(most_streams * self._stream_pages * page_bytes)
        self._pages.fill(0)

    def place_on_nodes(self, cpu):
        for matrix in self._weights.matrices.values():
            matrix.place_on_nodes(cpu)

    def ticker(self, cpu, stream_count):
        """A function that runs the same tick each time."""
        runner = _native.Runner(cpu, self._lowered, _native.Format.bfloat16, self._pages)
        tables = np.arange(stream_count * self._stream_pages).reshape(stream_count, -1).tolist()
        segments = [
            Segment([stream], self._context_tokens, pages, [SAMPLE], Sampling())
            for stream, pages in enumerate(tables)
        ]
        runner.run(segments)  # The first touch of its memory is not timed.
        return lambda: runner.run(segments)


def log_tick(cpu, tick):
    cpu.start_log()
    tick()
    return cpu.end_log()


def quickest_jobs(logs):
    """Each time is the least of the rounds, which leaves out interruptions."""
    return [
        Job(
            repeats[0].name,
            min(job.serial_seconds for job in repeats),
            np.min([job.task_seconds for job in repeats], axis=0).tolist(),
        )
        for repeats in zip(*logs, strict=True)
    ]


def least_seconds(tick, rounds):
    times = []
    for _ in range(rounds):
        started = time.perf_counter()
        tick()
        times.append(time.perf_counter() - started)
    return min(times)


def print_rows(model, stream_count, options):
    cpus = [open_cpu(thread_count) for thread_count in [1, *options.threads]]
    ticks = {cpu: model.ticker(cpu, stream_count) for cpu in cpus}
    # By turns, since a machine's speed drifts.
    rounds = [[log_tick(*each) for each in ticks.items()] for _ in range(options.rounds)]
    all_jobs = [quickest_jobs(logs) for logs in zip(*rounds, strict=True)]
    alone_s = critical_path_s(all_jobs[0], 1, 0).total()
    for cpu, jobs in zip(cpus, all_jobs, strict=True):
        thread_count, measured = cpu.thread_count, ""
        path = critical_path_s(jobs, thread_count, options.barrier_us / 1e6)
        work_s = critical_path_s(jobs, 1, 0).total()
        efficiency = min(alone_s, work_s) / thread_count / path.total()
        if thread_count <= default_thread_count():
            model.place_on_nodes(cpu)
            measured = f"{1000 * least_seconds(ticks[cpu], options.rounds):.2f}"
        shares = (f"{name} {part_s / path.total():.0%}" for name, part_s in path.most_common(5))
        print(
            f"| {stream_count} | {thread_count} | {sum(len(job.task_s) > 1 for job in jobs)} "
            f"| {1000 * work_s:.1f} | {1000 * path.total():.2f} | {efficiency:.0%} | {measured} "
            f"| {', '.join(shares)} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    shapes = [name for name, fields in SHAPES.items() if "linear_num_key_heads" not in fields]
    parser.add_argument("--shape", choices=shapes, default="llama-3b")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--format", choices=("bfloat16", "int8", "int4"), default="int4")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--threads", type=int, nargs="+", default=[2, 4, 8, 16, 32, 64])
    parser.add_argument("--context", type=int, default=512, help="tokens in each stream")
    parser.add_argument("--barrier-us", type=float, default=2.0, help="assumed for each shared job")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    fields = SHAPES[options.shape]
    fields = fields | {"num_hidden_layers": options.layers or fields["num_hidden_layers"]}
    model = Model(fields, options.format, max(options.streams), options.context)
    print(
        "| Streams | Threads | Shared jobs | Work (ms) | Simulated (ms) | Simulated efficiency "
        "| Measured (ms) | Critical path |"
    )
    print("|--:|--:|--:|--:|--:|--:|--:|---|")
    for stream_count in options.streams:
        print_rows(model, stream_count, options)


if __name__ == "__main__":
    main()
