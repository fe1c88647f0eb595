"""Overloads a server of its own on loopback, and checks that nothing is lost, leaked or slowed.

It first finds the capacity, with just enough clients to keep the batch full. Then clients of both
protocols come at five times that rate. Last it finds the capacity again, since a machine's speed
drifts: the better of the two is the peak. Other flags go to `ropeway serve`. Linux only.

The clients send completions, chats and Messages requests at every priority, tensor sequences over
HTTP and gRPC, and malformed input. Some leave or read slowly. `soaking/checks.py` judges the run.
The check of throughput can fail on a machine that drifts: compare the two `At capacity` lines.
"""

import argparse
import asyncio
import os
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import uvloop
from soaking.checks import HELD, judge
from soaking.load import connected
from soaking.record import Ledger, Record, Sample, per_second
from soaking.server import Server, serving

SETTLE_TIMEOUT_S = 15
RAMP_SHARE = 0.25  # of a run at capacity: all its clients start together, with prompts alone


async def soak(server: Server, arguments: argparse.Namespace) -> Record:
    ledger = Ledger()

    async def find_capacity(seed: int) -> tuple[float, float]:
        async with connected(server, ledger, seed) as load:
            samples = await load.at_capacity(arguments.peak_seconds)
        samples = samples[int(len(samples) * RAMP_SHARE) :]
        print_rates("At capacity", samples)
        return per_second(samples), per_second(samples, "ropeway_requests_total")

    first_peak, requests_per_s = await find_capacity(arguments.seed)
    if not requests_per_s:
        sys.exit("No request ended while the capacity was measured. Raise --peak-seconds.")
    before = await settled(server)
    async with connected(server, ledger, arguments.seed + 1) as load:
        overload = await load.overload(60 * arguments.minutes, requests_per_s, arguments.overload)
    edges = sorted({tenth * (len(overload) - 1) // 10 for tenth in range(11)})
    for start, end in pairwise(edges):
        print_rates(f"To {overload[end].at_s - overload[0].at_s:.0f} s", overload[start : end + 1])
    await settled(server)
    last_peak, _ = await find_capacity(arguments.seed + 2)
    after = await settled(server)
    status = server.stop()
    peak, lines = max(first_peak, last_peak), server.request_lines()
    return Record(ledger, peak, overload, before, after, lines, server.error_lines(), status)


async def settled(server: Server) -> Sample:
    """Waits for abandoned sequences to expire, and for closed connections to be noticed."""
    deadline_s = time.monotonic() + SETTLE_TIMEOUT_S
    while time.monotonic() < deadline_s:
        metrics = (await server.sample()).metrics
        await asyncio.sleep(0.5)
        if not any(metrics[name] for name in HELD):
            break
    return await server.sample()


def print_rates(title: str, samples: list[Sample]) -> None:
    names = "prompt_tokens", "prefill_seconds", "requests", "ticks", "preemptions"
    prompt, prefill, ended, ticks, preempted = (
        per_second(samples, f"ropeway_{name}_total") for name in names
    )
    print(
        f"{title:12} per second: {per_second(samples):.1f} tokens out, {prompt:.0f} in, "
        f"{ended:.1f} requests, {ticks:.1f} ticks, {preempted:.2f} preemptions; "
        f"{prefill:.0%} in prefill; {samples[-1].memory_mb:.1f} MB",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--minutes", type=float, default=10, help="of overload (10)")
    parser.add_argument("--overload", type=float, default=5, help="times capacity (5)")
    parser.add_argument("--peak-seconds", type=float, default=60, help="at capacity, twice (60)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log", type=Path, help="where to keep the server's log")
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        log = arguments.log or Path(folder, "server.log")
        with serving(arguments.model, flags, log) as server:
            # Real clients have cores of their own. These still get their share of the server's, but
            # wait their turn when they wake. It is set only now, or the server would inherit it.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            verdicts = list(judge(uvloop.run(soak(server, arguments))))
    for name, has_passed, figures in verdicts:
        print(f"{'ok  ' if has_passed else 'FAIL'} {name}: {figures}")
    sys.exit(not all(verdict.has_passed for verdict in verdicts))


if __name__ == "__main__":
    main()
