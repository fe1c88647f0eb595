"""Drives the real step scheduler by hand, on a fake clock."""

from collections import Counter

from ropeway import GenerationRequest, RequestAbortedError, RequestHandle
from ropeway.core.channel import Channel
from ropeway.generation.preparation import prepare_request
from ropeway.generation.runner import TickRunner
from ropeway.generation.scheduler import StepScheduler
from ropeway.generation.settings import EngineSettings
from ropeway.generation.transcript import TokenTranscript
from tests.support.fake_executor import FakeExecutor


def prompt(length, tag=0):
    """Prompts with different tags share no prefix."""
    return [3 + tag % 250, 3 + tag // 250, *(3 + index % 200 for index in range(length))][:length]


class TimedExecutor:
    """Moves a rig's clock as it steps."""

    def __init__(self, executor, rig, step_s):
        self._executor, self._rig, self._step_s = executor, rig, step_s

    def __getattr__(self, name):
        return getattr(self._executor, name)

    def step(self, batch):
        self._rig.now += self._step_s(batch)
        return self._executor.step(batch)


class Rig:
    """`step_s` says how long a batch takes."""

    def __init__(
        self, executor=None, *, step_s=lambda batch: 0.01, speculate=False, draft=None, **settings
    ):
        self.executor = executor = executor or FakeExecutor()
        self.scheduler = StepScheduler(
            EngineSettings(**settings),
            page_count=executor.page_count,
            page_tokens=executor.page_tokens,
            attention_break_even_tokens=executor.attention_break_even_tokens,
            speculates=speculate or draft is not None,
        )
        timed_draft = draft and TimedExecutor(draft, self, lambda batch: 0.002)
        self.runner = TickRunner(
            TimedExecutor(executor, self, step_s), timed_draft, lambda: self.now
        )
        self.now = 1000.0
        self.uncommitted = []

    def submit(self, name, prompt_token_ids, max_tokens=8, *, exempt=False, **fields):
        fields = {"seed": 0, "ignore_eos": True} | fields
        request = GenerationRequest(
            prompt_token_ids=prompt_token_ids, max_tokens=max_tokens, **fields
        )
        model = self.executor.model
        transcript = TokenTranscript(name, prepare_request(request, model), model)
        channel = Channel(self.scheduler.outbox)
        self.scheduler.add(transcript, channel, self.now, exempt=exempt)
        self._deliver()

        def abort():
            self.scheduler.fail(channel, RequestAbortedError("Aborted."), self.now)
            self._deliver()

        return RequestHandle(name, channel, abort)

    def plan(self):
        """How many tokens the new batch holds of each request, by name."""
        tick = self.scheduler.plan(self.now)
        self._deliver()
        if tick is None:
            return {}
        self.uncommitted.append(tick)
        pairs = zip(tick.jobs, tick.batch.segments, strict=True)
        return {job.work.request_id: len(segment.token_ids) for job, segment in pairs}

    def commit(self):
        tick = self.uncommitted.pop(0)
        outcome = self.runner.run(tick)
        self.scheduler.commit(tick, outcome, self.now)
        self._deliver()

    def tick(self):
        funded = self.plan()
        if funded:
            self.commit()
        return funded

    def run(self, max_ticks=5000):
        """Tick until there is nothing to do, and return what each tick held."""
        ticks = []
        while funded := self.tick():
            ticks.append(funded)
            assert len(ticks) < max_ticks
        return ticks

    @property
    def running(self):
        return {job.work.request_id for job in self.scheduler.running.values()}

    @property
    def used_pages(self):
        return self.scheduler.cache.stats().used_pages

    def audit_pages(self):
        """Every page is held by exactly those who list it, and none in use by a batch is free."""
        held = Counter(page for job in self.scheduler.running.values() for page in job.page_ids)
        for tick in self.uncommitted:
            held.update(page for pages in tick.releases for page in pages)
        counts = self.scheduler.cache.pool.holder_counts
        assert held == {page: count for page, count in enumerate(counts) if count}
        assert self.used_pages == len(held)
        for tick in self.uncommitted:
            assert all(held[page] for segment in tick.batch.segments for page in segment.page_ids)

    def _deliver(self):
        self.scheduler.outbox.take().deliver()
