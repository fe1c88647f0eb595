"""Drives the real step scheduler by hand, on a fake clock."""

from collections import Counter
from concurrent.futures import Future

from ropeway import GenerationRequest, RequestAbortedError, RequestHandle
from ropeway.compute.batch import NO_PAGE, NO_SLOT
from ropeway.core.channel import Channel
from ropeway.engine.cache.disk_tier import DiskTier
from ropeway.engine.cache.kv_cache import KVCache
from ropeway.engine.cache.transfers import Allocation
from ropeway.engine.output import OutputProcessor
from ropeway.engine.pipeline import RequestPipeline
from ropeway.engine.runner import TickRunner
from ropeway.engine.scheduling.masking import Masker
from ropeway.engine.scheduling.scheduler import StepScheduler
from ropeway.engine.settings import EngineSettings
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
        self._rig.now += self._step_s(batch) if batch.segments else 0
        return self._executor.step(batch)


class HeldThread(list):
    """Stands in for a thread: its tasks run when `run` is called."""

    def submit(self, task, *arguments):
        self.append(lambda: task(*arguments))
        return Future()

    def run(self, most=10**9):
        for _ in range(min(most, len(self))):
            self.pop(0)()


class SameThread:
    """Stands in for a pool of threads: its tasks run at once."""

    def submit(self, task, *arguments):
        future = Future()
        future.set_result(task(*arguments))
        return future


class Rig:
    """`step_s` says how long a batch takes. With `blobs` it has a disk tier."""

    def __init__(
        self,
        executor=None,
        *,
        step_s=lambda batch: 0.01,
        speculate=False,
        draft=None,
        draft_step_s=lambda batch: 0.002,
        blobs=None,
        masker=None,
        **settings,
    ):
        self.executor = executor = executor or FakeExecutor()
        settings = EngineSettings(**settings)
        self.reader, self.writer = threads = HeldThread(), HeldThread()
        disk = None
        if blobs is not None:
            disk = DiskTier(
                blobs, executor.model.fingerprint(), executor, lambda: None, iter(threads).__next__
            )
        self.scheduler = StepScheduler(
            settings,
            KVCache(executor, reuse_prefixes=settings.prefix_cache, is_on_disk=disk and disk.has),
            executor,
            speculates=speculate or draft is not None,
        )
        timed_draft = draft and TimedExecutor(draft, self, draft_step_s)
        masker = masker or Masker(lambda: None, SameThread(), SameThread())
        self.runner = TickRunner(
            TimedExecutor(executor, self, step_s), masker, timed_draft, disk, lambda: self.now
        )
        self.now = 1000.0
        self.planned = None

    def submit(self, name, prompt_token_ids, max_tokens=8, *, exempt=False, **fields):
        fields = {"seed": 0, "ignore_eos": True} | fields
        request = GenerationRequest(
            prompt_token_ids=prompt_token_ids, max_tokens=max_tokens, **fields
        )
        model = self.executor.model
        output = OutputProcessor(name, RequestPipeline(model).prepare(request), model)
        channel = Channel(self.scheduler.outbox)
        self.scheduler.add(output, channel, self.now, exempt=exempt)
        self._deliver()

        def abort():
            self.scheduler.fail(channel, RequestAbortedError("Aborted."), self.now)
            self._deliver()

        return RequestHandle(name, channel, abort)

    def plan(self):
        """How many tokens the new batch holds of each request, by name."""
        assert self.planned is None, "a tick is committed before the next is planned"
        self.planned = tick = self.scheduler.plan(self.now)
        self._deliver()
        if tick is None:
            return {}
        pairs = zip(tick.reqs, tick.batch.segments, strict=True)
        return {req.work.request_id: len(segment.token_ids) for req, segment in pairs}

    def commit(self):
        tick, self.planned = self.planned, None
        outcome = self.runner.run(tick)
        self.scheduler.commit(tick, outcome, self.now)
        self._deliver()

    def tick(self):
        funded = self.plan()
        if self.planned:
            self.commit()
        return funded

    def run(self, max_ticks=5000):
        """Tick until there is nothing to do, and return what each tick held."""
        ticks = []
        while (funded := self.tick()) or self.reader or self.writer:
            self.reader.run()
            self.writer.run()
            ticks += [funded] if funded else []
            assert len(ticks) < max_ticks
        return ticks

    @property
    def running(self):
        return {req.work.request_id for req in self.scheduler.running.values()}

    @property
    def used_pages(self):
        return self.scheduler.cache.stats().used_pages

    def audit_pages(self):
        """Every page and slot is held by exactly those who list it, and none in use is free."""
        cache, running = self.scheduler.cache, self.scheduler.running.values()
        allocations = [Allocation(req.page_ids, req.slot) for req in running]
        allocations += cache.pending_releases()
        held = Counter(page for each in allocations for page in each.page_ids if page != NO_PAGE)
        assert held == {page: count for page, count in enumerate(cache.pool.holder_counts) if count}
        slots = [each.slot for each in allocations if each.slot != NO_SLOT]
        stats = cache.stats()
        assert (stats.used_pages, stats.used_state_slots) == (len(held), len(set(slots)))
        assert len(slots) == len(set(slots))
        if tick := self.planned:
            for req, segment in zip(tick.reqs, tick.batch.segments, strict=True):
                if req.is_running:
                    assert (segment.page_ids, segment.state_slot) == (req.page_ids, req.slot)
        windows, size = self.executor.cache_windows, self.executor.page_tokens
        for req in running:
            for group, window in enumerate(windows):
                expired_count = max(0, req.computed - window + 1) // size if window else 0
                assert set(req.page_ids[group :: len(windows)][:expired_count]) <= {NO_PAGE}

    def _deliver(self):
        self.scheduler.outbox.take().deliver()
