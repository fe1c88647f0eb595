"""A seed drives the real scheduler through arrivals, aborts, tiny pools, drafts and failures.

It also chooses the kind of model, and whether there is a disk, which is slow and loses things.
"""

import random
from collections import Counter
from functools import cache

import pytest

from ropeway import (
    AdmissionTimeoutError,
    BackpressureError,
    Constraint,
    ExecutionError,
    Priority,
    RequestAbortedError,
)
from ropeway.text.grammar.matcher import GrammarCursor, compile_constraint
from tests.support.fake_executor import (
    EOS,
    NOT_FINITE,
    RAISES,
    TOKENIZER,
    VOCAB_SIZE,
    FakeExecutor,
    predict,
    run_alone,
)
from tests.support.scheduler_rig import Rig

STEP_COUNT = 300
FORM = Constraint(regex="[0-9]{2}-FORCED-[A-F]{1,6}-TOO")
MODELS = {
    "dense": [(None,)],
    "windowed": [(5, 5, None), (20,), (2, 17)],
    "recurrent": [(None,), (), (7, None)],
}


class FlakyBlobs(dict):
    """Stands in for the state directory's cache."""

    is_saving = True

    def __init__(self, rng):
        self._rng = rng

    def put(self, key, contents, keep_s, owner):
        self[key] = bytes(contents)
        if self._rng.random() < 0.02:
            del self[self._rng.choice(list(self))]
        return True

    def read_into(self, key, row):
        is_whole = key in self and self._rng.random() > 0.03
        row[:] = self[key] if is_whole else bytes(len(row))
        return is_whole

    def touch(self, keys, keep_s):
        pass


class WatchfulExecutor(FakeExecutor):
    """Notes a wrong page, whose error the engine may only log, or hide by trying again."""

    has_read_a_wrong_page = False

    def step(self, batch):
        try:
            return super().step(batch)
        except SystemError:
            self.has_read_a_wrong_page = True
            raise


class SloppyDraft(WatchfulExecutor):
    """Right three times in four."""

    def sample(self, context, sampling):
        return super().sample(context, sampling) + (sum(context) % 4 == 0)


class Simulation:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        kind = list(MODELS)[seed % len(MODELS)]
        sizes = rng.choice([6, 12, 40]), rng.choice([1, 4, 16])
        slot_count = rng.choice([1, 3, 12]) if kind == "recurrent" else 0
        self.executor = WatchfulExecutor(
            *sizes, windows=rng.choice(MODELS[kind]), slot_count=slot_count, runs_ahead=seed % 2
        )
        self.executor.before_step = self.fail_now_and_then
        self.settings = {
            "max_in_flight": rng.choice([1, 3, 8]),
            "max_decode_batch": rng.choice([None, 1, 2]),
            "prefill_token_budget": rng.choice([None, 0, 3, 20]),
            "max_queue_size": rng.choice([2, 10, 1024]),
            "admission_timeout_ms": rng.choice([0, 3000]),
            "admit_coalesce_ms": rng.choice([0, 0, 50]),
            "priority_aging_ms": rng.choice([0, 500, 30_000]),
            "prefix_cache": rng.random() < 0.8,
        }
        self.draft = SloppyDraft(*sizes, windows=rng.choice([(None,), (3, None)]))
        speculation = rng.choice([{}, {"speculate": True}, {"draft": self.draft}])
        has_disk = self.settings["prefix_cache"] and rng.random() < 0.5
        self.rig = Rig(
            self.executor,
            step_s=lambda _: rng.uniform(0.01, 0.3),
            blobs=FlakyBlobs(rng) if has_disk else None,
            **self.settings,
            **speculation,
        )
        self.arrival_rate = rng.choice([0.05, 0.2, 0.6])
        self.stems = [[rng.randrange(3, 66) for _ in range(70)] for _ in range(3)]
        self.submitted = []
        self.aborted = set()
        self.aborted_in_a_batch = 0
        self.endings = Counter()

    def fail_now_and_then(self, batch):
        if len(batch.segments) > 1 and self.rng.random() < 0.02:
            raise MemoryError("a failure that no one request is to blame for")

    def run(self):
        for _ in range(STEP_COUNT):
            if self.rng.random() < 0.5:
                self.step(mid_tick=self.come_and_go)
            else:
                self.come_and_go()
                self.step()
        for _ in range(20_000):
            is_busy = self.rig.scheduler.cache.loads
            if len(self.endings) == len(self.submitted) and not is_busy:
                return
            self.step()
        pytest.fail("Requests were still open long after the last had arrived.")

    def come_and_go(self, batch=()):
        while self.rng.random() < self.arrival_rate:
            self.arrive()
        if self.submitted and self.rng.random() < 0.05:
            recent = range(len(self.submitted))[-12:]
            name = self.rng.choice(list(batch) if batch and self.rng.random() < 0.5 else recent)
            self.aborted.add(name)
            self.aborted_in_a_batch += name in batch
            self.submitted[name][0].abort()

    def arrive(self):
        rng = self.rng
        limit = self.executor.model.max_model_len
        prompt = rng.choice(self.stems)[: rng.randrange(1, min(limit, 70))]
        if rng.random() < 0.4:
            prompt[rng.randrange(len(prompt))] = rng.choice([*range(3, 20), RAISES, NOT_FINITE])
        fields = {
            "max_tokens": min(rng.choice([0, 1, 5, 30]), limit - len(prompt)),
            "priority": rng.choices(list(Priority), [3, 6, 2, 1])[0],
            "seed": rng.randrange(3),
            "ignore_eos": rng.random() < 0.5,
            "logprobs": rng.choice([None, 1]),
            "prompt_logprobs": rng.choice([None, None, 0, 2]),
            "n": rng.choice([1, 1, 1, 3]),
            "speculative": rng.random() < 0.9,
            "caller": rng.choice([None, "a", "b"]),
            "prompt_cache_key": rng.choice([None, None, "a", "b"]),
            "prompt_cache_retention_s": rng.choice([1, 300]),
        }
        if rng.random() < 0.15:
            fields |= {"constraint": FORM, "ignore_eos": False}
        name = len(self.submitted)
        handle = self.rig.submit(name, prompt, **fields)
        handle.future.add_done_callback(lambda _: self.endings.update([name]))
        self.submitted.append((handle, prompt, fields))

    def step(self, mid_tick=lambda batch: None):
        rig = self.rig
        if self.rng.random() < 0.4:
            self.rng.choice([rig.reader, rig.writer]).run(self.rng.choice([1, 9]))
        funded = rig.plan()
        self.check_plan(funded)
        if not rig.planned and not rig.reader:
            assert not rig.running
            deadline = rig.scheduler.next_deadline()
            assert (deadline is not None) == bool(rig.scheduler.queue), "it would sleep for ever"
            rig.now = min(deadline or rig.now, rig.now + 0.02)
        mid_tick(funded)
        if rig.planned:
            rig.audit_pages()
            rig.commit()
        rig.audit_pages()

    def check_plan(self, funded):
        scheduler, settings = self.rig.scheduler, self.settings
        running = scheduler.running.values()
        assert len(running) <= settings["max_in_flight"]
        decode_count = scheduler.active_decode_count
        assert decode_count <= (settings["max_decode_batch"] or settings["max_in_flight"])
        if funded and (budget := settings["prefill_token_budget"]):
            prefills = self.rig.planned.batch.segments[decode_count:]
            assert sum(len(segment.token_ids) for segment in prefills) <= budget
        # Urgent work joins this tick unless its equals and betters leave it no room.
        waiter = scheduler.queue.first_as_submitted()
        if waiter and running and not scheduler.cache.loads:
            executor = self.executor
            kept = [req for req in running if req.aged_class >= waiter.priority]
            free_pages = executor.page_count - len({p for req in kept for p in req.page_ids})
            length = -(-len(waiter.work.token_ids) // executor.page_tokens)
            fits = length * len(executor.cache_windows) <= free_pages
            assert len(kept) == len(running) or not fits

    def check_outcomes(self):
        assert self.endings == Counter(range(len(self.submitted)))
        pool = self.rig.scheduler.cache.stats()
        assert pool.used_pages == pool.used_state_slots == 0
        assert self.settings["prefix_cache"] or pool.cached_pages == pool.snapshots == 0
        assert not self.executor.has_read_a_wrong_page
        assert not self.draft.has_read_a_wrong_page
        assert sum(self.rig.scheduler.stats.requests_by_outcome.values()) == len(self.submitted)
        for handle, prompt, fields in self.submitted:
            error = handle.future.exception()
            is_poisoned = RAISES in prompt or NOT_FINITE in prompt
            if error is None:
                assert not is_poisoned
                check_equal_to_running_alone(handle, prompt, fields)
                continue
            assert {
                RequestAbortedError: handle.request_id in self.aborted,
                ExecutionError: is_poisoned and not isinstance(error.__cause__, SystemError),
                BackpressureError: self.settings["max_queue_size"] < 1024,
                AdmissionTimeoutError: self.settings["admission_timeout_ms"] > 0,
            }[type(error)], error


def masks_of(constraint, prompt):
    """One at a time, with no look ahead."""
    compiled = compile_constraint(constraint, TOKENIZER, VOCAB_SIZE, [EOS])
    cursor = GrammarCursor(compiled, len(prompt))

    def allowed(tokens):
        return cursor.advance(tokens).masks[0]

    return allowed


def check_equal_to_running_alone(handle, prompt, fields):
    result, chunks = handle.result(), list(handle)
    assert len(result.choices) == fields["n"]
    assert 0 <= result.usage.cached_tokens < len(prompt)
    settings = fields["max_tokens"], fields["seed"], fields["ignore_eos"]
    for index, choice in enumerate(result.choices):
        allowed = masks_of(FORM, prompt) if "constraint" in fields else None
        expected = run_alone(prompt, *settings, index, allowed)
        assert choice.token_ids == expected
        own = [chunk for chunk in chunks if chunk.index == index]
        assert [token for chunk in own for token in chunk.token_ids] == expected
        assert "".join(chunk.text for chunk in own) == choice.text
        tokens = prompt + expected
        scores = [predict(tokens[:length], token)[1] for length, token in enumerate(tokens)]
        if fields["logprobs"]:
            assert [entry.logprob for entry in choice.logprobs] == scores[len(prompt) :]
    if fields["prompt_logprobs"] is not None:
        assert [entry.logprob for entry in result.prompt_logprobs[1:]] == scores[1 : len(prompt)]


@cache
def simulate(seed):
    """Runs and checks one seed, and counts what it reached."""
    simulation = Simulation(seed)
    simulation.run()
    simulation.check_outcomes()
    stats, pool = simulation.rig.scheduler.stats, simulation.rig.scheduler.cache.stats()
    return stats.requests_by_outcome | {
        "accepted": stats.accepted_tokens,
        "missed": stats.drafted_tokens - stats.accepted_tokens,
        "read": pool.disk_hit_tokens,
        "retained": pool.retained_pages,
        "aborted in a batch": simulation.aborted_in_a_batch,
        "continued": simulation.executor.continued_count,
        "resumed": pool.prefix_hit_tokens if pool.snapshots else 0,
        "preempted": stats.preemptions,
        "hit": pool.prefix_hit_tokens,
        "evicted": pool.evicted_pages,
    }


@pytest.mark.parametrize(
    "seed", [*range(30), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(30, 60))]
)
def test_every_request_ends_once_as_it_would_alone(seed):
    simulate(seed)


def test_the_simulation_reaches_every_outcome():
    reached = [simulate(seed) for seed in range(18)]
    assert [name for name in reached[0] if not any(each[name] for each in reached)] == ["closed"]
