"""What a state directory gains on a long conversation, and costs under the serving workload.

Every resume is a new server's first request, with the directory's files dropped from the
system's cache. For throughput, a server with a directory and one without take turns. Linux only.
"""

import argparse
import asyncio
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import aiohttp
from paired_runs import TARGET
from processes import Server, ropeway_server

from ropeway.bench.workloads import OUTPUT_RATE, PROMPT_TOKEN_IDS, WORKLOADS

CONVERSATION_TOKENS = 4000


async def first_token(server: Server, prompt: list[int]) -> tuple[float, object]:
    """Its time, and the token with its logprobs."""
    body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 5}
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        started_s = time.perf_counter()
        async with session.post(f"{server.url}/v1/completions", json=body) as response:
            answer = await response.json()
    return time.perf_counter() - started_s, answer["choices"]


def drop_from_memory(folder: Path) -> None:
    os.sync()
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def measure_resuming(model: str, scratch: Path, rounds: int) -> None:
    prompt = random.choices(PROMPT_TOKEN_IDS, k=CONVERSATION_TOKENS)
    state, resumes_s = scratch / "resuming", []
    async with ropeway_server(scratch / "log", model, f"--state-dir={state}") as server:
        prefill_s, expected = await first_token(server, prompt)
        await asyncio.sleep(2)  # For the writes. Stopping it is a kill.
    for _ in range(rounds):
        drop_from_memory(state / "cache")
        async with ropeway_server(scratch / "log", model, f"--state-dir={state}") as server:
            resume_s, choices = await first_token(server, prompt)
        if choices != expected:
            sys.exit("The resumed answer differs from the first.")
        resumes_s.append(resume_s)
    print(
        f"First token: {prefill_s:.2f} s by prefill, {median(resumes_s):.2f} s from disk "
        f"({min(resumes_s):.2f} to {max(resumes_s):.2f}): {prefill_s / median(resumes_s):.0f}x"
    )


async def measure_throughput(model: str, scratch: Path, rounds: int) -> None:
    workload, ratios = WORKLOADS["serving"], []
    async with (
        ropeway_server(scratch / "log", model) as plain,
        ropeway_server(scratch / "log", model, f"--state-dir={scratch / 'serving'}") as saving,
    ):
        for number in range(rounds):
            rates = {
                server: (await workload.measure(workload, server.target))[OUTPUT_RATE]
                for server in ((plain, saving), (saving, plain))[number % 2]
            }
            ratios.append(rates[saving] / rates[plain])
    print(f"Serving, while saving: {median(ratios):.3f}x ({min(ratios):.3f} to {max(ratios):.3f})")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=TARGET)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="on the disk to measure")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        await measure_resuming(arguments.model, Path(scratch), arguments.rounds)
        await measure_throughput(arguments.model, Path(scratch), arguments.rounds)


if __name__ == "__main__":
    asyncio.run(main())
