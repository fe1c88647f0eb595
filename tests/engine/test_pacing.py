"""The automatic prefill budget, against simulated machines."""

import random
from statistics import median

import pytest

from tests.support.fake_executor import FakeExecutor
from tests.support.scheduler_rig import Rig, prompt


class Machine:
    """Its attention costs more than the executor declares, and its ticks vary by 10%."""

    def __init__(self, fixed_ms, token_ms):
        self.fixed_ms, self.token_ms = fixed_ms, token_ms
        self.rng = random.Random(0)

    def __call__(self, batch):
        units = sum(
            len(segment.token_ids)
            * (1 + (segment.start_position + len(segment.token_ids) / 2) / 1500)
            for segment in batch.segments
        )
        return (self.fixed_ms + self.token_ms * units) * self.rng.uniform(0.9, 1.1) / 1000


def tick_times_ms(rig, until):
    times = []
    while not until.future.done():
        start = rig.now
        rig.tick()
        times.append((rig.now - start) * 1000)
    return times


def rig_with_streams(machine, stream_count):
    rig = Rig(FakeExecutor(page_count=600), step_s=machine, max_in_flight=64)
    for tag in range(stream_count):
        rig.submit(tag, prompt(2, tag), 900)
    rig.tick()
    return rig


@pytest.mark.parametrize(("fixed_ms", "token_ms"), [(5, 0.4), (15, 1), (70, 4)])
@pytest.mark.parametrize("stream_count", [1, 15])
def test_streams_never_pause_long_while_a_long_prompt_joins(fixed_ms, token_ms, stream_count):
    rig = rig_with_streams(Machine(fixed_ms, token_ms), stream_count)
    times = tick_times_ms(rig, until=rig.submit("long", prompt(2048, 99), 1))
    assert max(times) < 300
    assert sum(times) / len(times) > 140, "chunks are no smaller than they need be"


def rig_that_has_learned(machine, stream_count):
    rig = rig_with_streams(machine, stream_count)
    for tag in (96, 97):
        for _ in range(5):
            rig.tick()
        tick_times_ms(rig, until=rig.submit(tag, prompt(400, tag), 1))
    return rig


@pytest.mark.parametrize(("fixed_ms", "token_ms"), [(5, 0.4), (15, 1), (40, 1)])
@pytest.mark.parametrize("stream_count", [1, 15, 40])
def test_a_short_prompt_adds_about_80_ms_to_a_tick(fixed_ms, token_ms, stream_count):
    rig = rig_that_has_learned(Machine(fixed_ms, token_ms), stream_count)
    times = tick_times_ms(rig, until=rig.submit("short", prompt(500, 99), 1))
    assert 65 < max(times) - (fixed_ms + stream_count * token_ms) < 115


def test_a_crowd_of_prompts_gets_longer_ticks():
    rig = rig_that_has_learned(Machine(15, 1), 4)
    crowd = [rig.submit(tag, prompt(128, tag), 1) for tag in range(50, 90)]
    assert 150 < median(tick_times_ms(rig, until=crowd[10])) < 200


def test_prompts_get_a_third_of_a_tick_that_decoding_alone_would_fill():
    rig = rig_that_has_learned(Machine(300, 2), 50)
    rig.submit("late", prompt(500, 99), 1)
    assert 70 <= rig.tick()["late"] <= 120  # Half of 400 ms, less what noise hides.


def test_a_stalled_decode_lengthens_no_later_tick():
    rig = rig_that_has_learned(machine := Machine(15, 1), 4)
    machine.fixed_ms = 3000
    rig.tick()
    machine.fixed_ms = 15
    assert max(tick_times_ms(rig, until=rig.submit("short", prompt(500, 99), 1))) < 130


def test_a_long_prompt_among_streams_takes_little_longer_than_alone():
    def first_token_ms(stream_count):
        rig = rig_with_streams(Machine(15, 1), stream_count)
        return sum(tick_times_ms(rig, until=rig.submit("long", prompt(2048, 99), 1)))

    assert first_token_ms(15) < 1.3 * first_token_ms(0)


def test_chunks_are_large_with_no_stream_and_shrink_deep_in_the_context():
    rig = Rig(FakeExecutor(page_count=600), step_s=Machine(15, 0.7))
    rig.submit("long", prompt(7000), 1)
    chunks = [tick["long"] for tick in rig.run()]
    assert max(chunks) == 512
    assert chunks[-2] < 256


def test_the_budget_follows_a_machine_that_slows_down():
    rig = rig_with_streams(machine := Machine(15, 0.5), 4)
    tick_times_ms(rig, until=rig.submit("before", prompt(1000, 98), 1))
    machine.token_ms *= 4
    times = tick_times_ms(rig, until=rig.submit("after", prompt(1000, 99), 1))
    assert max(times[1:]) < 300


def test_prompts_move_even_if_decoding_alone_overruns_the_tick():
    rig = rig_with_streams(Machine(900, 50), 4)
    rig.submit("late", prompt(100, 99), 1)
    assert all(rig.tick()["late"] >= 8 for _ in range(5))


@pytest.mark.parametrize(("sparsity", "token_count"), [(4, 32), (8, 64), (32, 64)])
def test_a_slow_mixture_gets_chunks_worth_reading_its_experts_for(sparsity, token_count):
    executor = FakeExecutor(page_count=600)
    executor.expert_sparsity = sparsity
    rig = Rig(executor, step_s=Machine(150, 20))
    rig.submit("stream", prompt(2), 900)
    rig.tick()
    rig.submit("late", prompt(500, 99), 1)
    assert [rig.tick()["late"] for _ in range(3)] == [token_count] * 3
