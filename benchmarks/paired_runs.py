"""Times engines that take turns on the same requests, so that a noisy machine treats them alike."""

import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

from ropeway import GenerationRequest, InferenceEngine

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
KV_CACHE_TOKENS = 8192


class Run(NamedTuple):
    tokens_per_s: float
    tokens_per_tick: float
    token_ids: list[list[int]]


def chat(text: str, **fields: object) -> GenerationRequest:
    return GenerationRequest(messages=[{"role": "user", "content": text}], **fields)


def run_together(engine: InferenceEngine, requests: Sequence[GenerationRequest]) -> Run:
    """Counts the tokens that come after every request has its first, and so leaves out prefill."""
    prepared = [engine.prepare(request) for request in requests]
    handles = [engine.submit(request) for request in prepared]
    for handle in handles:
        next(handle)
    before, started_s = engine.stats, time.perf_counter()
    token_ids = [handle.result().token_ids for handle in handles]
    after, elapsed_s = engine.stats, time.perf_counter() - started_s
    tokens = after.generated_tokens - before.generated_tokens
    return Run(tokens / elapsed_s, tokens / max(after.ticks - before.ticks, 1), token_ids)


def print_ratios(name: str, pairs: Sequence[tuple[Run, Run]]) -> None:
    """Each pair is a baseline and the run set against it."""
    ratios = [run.tokens_per_s / baseline.tokens_per_s for baseline, run in pairs]
    print(
        f"{name:34} {statistics.median(ratios):.2f}x  ({min(ratios):.2f} to {max(ratios):.2f})  "
        f"baseline {statistics.median(base.tokens_per_s for base, _ in pairs):.0f} tokens/s, "
        f"{statistics.median(run.tokens_per_tick for _, run in pairs):.2f} tokens a tick",
        flush=True,
    )
