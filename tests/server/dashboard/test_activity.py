"""The record of phases, under the real scheduler on a fake clock. Every tick takes 10 ms."""

from random import Random

import pytest
from pytest import approx  # noqa: PT013

from ropeway import Priority
from ropeway.engine.telemetry.activity import ENDED_TRACES_KEPT, PHASE_CHANGES_KEPT, Phase
from ropeway.engine.telemetry.histogram import BOUNDS_S, Histogram
from ropeway.server.monitoring.request_log import summary
from tests.support.fake_executor import FakeExecutor
from tests.support.scheduler_rig import Rig, prompt


def traces(rig):
    return {trace.request_id: trace for trace in rig.scheduler.activity.ended_traces}


def phases(trace):
    return " ".join(phase for _, phase in trace.changes)


def test_a_request_that_queued_behind_another():
    rig = Rig(max_in_flight=1, prefill_token_budget=16)
    rig.submit("first", prompt(8), 5)
    rig.submit("second", prompt(40, tag=1), 3)
    rig.run()
    assert summary(traces(rig)["second"]).items() >= {
        "outcome": "length",
        "priority": "normal",
        "prompt_tokens": 40,
        "completion_tokens": 3,
        "total_ms": 100,
        "waiting_ms": 50,
        "batch_full_ms": 50,
        "prefill_ms": 30,
        "decode_ms": 20,
        "preempted_ms": 0,
        "first_token_ms": 80,
        "longest_gap_ms": 10,
        "queued_on_arrival": 1,
        "mean_batch": 1,
    }.items()  # fmt: skip
    activity = rig.scheduler.activity
    assert activity.queue_wait[Priority.NORMAL].sum_s == approx(0.05)
    assert activity.first_token[Priority.NORMAL].sum_s == approx(0.01 + 0.08)
    assert (sum(activity.token_gap.counts), activity.token_gap.sum_s) == (6, approx(0.06))


def test_a_wait_for_pages_is_told_from_a_wait_for_a_place():
    rig = Rig(FakeExecutor(page_count=4), max_in_flight=2)
    rig.submit("large", prompt(50), 5)
    rig.submit("squeezed out", prompt(40, tag=1), 1)
    rig.run()
    rig.submit("two choices", prompt(4), 6, n=2)
    rig.tick(), rig.tick()
    rig.submit("no place", prompt(4, tag=2), 1)
    rig.run()
    lines = [summary(traces(rig)[name]) for name in ("squeezed out", "no place")]
    assert [(line["waiting_ms"], line["batch_full_ms"]) for line in lines] == [(50, 0), (40, 40)]


def test_a_reader_sees_the_phase_that_is_under_way_and_changes_nothing():
    rig = Rig(max_in_flight=1)
    rig.submit("first", prompt(8), 5)
    rig.submit("second", prompt(8, tag=1), 1)
    rig.tick(), rig.tick()
    activity = rig.scheduler.activity
    first, second = (summary(activity.so_far(t, rig.now)) for t in activity.open_traces.values())
    assert (first["decode_ms"], second["waiting_ms"], second["batch_full_ms"]) == (10, 20, 20)
    rig.run()
    assert summary(activity.so_far(traces(rig)["second"], rig.now + 1))["waiting_ms"] == 50


def test_a_preempted_request_shows_the_pause_in_its_stream():
    rig = Rig(max_in_flight=1)
    rig.submit("patient", prompt(8), 6, priority=Priority.BACKGROUND)
    rig.tick(), rig.tick()
    rig.submit("urgent", prompt(8, tag=1), 4, priority=Priority.HIGH)
    rig.tick()
    assert rig.scheduler.activity.queued_by_priority[Priority.BACKGROUND] == 1
    rig.run()
    trace = traces(rig)["patient"]
    assert phases(trace) == "waiting prefill decode preempted prefill decode"
    line = summary(trace)
    assert (line["preemptions"], line["preempted_ms"], line["longest_gap_ms"]) == (1, 40, 50)
    assert sum(rig.scheduler.activity.queue_wait[Priority.BACKGROUND].counts) == 1


def test_a_stream_knows_how_long_it_shared_ticks_with_a_prompt():
    rig = Rig(prefill_token_budget=16)
    rig.submit("stream", prompt(8), 11)
    rig.tick()
    rig.submit("prompt", prompt(64, tag=1), 1)
    rig.run()
    line = summary(traces(rig)["stream"])
    assert (line["decode_ms"], line["decode_shared_ms"]) == (100, 40)
    assert line["mean_batch"] == round((4 * 2 + 7) / 11, 1)


def test_a_prompt_knows_how_long_it_vied_with_another():
    rig = Rig(prefill_token_budget=16)
    rig.submit("long", prompt(48), 1)
    rig.submit("short", prompt(16, tag=1), 1)
    rig.run()
    line = summary(traces(rig)["short"])
    assert (line["prefill_ms"], line["prefill_shared_ms"]) == (40, 30)


def test_cached_tokens_are_reported():
    rig = Rig()
    for name in ("cold", "warm"):
        rig.submit(name, prompt(40))
        rig.run()
    assert [trace.cached_tokens for trace in traces(rig).values()] == [0, 32]


def test_gaps_are_within_a_choice():
    rig = Rig()
    rig.submit("three", prompt(20), 4, n=3)
    rig.run()
    trace, activity = traces(rig)["three"], rig.scheduler.activity
    assert (phases(trace), trace.completion_tokens) == ("waiting prefill decode", 12)
    assert (sum(activity.token_gap.counts), activity.token_gap.sum_s) == (9, approx(0.09))
    assert sum(activity.first_token[Priority.NORMAL].counts) == 1


def test_a_request_that_never_ran_has_no_first_token():
    rig = Rig(max_in_flight=1, max_queue_size=1, admission_timeout_ms=25)
    rig.submit("running", prompt(8), 9)
    rig.tick()
    rig.submit("late", prompt(8))
    rig.submit("too many", prompt(8))
    rig.run()
    lines = [summary(traces(rig)[name]) for name in ("late", "too many")]
    assert [(x["outcome"], x["waiting_ms"], x["first_token_ms"]) for x in lines] == [
        ("timed_out", 30, None),
        ("rejected", 0, None),
    ]


@pytest.mark.parametrize("seed", range(4))
def test_the_record_agrees_with_the_scheduler_under_any_load(seed):
    random = Random(seed)
    rig = Rig(FakeExecutor(page_count=12), max_in_flight=4, max_queue_size=6, speculate=True)
    scheduler, handles = rig.scheduler, []
    activity, stats = scheduler.activity, scheduler.stats
    for number in range(200):
        fields = {"priority": random.choice(list(Priority)), "n": random.choice((1, 1, 3))}
        tokens = prompt(random.randint(2, 70), random.randrange(4))
        handles.append(rig.submit(str(number), tokens, random.randrange(30), **fields))
        if random.random() < 0.2:
            random.choice(handles[-8:]).abort()
        for _ in range(random.randrange(6)):
            rig.tick()
        states = {trace.request_id: trace.phase for trace in activity.open_traces.values()}
        running = {name for name, phase in states.items() if phase in (Phase.PREFILL, Phase.DECODE)}
        assert running == rig.running
        assert sum(activity.queued_by_priority.values()) == len(states) - len(running)
    rig.run()
    ended = list(activity.ended_traces)
    assert (len(ended), activity.open_traces) == (200, {})
    assert sum(trace.preemptions for trace in ended) == stats.preemptions > 0
    assert sum(trace.completion_tokens for trace in ended) == stats.generated_tokens
    for outcome, count in stats.requests_by_outcome.items():
        assert sum(trace.outcome == outcome for trace in ended) == count
    for trace in ended:
        queued_s = trace.spent_s[Phase.WAITING] + trace.spent_s[Phase.PREEMPTED]
        assert 0 <= trace.batch_full_s <= queued_s + 1e-9
        assert sum(trace.spent_s.values()) == approx(trace.ended_s - trace.arrived_s, abs=1e-9)


def test_the_record_is_bounded():
    rig = Rig(max_in_flight=1, priority_aging_ms=0)
    rig.submit("victim", prompt(4), 200, priority=Priority.BACKGROUND)
    for number in range(ENDED_TRACES_KEPT + 1):
        rig.tick()
        rig.submit(str(number), prompt(4, tag=1), 1, priority=Priority.HIGH)
        rig.tick()
        if number == 100:
            (victim,) = rig.scheduler.activity.open_traces.values()
    assert len(rig.scheduler.activity.ended_traces) == ENDED_TRACES_KEPT
    assert (len(victim.changes), victim.preemptions) == (PHASE_CHANGES_KEPT, 199)


def test_a_duration_on_a_bound_falls_in_that_bucket():
    histogram = Histogram()
    for duration_s in (0, BOUNDS_S[0], BOUNDS_S[0] * 1.01, BOUNDS_S[-1] + 1):
        histogram.observe(duration_s)
    assert histogram.counts == [2, 1, *[0] * (len(BOUNDS_S) - 2), 1]
