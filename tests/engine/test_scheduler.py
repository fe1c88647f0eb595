"""Admission, priorities and preemption, on a fake clock."""

import pytest

from ropeway import AdmissionTimeoutError, BackpressureError, ExecutionError, Priority
from tests.support.fake_executor import NOT_FINITE, RAISES, FakeExecutor, run_alone
from tests.support.scheduler_rig import Rig, prompt

BACKGROUND, NORMAL, HIGH, CRITICAL = Priority


def test_requests_join_and_leave_a_running_batch():
    rig = Rig(max_in_flight=2)
    rig.submit("a", prompt(5, 1), 3)
    assert rig.tick() == {"a": 5}
    rig.submit("b", prompt(7, 2), 4)
    rig.submit("c", prompt(9, 3), 1)
    assert rig.run() == [{"a": 1, "b": 7}, {"a": 1, "b": 1}, {"b": 1, "c": 9}, {"b": 1}]


def test_callers_share_a_class():
    rig = Rig(max_in_flight=1)
    for name in ("a1", "a2", "a3", "b1", "b2", "c1"):
        rig.submit(name, prompt(2), 1, caller=name[0])
    assert [name for tick in rig.run() for name in tick] == ["a1", "b1", "c1", "a2", "b2", "a3"]


def test_decodes_rotate_when_more_run_than_one_step_takes():
    rig = Rig(max_in_flight=3, max_decode_batch=2)
    for name in "abc":
        rig.submit(name, prompt(2), 20)
    rig.tick()
    assert ["".join(sorted(rig.tick())) for _ in range(6)] == ["ab", "ac", "bc"] * 2


def test_the_prefill_budget_is_spent_by_class_and_never_on_decodes():
    rig = Rig(prefill_token_budget=10)
    rig.submit("stream", prompt(2, 1), 20, priority=BACKGROUND)
    rig.tick()
    rig.submit("long", prompt(40, 2))
    rig.submit("urgent", prompt(4, 3), priority=HIGH)
    assert rig.tick() == {"stream": 1, "urgent": 4, "long": 6}
    assert rig.tick() == {"stream": 1, "urgent": 1, "long": 10}


def test_a_budget_of_zero_is_no_cap():
    rig = Rig(prefill_token_budget=0)
    rig.submit("a", prompt(900))
    assert rig.tick() == {"a": 900}


def test_a_waiter_times_out_at_the_deadline_that_the_scheduler_names():
    rig = Rig(max_in_flight=1, admission_timeout_ms=500)
    rig.submit("running", prompt(2), 100)
    waiter, deadline = rig.submit("waiter", prompt(2)), rig.now + 0.5
    rig.tick()
    assert rig.scheduler.next_deadline() == deadline
    assert not waiter.future.done()
    rig.now = deadline
    rig.tick()
    assert isinstance(waiter.future.exception(0), AdmissionTimeoutError)


@pytest.mark.parametrize("timeout_ms", [0, -1])
def test_no_timeout(timeout_ms):
    rig = Rig(max_in_flight=1, admission_timeout_ms=timeout_ms, step_s=lambda _: 1e6)
    handles = [rig.submit(name, prompt(2)) for name in "ab"]
    rig.run()
    assert [handle.result(0).finish_reason for handle in handles] == ["length"] * 2


def test_coalescing_delays_only_the_first_admission_after_idle():
    rig = Rig(max_in_flight=3, admit_coalesce_ms=50)
    for _ in range(2):
        rig.submit("a", prompt(2))
        assert rig.tick() == {}
        deadline = rig.now + 0.05
        rig.now += 0.04
        rig.submit("b", prompt(2))
        assert (rig.tick(), rig.scheduler.next_deadline()) == ({}, deadline)
        rig.now = deadline
        assert rig.tick() == {"a": 2, "b": 2}
        rig.submit("c", prompt(2))
        assert "c" in rig.tick()
        rig.run()


def test_coalescing_ends_early_once_the_batch_is_full():
    rig = Rig(max_in_flight=2, admit_coalesce_ms=50)
    rig.submit("a", prompt(2))
    assert rig.tick() == {}
    rig.submit("b", prompt(2))
    assert rig.tick() == {"a": 2, "b": 2}


@pytest.mark.parametrize("ticks_before", [0, 1, 5], ids=["queued", "prefilling", "decoding"])
def test_abort_frees_everything(ticks_before):
    rig = Rig(prefill_token_budget=16)
    handle = rig.submit("a", prompt(40), 50)
    for _ in range(ticks_before):
        rig.tick()
    handle.abort()
    assert (rig.used_pages, len(rig.scheduler.queue), rig.tick()) == (0, 0, {})


def test_an_abort_during_a_batch_harms_neither_its_mates_nor_the_heir_of_its_pages():
    rig = Rig(FakeExecutor(page_count=5))
    aborted, mate = rig.submit("aborted", prompt(40, 1)), rig.submit("mate", prompt(20, 2))
    assert rig.plan() == {"aborted": 40, "mate": 20}
    aborted.abort()
    heir = rig.submit("heir", prompt(40, 1))
    rig.commit()
    assert rig.tick() == {"mate": 1, "heir": 40}
    rig.run()
    assert mate.result(0).token_ids == run_alone(prompt(20, 2), 8)
    assert heir.result(0).token_ids == run_alone(prompt(40, 1), 8)
    assert (rig.scheduler.stats.generated_tokens, rig.used_pages) == (16, 0)


def test_a_higher_class_preempts_the_least_urgent_newest_at_the_next_tick():
    rig = Rig(max_in_flight=3)
    rig.submit("old", prompt(20, 1), 30, priority=BACKGROUND)
    victim = rig.submit("new", prompt(20, 2), 30, priority=BACKGROUND)
    rig.submit("normal", prompt(20, 3), 30)
    rig.tick()
    rig.submit("later", prompt(3), priority=BACKGROUND)
    rig.submit("urgent", prompt(3), 1, priority=HIGH)
    assert set(rig.tick()) == {"old", "normal", "urgent"}
    assert rig.tick() == {"old": 1, "normal": 1, "new": 5}, "it resumes first, from its full page"
    rig.run()
    assert victim.result(0).token_ids == run_alone(prompt(20, 2), 30)
    assert victim.result(0).usage.cached_tokens == 0


def test_a_higher_class_preempts_for_pages_but_only_if_that_lets_it_in():
    rig = Rig(FakeExecutor(page_count=8))
    rig.submit("peer", prompt(50, 1), 10, priority=HIGH)
    rig.submit("low", prompt(40, 2), 8, priority=BACKGROUND)
    rig.tick()
    too_big = rig.submit("too big", prompt(70, 3), priority=HIGH)
    assert set(rig.tick()) == {"peer", "low"}
    too_big.abort()
    rig.submit("urgent", prompt(60, 4), 2, priority=HIGH)
    assert set(rig.tick()) == {"peer", "urgent"}


@pytest.mark.parametrize(
    ("max_tokens", "priority", "is_admitted"),
    [(17, NORMAL, True), (18, NORMAL, False), (18, HIGH, True)],
)
def test_admission_leaves_room_to_grow_except_for_a_higher_class(max_tokens, priority, is_admitted):
    rig = Rig(FakeExecutor(page_count=10))
    rig.submit("running", prompt(47, 1), 100)  # 3 pages, and 4 for its next 64 tokens
    rig.tick()
    rig.submit("new", prompt(32, 2), max_tokens, priority=priority)
    assert set(rig.tick()) == ({"running", "new"} if is_admitted else {"running"})


def test_the_preempted_are_exempt_from_the_bound_and_the_timeout():
    rig = Rig(max_in_flight=1, max_queue_size=1, admission_timeout_ms=50)
    victim = rig.submit("victim", prompt(2), priority=BACKGROUND)
    rig.tick()
    rig.submit("urgent", prompt(2), 50, priority=CRITICAL)
    rig.tick()
    waiting, refused = rig.submit("waiting", prompt(2)), rig.submit("refused", prompt(2))
    rig.run()
    assert isinstance(refused.future.exception(0), BackpressureError)
    assert isinstance(waiting.future.exception(0), AdmissionTimeoutError)
    assert victim.result(0).token_ids == run_alone(prompt(2), 8)


def test_age_moves_a_request_up_and_shields_it_but_never_lets_it_preempt():
    rig = Rig(max_in_flight=1, priority_aging_ms=1000)
    rig.submit("running", prompt(2), 100)
    rig.submit("aged", prompt(2), 100, priority=BACKGROUND)
    rig.tick()
    rig.now += 5
    assert set(rig.tick()) == {"running"}
    rig.submit("high", prompt(2), 1, priority=HIGH)
    assert set(rig.tick()) == {"high"}, "an aged request ahead of it doesn't block its preemption"
    assert set(rig.tick()) == {"aged"}
    rig.submit("high", prompt(2), 1, priority=HIGH)
    assert set(rig.tick()) == {"aged"}
    rig.submit("critical", prompt(2), 1, priority=CRITICAL)
    assert set(rig.tick()) == {"critical"}


@pytest.mark.parametrize("max_in_flight", [1, 64], ids=["in the queue", "in prefill"])
def test_background_work_ends_soon_after_two_aging_periods_of_urgent_load(max_in_flight):
    rig = Rig(max_in_flight=max_in_flight, priority_aging_ms=1000, prefill_token_budget=8)
    background, start = rig.submit("background", prompt(40), priority=BACKGROUND), rig.now
    for tag in range(1, 230):
        rig.submit("urgent", prompt(8, tag), 1, priority=HIGH)
        rig.tick()
        if background.future.done():
            break
    assert background.result(0).token_ids == run_alone(prompt(40), 8)
    assert 2.0 < rig.now - start < 2.2


@pytest.mark.parametrize("poison", [RAISES, NOT_FINITE])
def test_one_bad_request_fails_alone(poison):
    rig = Rig()
    before = rig.submit("before", prompt(20))
    bad = rig.submit("bad", [poison, 5, 6])
    after = rig.submit("after", prompt(9, 1))
    rig.run()
    assert isinstance(bad.future.exception(0), ExecutionError)
    assert before.result(0).token_ids == run_alone(prompt(20), 8)
    assert after.result(0).token_ids == run_alone(prompt(9, 1), 8)


def test_time_is_split_between_waiting_prefill_and_decode():
    rig = Rig(max_in_flight=1)
    rig.submit("a", prompt(5), 4)
    rig.submit("b", prompt(5), 1)
    rig.run()
    stats = rig.scheduler.stats
    assert (stats.queue_wait_ms, stats.prefill_ms, stats.decode_ms) == pytest.approx((40, 20, 30))
    assert (stats.prompt_tokens, stats.generated_tokens, stats.ticks) == (10, 5, 5)


@pytest.mark.parametrize("greedy", [{"max_tokens": 200}, {"max_tokens": 20, "n": 100}])
def test_long_answers_and_many_choices_win_a_caller_no_more_of_the_batch(greedy):
    rig = Rig(FakeExecutor(256), max_in_flight=4)
    for index in range(8):
        rig.submit(f"greedy {index}", prompt(2), caller="greedy", **greedy)
    for index in range(100):
        rig.submit(f"light {index}", prompt(2), 3, caller="light")
    for _ in range(100):
        assert sum(name.startswith("light") for name in rig.tick()) == 2


def test_an_executor_that_runs_ahead_is_told_when_the_same_batch_will_follow():
    executor, hints = FakeExecutor(runs_ahead=True), []
    executor.before_step = lambda batch: hints.append(batch.continues)
    rig = Rig(executor, max_in_flight=2, prefill_token_budget=20)
    lengths = {"short": 3, "long": 6, "waiting": 2}
    handles = [rig.submit(name, prompt(15, count), count) for name, count in lengths.items()]
    rig.run()
    # Not while a prompt is unfinished, when a place comes free for a waiter, or at the end.
    assert hints == [False, True, False, True, True, True, False]
    for handle, count in zip(handles, lengths.values(), strict=True):
        assert handle.result(0).token_ids == run_alone(prompt(15, count), count)
