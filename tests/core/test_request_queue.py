import random

import pytest

from ropeway import Priority, PriorityRequest
from ropeway.core.request_queue import RequestQueue

BACKGROUND, NORMAL, HIGH, CRITICAL = Priority


def push(queue, priority, now=0.0, **options):
    entry = PriorityRequest(priority, queue.next_arrival(), object(), None)
    return entry, queue.push(entry, now, **options)


def drain(queue, now):
    entries = []
    while entry := queue.first(now):
        queue.remove(entry, now)
        entries.append(entry)
    return entries


def test_entries_compare_by_priority_and_arrival_alone():
    assert BACKGROUND < NORMAL < HIGH < CRITICAL
    assert PriorityRequest(HIGH, 9, {}, None) < PriorityRequest(NORMAL, 1, {}, None)
    assert PriorityRequest(HIGH, 1, {}, None) < PriorityRequest(HIGH, 2, {}, None)
    assert PriorityRequest(HIGH, 1, "a", None) == PriorityRequest(HIGH, 1, "b", None)


def test_a_full_queue_drops_its_least_urgent_newest_entry():
    queue = RequestQueue(3)
    old, new, normal = (push(queue, priority)[0] for priority in (BACKGROUND, BACKGROUND, NORMAL))
    high, dropped = push(queue, HIGH)
    assert dropped is new
    newcomer, dropped = push(queue, BACKGROUND)
    assert dropped is newcomer
    assert drain(queue, 0) == [high, normal, old]


@pytest.mark.parametrize(
    ("waited_s", "expected"), [(29.9, BACKGROUND), (30, NORMAL), (60, HIGH), (1e6, HIGH)]
)
def test_aging_raises_one_class_a_period_up_to_high(waited_s, expected):
    assert RequestQueue(1, aging_s=30).aged_class(BACKGROUND, waited_s) == expected
    assert RequestQueue(1, aging_s=30).aged_class(CRITICAL, waited_s) == CRITICAL
    assert RequestQueue(1, aging_s=0).aged_class(BACKGROUND, waited_s) == BACKGROUND


def test_exempt_and_requeued_entries_escape_the_bound_and_the_timeout():
    queue = RequestQueue(1, timeout_s=5)
    preempted, _ = push(queue, NORMAL)
    queue.remove(preempted, 0)
    ordinary, _ = push(queue, NORMAL, now=1)
    exempt, dropped = push(queue, NORMAL, now=1, exempt=True)
    queue.requeue([preempted], 2)
    assert (dropped, len(queue), queue.next_expiry()) == (None, 3, 6)
    assert list(queue.pop_expired(5.9)) == []
    assert list(queue.pop_expired(1000)) == [ordinary]
    assert drain(queue, 1000) == [preempted, exempt]


def test_time_spent_running_does_not_age_an_entry():
    queue = RequestQueue(9, aging_s=30)
    preempted, _ = push(queue, BACKGROUND)
    queue.remove(preempted, 20)
    queue.requeue([preempted], 500)
    normal, _ = push(queue, NORMAL, now=500)
    assert queue.first(509) is normal
    assert queue.first(510) is preempted
    assert queue.first_as_submitted() is normal


@pytest.mark.parametrize("seed", range(10))
def test_the_queue_agrees_with_sorting_everything(seed):
    rng = random.Random(seed)
    queue, waiting = RequestQueue(20, aging_s=15), []
    for now in range(400):

        def place(entry, now=now):
            aged = min(entry.priority + (now - entry.queued_at_s) // 15, HIGH)
            return -max(entry.priority, aged), entry.arrival

        entry, dropped = push(queue, rng.choice(list(Priority)), now)
        waiting = sorted([*waiting, entry], key=place)
        assert dropped is (waiting.pop() if len(waiting) > 20 else None)
        assert queue.first(now) is waiting[0]
        if rng.random() < 0.7:
            queue.remove(waiting.pop(rng.choice([0, rng.randrange(len(waiting))])), now)


def test_callers_take_turns_within_a_class_however_long_one_has_waited():
    queue = RequestQueue(99, aging_s=30)
    greedy = [push(queue, NORMAL, caller="greedy")[0] for _ in range(4)]
    light = [push(queue, NORMAL, now=100, caller="light")[0] for _ in range(2)]
    urgent, _ = push(queue, CRITICAL, now=100, caller="greedy")
    assert drain(queue, 100) == [urgent, greedy[0], light[0], greedy[1], light[1], *greedy[2:]]


def test_a_full_queue_drops_from_the_caller_with_most_waiting():
    queue = RequestQueue(4)
    greedy = [push(queue, NORMAL, caller="greedy")[0] for _ in range(4)]
    assert [push(queue, NORMAL, caller="light")[1] for _ in range(2)] == [greedy[3], greedy[2]]
    newcomer, dropped = push(queue, NORMAL, caller="light")
    assert dropped is newcomer


@pytest.mark.parametrize("seed", range(10))
def test_the_queue_foresees_when_it_will_drop_a_newcomer(seed):
    rng = random.Random(seed)
    queue, endings = RequestQueue(rng.choice([1, 3, 8]), aging_s=rng.choice([0, 6])), set()
    for now in range(600):
        priority, caller = rng.choice(list(Priority)), rng.choice([None, "a", "a", "b"])
        if rng.random() < 0.1:
            push(queue, priority, now, caller=caller, exempt=True)
        foreseen = queue.would_drop(priority, now, caller)
        assert queue.may_be_full or not foreseen
        entry, dropped = push(queue, priority, now, caller=caller)
        assert foreseen == (dropped is entry)
        endings.add("room" if dropped is None else foreseen)
        if rng.random() < 0.7:
            queue.remove(queue.first(now), now)
    assert endings == {"room", True, False}


def test_finding_the_first_looks_at_no_more_entries_when_more_wait():
    def looks(waiting_count):
        queue, places = RequestQueue(10**6, aging_s=30), []
        for index in range(waiting_count):
            push(queue, Priority(index % 4), caller=str(index % 50))
        forks = [PriorityRequest(NORMAL, 10**6 + n, None, None) for n in range(waiting_count)]
        queue.requeue(forks, 0)
        queue.aged_class = lambda priority, waited_s: places.append(priority) or priority
        queue.first(1)
        return len(places)

    assert looks(10_000) == looks(100) > 0
