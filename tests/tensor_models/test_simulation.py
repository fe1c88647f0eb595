"""Seeded chaos against the real sequence scheduler.

The fake model's state is the number of the last request that it served. A client knows which
request that must be, so any state that crosses, goes stale or is lost shows at once.
"""

import random
from collections import Counter
from itertools import count

import pytest

from ropeway import ExecutionError, InvalidRequestError
from ropeway.tensor_models.request import Response
from tests.support.sequence_rig import CONTROLS, STATE, row, seen, sequence_rig

STRATEGIES = [
    "direct {}",
    "direct { max_queue_delay_microseconds: 30000 minimum_slot_utilization: 0.6 }",
    "oldest { max_candidate_sequences: 4 preferred_batch_size: 2 max_queue_delay_microseconds: 9 }",
]


class Simulation:
    def __init__(self, seed, strategy, implicit, iterative, parks=False):
        self.random = random.Random(seed)
        self.implicit, self.iterative = implicit, iterative
        self.direct = strategy.startswith("direct")
        self.instances = self.random.randint(1, 3)
        settings = [strategy, CONTROLS, STATE * implicit, "iterative_sequence: true" * iterative]
        self.rig = sequence_rig(
            " ".join(settings), slots=3, instances=self.instances, max_backlog=3
        )
        self.scheduler = self.rig.scheduler
        self.parks = parks
        if parks:
            self.scheduler.park_when_idle()
        self.numbers = count(1)
        self.open = {}
        self.running = {}
        self.down = set()
        self.holds = []
        self.in_process = [{} for _ in range(self.instances)]
        self.expected_state = {}
        self.last_run = Counter()
        self.place = {}
        self.events = Counter()

    def run(self, ticks):
        actions = [
            self.send,
            self.finish,
            self.cancel,
            self.crash,
            self.restart,
            self.hold,
            self.wait,
        ]
        for action in self.random.choices(actions, [40, 35, 4, 1, 4, 2, 10], k=ticks):
            action()
            self.plan()
        while self.holds:
            self.scheduler.sequences.release(self.holds.pop(), self.rig.now)
        for _ in range(10_000):
            self.restart()
            self.finish()
            self.plan()
            if not self.running and not self.down:
                if (deadline := self.scheduler.next_deadline()) == float("inf"):
                    break
                self.rig.now = max(self.rig.now, deadline)
        assert not self.open
        assert (self.scheduler.slots.in_use, len(self.scheduler.backlog)) == (0, 0)
        assert not self.scheduler.sequences.live
        assert self.parks or not any(self.in_process), "the model was not told of a sequence's end"

    def send(self):
        chance = self.random.random
        flags = "S" * (self.iterative or chance() < 0.25) + "E" * (chance() < 0.2)
        sequence_id = self.random.randint(1, 16)
        was_parked = sequence_id in self.rig.parked
        self.events["resumed"] += was_parked
        try:
            request = self.rig.send(
                sequence_id,
                flags,
                [next(self.numbers)] * self.random.choice([1, 1, 1, 2]),
                priority=self.random.randint(0, 4),
                timeout_us=self.random.choice([0, 0, 200_000]),
            )
        except InvalidRequestError:
            assert "S" not in flags
            assert not was_parked
        else:
            self.open[request] = None

    def cancel(self):
        if self.open:
            self.rig.cancel(self.random.choice(list(self.open)))

    def hold(self):
        if self.holds:
            sequence_id = self.holds.pop()
            self.rig.unpark(sequence_id)
            self.scheduler.sequences.abandon(sequence_id)
            self.scheduler.sequences.release(sequence_id, self.rig.now)
        else:
            self.holds.append(self.random.randint(1, 16))
            self.scheduler.sequences.hold(self.holds[0])

    def wait(self):
        self.rig.now += self.random.expovariate(5)

    def crash(self):
        instance = self.random.randrange(self.instances)
        if batch := self.running.pop(instance, None):
            self.rig.commit(batch, error=ExecutionError())
            for request in batch.requests:
                if request.rows:
                    del self.open[request]
        self.scheduler.instance_lost(instance, ExecutionError(), self.rig.now)
        self.in_process[instance].clear()
        self.down.add(instance)
        self.events["crash"] += 1

    def restart(self):
        if self.down:
            self.scheduler.instance_restarted(self.down.pop())

    def plan(self):
        batches = self.rig.plan()
        for request, error in self.rig.failed.items():
            del self.open[request]
            self.events[type(error).__name__] += 1
        for instance, sequence_id, reason in self.rig.ended:
            self.in_process[instance].pop(sequence_id, None)
            self.events[reason] += 1
        self.rig.failed, self.rig.ended = {}, []
        for batch in batches:
            assert batch.instance not in self.running.keys() | self.down
            assert len({len(seen(request, "X")) for request in batch.requests}) == 1
            self.running[batch.instance] = batch
            for position, request in enumerate(batch.requests):
                self.begin(request, batch.instance, position)
        self.audit_slots()

    def begin(self, request, instance, position):
        (sequence_id,), number = seen(request, "ID"), seen(request, "X")[0]
        if not seen(request, "READY")[0]:
            assert (sequence_id, number) == (0, 0)
            assert not self.implicit or seen(request, "OLD") == [0]
            return
        assert sequence_id == request.sequence_id
        assert number >= self.last_run[sequence_id], "out of order"
        self.last_run[sequence_id] = number
        place = instance, position if self.direct else None
        if seen(request, "START")[0]:
            self.place[sequence_id] = place
            self.expected_state[sequence_id] = self.in_process[instance][sequence_id] = 0
        assert self.parks or self.place[sequence_id] == place
        state = seen(request, "OLD")[0] if self.implicit else self.in_process[instance][sequence_id]
        assert state == self.expected_state[sequence_id]
        self.events["continued"] += state != 0

    def finish(self):
        if not self.running:
            return
        batch = self.running.pop(self.random.choice(list(self.running)))
        memory, rescheduled = self.in_process[batch.instance], set()
        for request in (request for request in batch.requests if request.rows):
            state, fails = next(self.numbers), self.random.random() < 0.1
            response = Response({"NEW": row(state)}, ExecutionError() if fails else None)
            self.scheduler.record(request, response)
            if not fails:
                self.expected_state[request.sequence_id] = memory[request.sequence_id] = state
            if self.iterative and not fails and self.random.random() < 0.7:
                rescheduled.add(request)
                continue
            del self.open[request]
            if request.end or self.iterative:
                memory.pop(request.sequence_id, None)
        self.scheduler.commit(batch, rescheduled, self.rig.now)

    def audit_slots(self):
        scheduler = self.scheduler
        held = [
            s.slot * self.instances + s.instance for s in scheduler.sequences.live if s.slot >= 0
        ]
        assert sorted(held + scheduler.slots._freed) == list(range(scheduler.slots._first_fresh))
        assert len(held) == scheduler.slots.in_use <= scheduler.slots.count
        assert not scheduler.backlog or len(held) == scheduler.slots.count
        if self.parks:
            assert all(s.queue or s.running for s in scheduler.sequences.live if s.slot >= 0)
        else:
            assert len(scheduler.backlog) <= 3


@pytest.mark.parametrize("iterative", [False, True])
@pytest.mark.parametrize("implicit", [False, True])
@pytest.mark.parametrize("strategy", STRATEGIES, ids=["direct", "gathering", "oldest"])
def test_no_state_crosses_and_no_slot_is_lost_or_freed_twice(strategy, implicit, iterative):
    events = Counter()
    for seed in range(12):
        simulation = Simulation(seed, strategy, implicit, iterative)
        simulation.run(ticks=1500)
        events += simulation.events
    faults = {"crash", "cancelled", "BackpressureError", "AdmissionTimeoutError", "continued"}
    assert events.keys() >= faults | (set() if iterative else {"expired"})


@pytest.mark.parametrize("strategy", STRATEGIES, ids=["direct", "gathering", "oldest"])
def test_a_parked_sequence_holds_no_slot_and_comes_back_with_its_own_state(strategy):
    events = Counter()
    for seed in range(8):
        simulation = Simulation(seed, strategy, implicit=True, iterative=False, parks=True)
        simulation.run(ticks=1500)
        events += simulation.events
    assert events.keys() >= {"crash", "cancelled", "continued", "resumed"}
    assert events.keys().isdisjoint({"expired", "BackpressureError"})
