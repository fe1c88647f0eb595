"""Runs Ropeway and its peers in turn, and prints the medians as Markdown. See README.md."""

import argparse
import asyncio
import os
import re
import shlex
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

from contenders import CONTENDERS, WIDTHS, Setting, UnavailableError
from processes import Server
from results import PEAK_RSS, PROCESS, START, Results

from ropeway.bench.workloads import DEFAULT_WORKLOADS, WORKLOADS, BenchError, Figures, Workload

SLOW_START_S = 60  # One that takes longer is not timed again.


class Entrant:
    """One contender at one width. It is restarted only when a workload needs other flags."""

    def __init__(self, name: str, flags: list[str], setting: Setting, log: Path) -> None:
        self.name = name
        self.log = log
        self._flags = flags
        self._setting = setting
        self._server: Server | None = None
        self.peak_rss_mb = 0.0
        self.start_s = 0.0

    async def start(self, workload: str) -> Figures:
        await self.stop()
        self._server = Server(self._launch(workload), self.log)
        self.start_s = await self._server.start()
        await asyncio.sleep(3)  # A server may still be writing its caches, or moving its weights.
        self._server.freeze()
        return {START: self.start_s}

    async def run(self, workload: str) -> Figures:
        if self._server is None or self._server.launch != self._launch(workload):
            await self.start(workload)
        self._server.thaw()
        figures = await self._server.unless_stalled(self._measure(WORKLOADS[workload]))
        self._server.freeze()
        self.peak_rss_mb = max(self.peak_rss_mb, self._server.peak_rss_mb())
        return figures

    async def stop(self) -> None:
        if self._server is not None:
            await self._server.stop()
            self._server = None

    async def _measure(self, workload: Workload) -> Figures:
        await workload.warm_up(self._server.target)
        return await workload.run(self._server.target)

    def _launch(self, workload: str):
        launch = CONTENDERS[self.name.partition("+")[0]](self._setting, WORKLOADS[workload])
        return replace(launch, command=launch.command + self._flags)


async def compare_width(width: int, options: argparse.Namespace, results: Results) -> None:
    setting = Setting(options.model, options.peers.absolute(), options.threads, width)
    entrants = [
        Entrant(name, flags, setting, options.json.with_suffix(f".{name}-{width}.log"))
        for name, *flags in map(shlex.split, options.contenders)
    ]

    async def attempt(entrant: Entrant, workload: str, measuring) -> bool:
        began = time.perf_counter()
        try:
            figures = await measuring
        except (BenchError, UnavailableError, OSError) as error:
            await entrant.stop()
            results.add_failure(width, entrant.name, workload, str(error))
            outcome, figures = f"{error} (log: {entrant.log})", {}
        else:
            results.add(width, entrant.name, workload, figures)
            outcome = ", ".join(f"{value:.1f} {figure.unit}" for figure, value in figures.items())
        took_s = time.perf_counter() - began
        print(f"{width}-bit {entrant.name} {workload} [{took_s:.0f} s]: {outcome}", file=sys.stderr)
        results.save(options.json)
        return bool(figures)

    try:
        running = entrants
        for _ in range(options.starts):
            first = options.workloads[0]
            running = [
                e
                for e in running
                if e.start_s > SLOW_START_S or await attempt(e, PROCESS, e.start(first))
            ]
        for round_number in range(options.rounds):
            for workload in options.workloads:
                for entrant in running[::-1] if round_number % 2 else running:
                    await attempt(entrant, workload, entrant.run(workload))
        for entrant in running:
            if entrant.peak_rss_mb:
                results.add(width, entrant.name, PROCESS, {PEAK_RSS: entrant.peak_rss_mb})
        results.save(options.json)
    finally:
        await asyncio.gather(*(entrant.stop() for entrant in entrants))


def describe(options: argparse.Namespace) -> dict[str, object]:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "model": Path(options.model).name,
        "processor": processor[1] if processor else os.uname().machine,
        "threads": options.threads,
        "rounds": options.rounds,
        "contenders": options.contenders,
    }


def contender(text: str) -> str:
    if re.split(r"[+ ]", text)[0] not in CONTENDERS:
        raise argparse.ArgumentTypeError(f"{text!r} starts with none of {', '.join(CONTENDERS)}")
    return text


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--peers", type=Path, required=True, help="the folder where the peers are installed")
    add("--json", type=Path, required=True, help="rewritten after each sample; logs go beside it")
    add(
        "--model",
        default="HuggingFaceTB/SmolLM2-360M-Instruct",
        help="a Hub id, a folder or a GGUF file",
    )
    add("--widths", nargs="+", type=int, choices=WIDTHS, default=WIDTHS, help="bits per weight")
    add("--workloads", nargs="+", choices=WORKLOADS, default=DEFAULT_WORKLOADS)
    add(
        "--contenders",
        nargs="+",
        type=contender,
        default=list(CONTENDERS),
        help="each a name, an optional +label and extra flags: 'llama.cpp+plain -fa off'",
    )
    add("--rounds", type=positive, default=3)
    add("--starts", type=positive, default=1, help="timed starts of each contender")
    add("--threads", type=positive, default=2)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    # Unwind as for Ctrl-C, so that no server is left behind.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    options.json.parent.mkdir(parents=True, exist_ok=True)
    results = Results(describe(options))
    for width in options.widths:
        asyncio.run(compare_width(width, options, results))
    print(results.markdown())


if __name__ == "__main__":
    main()
