"""The scheduler's time for a tick of 16 streams, as more and more requests wait. No model runs.

python -m benchmarks.scheduling
"""

import threading
import time
from statistics import median

from ropeway import GenerationRequest, InferenceEngine, Priority
from ropeway.compute.batch import StepResult
from tests.support.fake_executor import FakeExecutor

STREAMS, ANSWER_TOKENS, TICKS = 16, 64, 320


class Instant(FakeExecutor):
    """Computes nothing."""

    def step(self, batch):
        self.before_step(batch)
        count = sum(len(segment.targets) for segment in batch.segments)
        return StepResult([5] * count, [0.0] * count, [[]] * count)


def tick_us(waiting_count: int) -> float:
    executor, starts_s, is_full = Instant(page_count=512), [], threading.Event()
    executor.before_step = lambda _: (is_full.wait(), starts_s.append(time.perf_counter()))
    served_count = STREAMS * (TICKS // ANSWER_TOKENS + 1)
    with InferenceEngine(executor, max_queue_size=20_000, speculate="off") as engine:
        for number in range(served_count + waiting_count):
            request = GenerationRequest(
                prompt_token_ids=[5] * 8, max_tokens=ANSWER_TOKENS, priority=Priority(number % 2)
            )
            engine.submit(request)
        is_full.set()
        while len(starts_s) <= TICKS:
            time.sleep(0.5)
    return (starts_s[TICKS] - starts_s[0]) / TICKS * 1e6


if __name__ == "__main__":
    for count in (100, 1000, 10_000):
        print(f"{count:>6} waiting: {median(tick_us(count) for _ in range(3)):.0f} µs a tick")
