"""The pooling scheduler, on a fake clock and a model whose vector is a sum of its tokens."""

import random

import numpy as np
import pytest

from ropeway.core.channel import Channel
from ropeway.core.errors import ExecutionError, RequestAbortedError
from ropeway.core.pooling import EncodedText, PoolingRequest
from ropeway.core.priority import Priority
from ropeway.engine.pooling.scheduler import PoolingOutput, PoolingScheduler, run_tick
from ropeway.engine.settings import EngineSettings
from ropeway.models.language_model import Pooler
from tests.support.fake_executor import NOT_FINITE, RAISES, FakeExecutor


class Summing(FakeExecutor):
    """It stores a whole batch in its pages before it reads them back, as the kernels do."""

    def pool(self, segments):
        def places(segment):
            positions = np.arange(segment.start_position + len(segment.token_ids))
            return np.array(segment.page_ids)[positions // 16], positions % 16

        for segment in segments:
            pages, slots = (each[segment.start_position :] for each in places(segment))
            self._cells[pages, slots] = segment.token_ids
            if RAISES in segment.token_ids:
                raise RuntimeError("broken")
        texts = [self._cells[places(segment)] for segment in segments if segment.targets]
        sums = [np.nan if NOT_FINITE in text else text.sum() for text in texts]
        return np.array(sums, "f4").reshape(-1, 1)


class Rig:
    def __init__(self, is_causal, **settings):
        flags = dict.fromkeys(
            ("normalizes", "pools_prompt", "lowercases", "has_token_types"), False
        )
        self.pooler = Pooler(
            task="embedding",
            width=1,
            prompts={},
            default_prompt_name=None,
            pools_last_token=True,
            is_causal=is_causal,
            **flags,
        )
        self.executor, self.now = Summing(page_count=10, pooler=self.pooler), 0.0
        settings = EngineSettings(prefill_token_budget=40, max_in_flight=2, **settings)
        self.scheduler = PoolingScheduler(settings, self.executor)

    def add(self, texts, priority=Priority.NORMAL):
        encoded = [EncodedText(ids, (), len(ids) - 1) for ids in texts]
        output = PoolingOutput("id", PoolingRequest(texts=encoded, priority=priority), self.pooler)
        channel = Channel(self.scheduler.outbox)
        self.scheduler.add(output, channel, self.now, exempt=False)
        return channel

    def tick(self, meanwhile=lambda: None):
        if tick := self.scheduler.plan(self.now):
            outcomes = run_tick(self.executor, tick)
            meanwhile()
            self.now += 0.1
            self.scheduler.commit(tick, outcomes, self.now)
        self.scheduler.outbox.take().deliver()
        return tick


@pytest.mark.parametrize("is_causal", [False, True])
def test_every_request_ends_once_with_its_own_vectors_and_gives_back_its_pages(is_causal):
    rig, rng, requests, aborted = Rig(is_causal), random.Random(7), {}, set()

    def maybe_abort():
        if rng.random() < 0.1 and (channels := rig.scheduler.channels):
            aborted.add(channel := rng.choice(channels))
            rig.scheduler.fail(channel, RequestAbortedError("Aborted."), rig.now)

    for _ in range(150):
        lengths = rng.choices([1, 9, 16, 45, 160], k=rng.randint(1, 4))
        texts = [rng.choices(range(200), k=length) for length in lengths]
        texts[-1][0] = rng.choices([0, RAISES, NOT_FINITE], [20, 1, 1])[0]
        requests[rig.add(texts, rng.choice(list(Priority)))] = texts
        for _ in range(rng.randint(0, 6)):
            rig.tick(maybe_abort)
    while rig.tick():
        pass
    for channel, texts in requests.items():
        if channel in aborted or texts[-1][0]:
            kind = RequestAbortedError if channel in aborted else ExecutionError
            assert isinstance(channel.future.exception(0), kind)
        else:
            assert channel.future.result(0).vectors[:, 0].tolist() == list(map(sum, texts))
    assert rig.scheduler.pages.used_count == 0 < rig.scheduler.stats.preemptions


def test_a_query_does_not_wait_for_bulk_work():
    rig = Rig(is_causal=False)
    bulk = rig.add([[3] * 20] * 100)
    rig.tick()
    query = rig.add([[4] * 20])
    rig.tick(), rig.tick()
    assert (query.ended, bulk.ended) == (True, False)
    rig.add([[3] * 20] * 100)
    rig.tick()
    urgent = rig.add([[5] * 20], Priority.HIGH)  # The batch is full.
    rig.tick()
    assert urgent.ended


def test_background_work_is_not_starved():
    rig = Rig(is_causal=False, priority_aging_ms=500)
    background = rig.add([[3] * 40] * 3, Priority.BACKGROUND)
    for _ in range(30):
        rig.add([[4] * 40], Priority.HIGH)
        rig.tick()
    assert background.ended
