"""The workloads, and the figures that each one yields. Nothing here knows about HTTP."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import NamedTuple, Protocol

from ropeway.core.errors import RopewayError

# Past the special and single-byte tokens, and inside any vocabulary of 32,000 or more.
PROMPT_TOKEN_IDS = range(300, 30_000)


class BenchError(RopewayError):
    """The server failed, or did other work than was asked, so there is no figure to give."""


class Figure(NamedTuple):
    """One thing that a workload measures. `key` names it in JSON."""

    key: str
    label: str
    unit: str


OUTPUT_RATE = Figure("output_tokens_per_s", "Output", "tokens/s")
DECODE_RATE = Figure("decode_tokens_per_s", "Decode", "tokens/s")
PREFILL_RATE = Figure("prefill_tokens_per_s", "Prefill", "tokens/s")
FIRST_TOKEN = Figure("first_token_ms", "First token", "ms")
LONGEST_GAP = Figure("longest_gap_ms", "Longest gap", "ms")
JOIN_SLOWDOWN = Figure("first_token_vs_alone", "First token", "times alone")

Figures = dict[Figure, float]


def rounded(value: float) -> str:
    """A figure with no more digits than a timing deserves."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


@dataclass(frozen=True)
class Timeline:
    """When a request was sent and when each piece of its output came, in seconds."""

    sent_at: float
    arrivals: list[float]

    @property
    def first_token_s(self) -> float:
        return self.arrivals[0] - self.sent_at

    @property
    def gaps(self) -> Iterable[tuple[float, float]]:
        """The start and end of each wait between two pieces of output."""
        return pairwise(self.arrivals)


class Target(Protocol):
    """Whatever is being measured."""

    async def complete(
        self, prompt: list[int], output_tokens: int, started: asyncio.Event
    ) -> Timeline:
        """Generate exactly `output_tokens` greedily, setting `started` once output flows."""


def _request(
    target: Target, prompt_tokens: int, output_tokens: int, started: asyncio.Event | None = None
) -> Awaitable[Timeline]:
    # Unseeded, so that no run can hit what an earlier one left in the server's prefix cache.
    prompt = random.choices(PROMPT_TOKEN_IDS, k=prompt_tokens)
    return target.complete(prompt, output_tokens, started or asyncio.Event())


async def _all_or_nothing(*jobs: Awaitable[object]) -> None:
    """Run the jobs together. The first failure cancels the rest and is raised as itself."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _longest_ms(gaps: Iterable[tuple[float, float]]) -> float:
    return 1000 * max((end - start for start, end in gaps), default=0.0)


@dataclass(frozen=True)
class Workload:
    """`requests` requests of one size, of which `streams` run at a time."""

    measure: Callable[["Workload", Target], Awaitable[Figures]] = field(repr=False)
    prompt_tokens: int
    output_tokens: int
    requests: int = 1
    streams: int = 1
    prefix_tokens: int = 0
    """Tokens before each prompt that all requests share, and the server has seen already."""

    @property
    def context_tokens(self) -> int:
        """The most tokens that any one request holds."""
        return self.prefix_tokens + self.prompt_tokens + self.output_tokens

    async def run(self, target: Target) -> Figures:
        return await self.measure(self, target)

    async def warm_up(self, target: Target) -> None:
        """Take the target briefly through a prefill, and a decode at this workload's width."""
        await _request(target, min(self.prompt_tokens, 128), 2)
        await _all_or_nothing(*(_request(target, 8, 4) for _ in range(self.streams)))

    async def timelines(self, target: Target) -> list[Timeline]:
        """Send the requests, each as soon as a stream is free."""
        unsent = iter(range(self.requests))
        finished: list[Timeline] = []

        async def stream() -> None:
            for _ in unsent:
                finished.append(await _request(target, self.prompt_tokens, self.output_tokens))

        await _all_or_nothing(*(stream() for _ in range(self.streams)))
        return finished


async def serving(workload: Workload, target: Target) -> Figures:
    timelines = await workload.timelines(target)
    elapsed_s = max(t.arrivals[-1] for t in timelines) - min(t.sent_at for t in timelines)
    return {
        OUTPUT_RATE: workload.requests * workload.output_tokens / elapsed_s,
        FIRST_TOKEN: 1000 * median(t.first_token_s for t in timelines),
        LONGEST_GAP: _longest_ms(gap for t in timelines for gap in t.gaps),
    }


@dataclass(frozen=True)
class _Prefixed:
    """A target whose every prompt starts alike."""

    target: Target
    prefix: list[int]

    async def complete(
        self, prompt: list[int], output_tokens: int, started: asyncio.Event
    ) -> Timeline:
        return await self.target.complete(self.prefix + prompt, output_tokens, started)


async def shared_prefix(workload: Workload, target: Target) -> Figures:
    prefixed = _Prefixed(target, random.choices(PROMPT_TOKEN_IDS, k=workload.prefix_tokens))
    await _request(prefixed, 1, 1)
    # A server that keeps a cache for each stream gets to fill them all before the clock starts.
    await _all_or_nothing(*(_request(prefixed, 1, 4) for _ in range(workload.streams)))
    return await serving(workload, prefixed)


def _decode_rate(workload: Workload, timeline: Timeline) -> float:
    decode_s = timeline.arrivals[-1] - timeline.arrivals[0]
    if decode_s == 0:
        raise BenchError("The whole answer came at once, so its decode rate cannot be measured.")
    return (workload.output_tokens - 1) / decode_s


async def decode(workload: Workload, target: Target) -> Figures:
    return {
        DECODE_RATE: median(_decode_rate(workload, t) for t in await workload.timelines(target))
    }


async def prefill(workload: Workload, target: Target) -> Figures:
    timelines = await workload.timelines(target)
    return {PREFILL_RATE: workload.prompt_tokens / median(t.first_token_s for t in timelines)}


async def long_context(workload: Workload, target: Target) -> Figures:
    (timeline,) = await workload.timelines(target)
    return {
        PREFILL_RATE: workload.prompt_tokens / timeline.first_token_s,
        DECODE_RATE: _decode_rate(workload, timeline),
    }


async def join(workload: Workload, target: Target) -> Figures:
    """One long prompt, first alone and then with every other stream already decoding."""
    alone = await _request(target, workload.prompt_tokens, 1)
    started = [asyncio.Event() for _ in range(workload.streams - 1)]
    running: list[Timeline] = []
    joined: list[Timeline] = []

    async def keep_running(event: asyncio.Event) -> None:
        running.append(await _request(target, 32, workload.output_tokens, event))

    async def join_them() -> None:
        for event in started:
            await event.wait()
        joined.append(await _request(target, workload.prompt_tokens, 1))

    await _all_or_nothing(join_them(), *map(keep_running, started))
    (joiner,) = joined
    if any(t.arrivals[-1] <= joiner.sent_at for t in running):
        raise BenchError(f"The server did not run {len(running)} streams at once.")
    return {
        LONGEST_GAP: _longest_ms(g for t in running for g in t.gaps if g[1] > joiner.sent_at),
        FIRST_TOKEN: 1000 * joiner.first_token_s,
        JOIN_SLOWDOWN: joiner.first_token_s / alone.first_token_s,
    }


WORKLOADS = {
    "serving": Workload(serving, 128, 128, requests=32, streams=16),
    "decode": Workload(decode, 32, 128),
    # One such prompt is over too soon to time well.
    "prefill-512": Workload(prefill, 512, 1, requests=3),
    "prefill-2048": Workload(prefill, 2048, 1),
    "serving-64": Workload(serving, 128, 128, requests=64, streams=64),
    "long-context": Workload(long_context, 7000, 64),
    "join": Workload(join, 2048, 128, requests=16, streams=16),
    "shared-prefix": Workload(shared_prefix, 32, 128, requests=16, streams=16, prefix_tokens=4000),
}
DEFAULT_WORKLOADS = ("serving", "decode", "prefill-512", "prefill-2048")
