"""The policy for loading and unloading, on a fake clock."""

import heapq
import itertools
import math
import random
from collections import Counter

import pytest

from ropeway.core.priority import Priority
from ropeway.serving.residency import Grant, Load, Residency, Unload

AGING_S, LONGEST_REQUEST_S, LONGEST_CHANGE_S = 2.0, 3.0, 0.5
MEMORY = 10


class World:
    """Models of several sizes, some of which fail, and requests that come until a set time."""

    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        self.sizes = {name: rng.randint(2, 9) for name in "abcd"} | {"huge": MEMORY + 1}
        self.most = rng.choice([1, 2, 3, None])
        self.policy = Residency(self.most, AGING_S)
        self.now, self.events, self.order = 0.0, [], itertools.count()
        self.in_memory, self.serving, self.running = set(), set(), Counter()
        self.arrivals, self.outcomes, self.seen = {}, {}, Counter()
        self.longest_wait_s = 0.0

    def after(self, most_s, action, *arguments):
        due_s = self.now + self.random.uniform(0, most_s)
        heapq.heappush(self.events, (due_s, next(self.order), action, arguments))

    def run(self):
        for _ in range(300):
            self.after(120, self.arrive)
        while self.events or self.policy.next_due_s < math.inf:
            if self.events and self.events[0][0] <= self.policy.next_due_s:
                self.now, _, action, arguments = heapq.heappop(self.events)
                action(*arguments)
            else:
                self.now = self.policy.next_due_s
            self.obey(self.policy.plan(self.now))

    def arrive(self):
        [name] = self.random.choices(list(self.sizes), [12, 6, 2, 1, 1])
        priority = self.random.choice(list(Priority))
        claim = self.policy.claim(name, priority, self.random.choice([0, 1, 30]), self.now)
        self.arrivals[claim] = self.now
        if self.random.random() < 0.1:
            self.after(2, self.give_up, claim)
        if self.random.random() < 0.05:
            self.policy.unload_when_idle(self.random.choice("abcd"))

    def settle(self, claim, outcome):
        assert claim not in self.outcomes
        self.outcomes[claim] = outcome
        self.seen[outcome] += 1
        self.longest_wait_s = max(self.longest_wait_s, self.now - self.arrivals[claim])

    def give_up(self, claim):
        if claim not in self.outcomes:
            self.settle(claim, "left")
            self.policy.release(claim, self.now)

    def obey(self, actions):
        for action in actions:
            match action:
                case Grant(claim):
                    assert claim.model in self.serving
                    self.settle(claim, "served")
                    self.running[claim.model] += 1
                    self.after(LONGEST_REQUEST_S, self.finish, claim)
                case Load(name):
                    assert name not in self.in_memory
                    assert action.is_alone == (not self.in_memory)
                    self.start_load(action)
                case Unload(name):
                    assert not self.running[name]
                    self.serving.remove(name)
                    self.after(LONGEST_CHANGE_S, self.end_unload, name)

    def start_load(self, order):
        name, policy = order.model, self.policy
        needed = sum(self.sizes[each] for each in {*self.in_memory, name})
        if name == "huge":
            self.after(LONGEST_CHANGE_S, self.fail, name)
        elif needed > MEMORY or not order.has_slot:
            self.seen["no room"] += 1
            self.after(LONGEST_CHANGE_S, policy.load_needs_room, name)
        else:
            self.in_memory.add(name)
            assert len(self.in_memory) <= (self.most or math.inf)
            is_flaky = self.random.random() < 0.1
            self.after(LONGEST_CHANGE_S, self.fail if is_flaky else self.end_load, name)

    def end_load(self, name):
        self.serving.add(name)
        self.obey(self.policy.loaded(name, self.now))

    def fail(self, name):
        self.in_memory.discard(name)
        for claim in self.policy.load_failed(name):
            assert claim.model == name
            self.settle(claim, "refused")
            self.policy.release(claim, self.now)

    def end_unload(self, name):
        self.in_memory.remove(name)
        self.policy.unloaded(name)

    def finish(self, claim):
        self.running[claim.model] -= 1
        self.policy.release(claim, self.now)


@pytest.mark.parametrize("seed", range(25))
def test_every_request_ends_once_and_soon_and_all_memory_comes_back(seed):
    world = World(seed)
    world.run()
    assert world.outcomes.keys() == world.arrivals.keys()
    assert (world.in_memory, world.policy.has_claims) == (set(), False)
    assert world.seen["served"] > 150
    assert world.seen["refused"]
    # Once nothing new can outrank it, each other model is loaded at most once before its own.
    swap_s = 3 * (LONGEST_REQUEST_S + 2 * LONGEST_CHANGE_S) + LONGEST_CHANGE_S
    assert world.longest_wait_s < Priority.CRITICAL * AGING_S + len(world.sizes) * swap_s


def claim(policy, name, now, priority=Priority.NORMAL, keep_alive_s=math.inf):
    return policy.claim(name, priority, keep_alive_s, now)


def running(policy, name, now, **options):
    made = claim(policy, name, now, **options)
    assert [action.model for action in policy.plan(now)] == [name]
    assert policy.loaded(name, now) == [Grant(made)]
    return made


def ask_for_room(policy, name, now):
    made = claim(policy, name, now)
    assert policy.plan(now) == [Load(name, has_slot=False, is_alone=False)]
    policy.load_needs_room(name)
    return made


def test_a_model_that_is_never_idle_gives_way_except_to_more_urgent_requests():
    policy = Residency(1, 30)
    first = running(policy, "a", 0)
    ask_for_room(policy, "b", 1)
    late, urgent = claim(policy, "a", 2), claim(policy, "a", 2, Priority.HIGH)
    too_late = claim(policy, "a", 32, Priority.HIGH)
    assert policy.plan(32) == [Grant(urgent)]
    policy.release(first, 33)
    assert policy.plan(33) == []
    policy.release(urgent, 34)
    assert policy.plan(34) == [Unload("a")]
    policy.unloaded("a")
    assert policy.plan(35) == [Load("b", has_slot=True, is_alone=True)]
    assert policy.waiting[1:] == [late, too_late]


def test_the_longest_idle_goes_first_and_a_failed_load_displaces_none():
    policy = Residency(2, 30)
    a, b = running(policy, "a", 0), running(policy, "b", 1)
    policy.release(b, 2)
    policy.release(a, 3)
    broken = claim(policy, "broken", 4)
    policy.plan(4)
    assert (policy.load_failed("broken"), policy.plan(4)) == ([broken], [])
    ask_for_room(policy, "c", 5)
    assert policy.plan(5) == [Unload("b")]


def test_a_swap_is_called_off_when_its_client_leaves():
    policy = Residency(1, 30)
    running(policy, "a", 0)
    leaving, held = ask_for_room(policy, "b", 1), claim(policy, "a", 2)
    assert policy.plan(2) == []
    policy.release(leaving, 3)
    assert policy.plan(3) == [Grant(held)]


def test_idle_time_counts_from_the_last_answer():
    policy = Residency(None, 30)
    only = running(policy, "a", 0, keep_alive_s=10)
    assert (policy.plan(50), policy.expires_in_s("a", 50)) == ([], 10)
    policy.release(only, 50)
    assert (policy.plan(59), policy.expires_in_s("a", 59), policy.next_due_s) == ([], 1, 60)
    assert policy.plan(60) == [Unload("a")]


def test_a_keep_alive_that_was_asked_for_holds_until_the_unload():
    policy = Residency(None, AGING_S)

    def use(keep_alive_s, is_default):
        claim = policy.claim("a", Priority.NORMAL, keep_alive_s, 0, is_default=is_default)
        if policy.plan(0) != [Grant(claim)]:
            policy.loaded("a", 0)
        policy.release(claim, 0)
        return policy.next_due_s

    assert [use(300, True), use(900, False), use(300, True)] == [300, 900, 900]
    assert policy.plan(900) == [Unload("a")]
    policy.unloaded("a")
    assert use(300, True) == 300
