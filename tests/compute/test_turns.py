"""Whose tick gets the cores, on a fake clock."""

import random
from itertools import pairwise

import pytest

from ropeway import Priority
from ropeway.compute.cpu.turns import AGING_S, GRACE_S, LONGEST_TURN_S, TurnQueue

PLANNING_S = GRACE_S / 4


def simulate(engines, duration_s):
    """Busy engines, each (share, priority, tick_s). Returns each one's ticks as (start, end)."""
    queue, now = TurnQueue(), 0.0
    ticks = [[] for _ in engines]
    states = [("planning", index * 1e-6) for index in range(len(engines))]
    while now < duration_s:
        now = min(due for _, due in states)
        for index, (share, priority, _) in enumerate(engines):
            state, due = states[index]
            if due <= now and state == "running":
                queue.finish(index, share, priority, now)
                states[index] = "planning", now + PLANNING_S
            elif due <= now and state == "planning":
                queue.join(index, share, priority, now)
                states[index] = "waiting", now
        for index, (_, _, tick_s) in enumerate(engines):
            if states[index][0] == "waiting":
                if (retry_s := queue.try_start(index, now)) is None:
                    ticks[index].append((now, now + tick_s))
                    states[index] = "running", now + tick_s
                else:
                    states[index] = "waiting", retry_s
    return ticks


def longest_wait_s(ticks):
    return max(start - end for (_, end), (start, _) in pairwise(ticks))


def test_an_engine_alone_never_waits():
    [ticks] = simulate([(2.0, Priority.BACKGROUND, 0.01)], 1)
    assert longest_wait_s(ticks) == pytest.approx(PLANNING_S)


def test_equals_alternate_and_leave_the_cores_no_gap():
    for ticks in simulate([(1, Priority.NORMAL, 0.01)] * 2, 1):
        assert longest_wait_s(ticks) == pytest.approx(0.01)


@pytest.mark.parametrize(
    ("priority", "share"), [(Priority.NORMAL, 0.5), (Priority.BACKGROUND, 0.7)]
)
def test_short_ticks_get_their_share_of_the_time_beside_long_ones(priority, share):
    chat, _ = simulate([(1, Priority.NORMAL, 0.01), (1, priority, 0.18)], 10)
    assert len(chat) * 0.01 / 10 == pytest.approx(share, abs=0.05)
    assert longest_wait_s(chat) == pytest.approx(0.18)


def test_the_more_urgent_gets_most_turns_and_the_other_some():
    low, high = simulate([(1, Priority.NORMAL, 0.01), (1, Priority.HIGH, 0.01)], 3)
    assert len(high) > 20 * len(low) > 100


def test_engines_that_fit_the_cores_together_never_wait():
    for ticks in simulate([(1 / 3, priority, 0.01) for priority in list(Priority)[:3]], 1):
        assert longest_wait_s(ticks) == pytest.approx(PLANNING_S)


def test_a_stuck_tick_holds_the_others_up_once():
    _, other = simulate([(1, Priority.CRITICAL, 1e9), (1, Priority.NORMAL, 0.01)], 2)
    assert other[0][0] == pytest.approx(LONGEST_TURN_S)
    assert longest_wait_s(other) == pytest.approx(PLANNING_S)


def test_an_engine_that_has_gone_idle_loses_its_place():
    queue = TurnQueue()
    queue.finish("idle", 1, Priority.CRITICAL, 0)
    queue.join("other", 1, Priority.NORMAL, 0)
    assert queue.try_start("other", 0) == GRACE_S
    assert queue.try_start("other", GRACE_S) is None


@pytest.mark.parametrize("seed", range(10))
def test_the_cores_are_never_oversubscribed_and_nobody_starves(seed):
    rng = random.Random(seed)
    engines = [
        (rng.choice([0.25, 0.5, 1]), rng.choice(list(Priority)), rng.uniform(0.01, 0.05))
        for _ in range(rng.randint(2, 5))
    ]
    all_ticks = simulate(engines, 3)
    shared = [(*tick, e[0]) for e, ticks in zip(engines, all_ticks, strict=True) for tick in ticks]
    for moment, _, _ in shared:
        assert sum(share for start, end, share in shared if start <= moment < end) <= 1
    round_s = sum(tick_s + GRACE_S for *_, tick_s in engines)
    for ticks in all_ticks:
        assert longest_wait_s([(0, 0), *ticks, (3, 3)]) <= 3 * AGING_S + 2 * round_s
