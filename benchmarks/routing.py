"""Two replicas behind the router, beside one server and beside two that clients take in turn.

    python -m tests.support.loopback_only python benchmarks/routing.py

Chats of several turns give the cached share of prompt tokens. Requests that come one at a time
give what the router adds, in latency and in the CPU time of all processes. Linux only.
"""

import asyncio
import itertools
import os
import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp
from processes import Server, ropeway_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS, TURNS, CHATS_AT_ONCE = 12, 4, 4
WORDS = (Path(__file__).parents[1] / "tests/data/prose.txt").read_text("utf-8").split()
REQUESTS, STREAMED_TOKENS = 200, 64


async def cached_share(session: aiohttp.ClientSession, urls: Iterator[str]) -> float:
    usages: list[dict[str, Any]] = []
    places = asyncio.Semaphore(CHATS_AT_ONCE)

    async def chat(seed: int) -> None:
        chance, messages = random.Random(seed), []
        async with places:
            for _ in range(TURNS):
                messages.append({"role": "user", "content": " ".join(chance.sample(WORDS, 40))})
                body = {"messages": messages, "max_tokens": 16, "temperature": 0}
                async with session.post(f"{next(urls)}/v1/chat/completions", json=body) as response:
                    answer = await response.json()
                messages.append(answer["choices"][0]["message"])
                usages.append(answer["usage"])
                await asyncio.sleep(chance.uniform(0, 0.3))  # Or the turns would fall in step.

    await asyncio.gather(*map(chat, range(CHATS)))
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return cached / sum(usage["prompt_tokens"] for usage in usages)


def cpu_ms_of(pid: int) -> tuple[float, float]:
    """Of a process, and of it with its descendants."""
    own_ms = all_ms = 0.0
    with suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        own_ms = all_ms = (int(fields[11]) + int(fields[12])) * 1000 / os.sysconf("SC_CLK_TCK")
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            all_ms += sum(cpu_ms_of(int(child))[1] for child in children.read_text().split())
    return own_ms, all_ms


async def print_costs(session: aiohttp.ClientSession, name: str, server: Server) -> None:
    async def measure(count: int, tokens: int) -> tuple[float, float, float]:
        body = {"prompt": [5], "max_tokens": tokens, "stream": True, "ignore_eos": True}
        latencies_ms, before = [], cpu_ms_of(server.pid)
        for _ in range(count):
            started_s = time.perf_counter()
            async with session.post(f"{server.url}/v1/completions", json=body) as response:
                await response.read()
            latencies_ms.append(1000 * (time.perf_counter() - started_s))
        own_ms, all_ms = (
            (b - a) / count for a, b in zip(before, cpu_ms_of(server.pid), strict=True)
        )
        return median(latencies_ms), own_ms, all_ms

    short, long = await measure(REQUESTS, 1), await measure(10, 1 + STREAMED_TOKENS)
    further = [(b - a) / STREAMED_TOKENS for a, b in zip(short, long, strict=True)]
    for what, figures in (("a request of one token", short), ("each further token", further)):
        text = "{:.2f} ms; CPU {:.2f} ms in the listening process, {:.2f} ms in all"
        print(f"{name}, {what}: {text.format(*figures)}", flush=True)
    before = cpu_ms_of(server.pid)[1]
    await asyncio.sleep(5)
    print(f"{name}, idle: CPU {(cpu_ms_of(server.pid)[1] - before) / 5:.0f} ms a second")


async def main() -> None:
    async with AsyncExitStack() as stack:
        log = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "log"
        running = partial(ropeway_server, log, MODEL, "--threads=1", gently=True)
        session = await stack.enter_async_context(aiohttp.ClientSession(raise_for_status=True))
        async with running() as single:
            print(f"One server: {await cached_share(session, itertools.repeat(single.url)):.1%}")
            await print_costs(session, "One server", single)
        async with running() as first, running() as second:
            in_turn = itertools.cycle([first.url, second.url])
            print(f"Round-robin: {await cached_share(session, in_turn):.1%}")
        async with running("--replicas=2") as router:
            print(f"Router: {await cached_share(session, itertools.repeat(router.url)):.1%}")
            await print_costs(session, "Router", router)


if __name__ == "__main__":
    asyncio.run(main())
