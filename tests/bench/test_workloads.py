"""The figures, from targets whose timing is known exactly because their clock is simulated."""

import asyncio
import selectors

import pytest

from ropeway.bench.workloads import WORKLOADS, BenchError, Timeline


class SkippingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        self.now += timeout
        return []


def run(workload, target):
    selector = SkippingSelector()
    loop = asyncio.SelectorEventLoop(selector)
    loop.time = lambda: selector.now
    try:
        figures = loop.run_until_complete(workload.run(target))
    finally:
        loop.close()
    return {figure.key: value for figure, value in figures.items()}


class SteadyTarget:
    """Reads 1,000 prompt tokens a second, and writes 50 a second on each of its slots."""

    def __init__(self, slots=64):
        self.slots = asyncio.Semaphore(slots)
        self.prompts = []

    async def complete(self, prompt, output_tokens, started):
        self.prompts.append(tuple(prompt))
        clock = asyncio.get_running_loop().time
        timeline = Timeline(clock(), [])
        async with self.slots:
            await self.prefill(len(prompt))
            for position in range(output_tokens):
                if position:
                    await self.decode()
                timeline.arrivals.append(clock())
                started.set()
        return timeline

    async def prefill(self, tokens):
        await asyncio.sleep(tokens / 1000)

    async def decode(self):
        await asyncio.sleep(0.02)


class StallingTarget(SteadyTarget):
    """Does one prefill at a time, and no decoding meanwhile."""

    def __init__(self):
        super().__init__()
        self.core = asyncio.Lock()

    async def prefill(self, tokens):
        async with self.core:
            await super().prefill(tokens)

    async def decode(self):
        async with self.core:
            pass
        await super().decode()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("decode", {"decode_tokens_per_s": 50}),
        ("prefill-512", {"prefill_tokens_per_s": 1000}),
        ("long-context", {"prefill_tokens_per_s": 1000, "decode_tokens_per_s": 50}),
        ("join", {"longest_gap_ms": 20, "first_token_ms": 2048, "first_token_vs_alone": 1}),
        (
            "serving",
            {
                "output_tokens_per_s": 16 * 128 / (0.128 + 127 * 0.02),
                "first_token_ms": 128,
                "longest_gap_ms": 20,
            },
        ),
    ],
)
def test_figures_are_the_targets_true_speeds(name, expected):
    assert run(WORKLOADS[name], SteadyTarget()) == pytest.approx(expected)


def test_every_prompt_is_fresh_even_across_runs():
    target = SteadyTarget()
    run(WORKLOADS["serving"], target)
    run(WORKLOADS["serving"], target)
    assert len({prompt[:16] for prompt in target.prompts}) == 64


def test_join_sees_the_stall_that_the_long_prompt_causes():
    figures = run(WORKLOADS["join"], StallingTarget())
    assert figures["longest_gap_ms"] == pytest.approx(2048)


def test_join_ignores_stalls_from_before_the_prompt_came():
    class SlowStart(SteadyTarget):
        stalled = False

        async def prefill(self, tokens):
            await asyncio.sleep(1.5 if len(self.prompts) == 16 else tokens / 1000)

        async def decode(self):
            first, self.stalled = not self.stalled, True
            await asyncio.sleep(1 if first else 0.02)

    figures = run(WORKLOADS["join"], SlowStart())
    assert figures["longest_gap_ms"] == pytest.approx(20)


def test_join_refuses_a_server_with_too_few_slots():
    with pytest.raises(BenchError, match="did not run 15 streams at once"):
        run(WORKLOADS["join"], SteadyTarget(slots=4))


def test_join_ends_when_a_stream_fails_before_its_first_token():
    class Failing(SteadyTarget):
        async def prefill(self, tokens):
            if len(self.prompts) == 5:
                raise BenchError("refused")

    with pytest.raises(BenchError, match="refused"):
        run(WORKLOADS["join"], Failing())


def test_a_shared_prefix_is_sent_before_the_clock_starts():
    target = SteadyTarget()
    figures = run(WORKLOADS["shared-prefix"], target)
    assert len({prompt[:4000] for prompt in target.prompts}) == 1
    assert len({prompt[4000:] for prompt in target.prompts[-16:]}) == 16
    assert figures["output_tokens_per_s"] == pytest.approx(16 * 128 / (4.032 + 127 * 0.02))
