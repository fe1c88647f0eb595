"""Paging and prefix reuse, through the scheduler."""

import random

import pytest

from ropeway import ContextLengthError
from ropeway.engine.cache.page_pool import PagePool
from tests.support.fake_executor import FakeExecutor, run_alone
from tests.support.scheduler_rig import Rig, prompt


def cached_tokens(rig, tokens, **fields):
    handle = rig.submit("a", tokens, 4, **fields)
    rig.run()
    assert handle.result(0).token_ids == run_alone(tokens, 4)
    return handle.result(0).usage.cached_tokens


def test_touched_pages_are_reused_before_fresh_ones_and_cached_ones_last_tail_first():
    pool = PagePool(4)
    head, tail, unfinished = pool.take(), pool.take(), pool.take()
    pool.publish(head, b"head")
    pool.publish(tail, b"tail")
    pool.release([head, tail, unfinished])
    assert [pool.take() for _ in range(3)] == [unfinished, 3, tail]
    assert (pool.find(b"head"), pool.find(b"tail")) == (head, None)


def test_full_pages_are_reused_but_the_last_token_is_always_computed():
    rig = Rig()
    assert [cached_tokens(rig, prompt(length)) for length in (50, 50, 48, 16)] == [0, 48, 32, 0]
    stats = rig.scheduler.cache.stats()
    assert (stats.prefix_query_tokens, stats.prefix_hit_tokens, stats.usage) == (164, 80, 0)


def test_a_later_turn_reuses_the_generated_answer():
    rig = Rig()
    first = rig.submit("first", prompt(10), 30)
    rig.run()
    assert cached_tokens(rig, prompt(10) + first.result(0).token_ids + [7, 7]) == 32


def test_no_hit_after_another_start_under_another_salt_or_when_turned_off():
    rig = Rig()
    assert cached_tokens(rig, prompt(16, 1) + prompt(40)) == 0
    assert cached_tokens(rig, prompt(16, 2) + prompt(40)) == 0
    salts = ["a", "b", None, "a"]
    assert [cached_tokens(rig, prompt(40), cache_salt=salt) for salt in salts] == [0, 0, 0, 32]
    rig = Rig(prefix_cache=False)
    assert [cached_tokens(rig, prompt(40)) for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("budget", [0, 40])
def test_a_burst_computes_its_shared_prefix_once(budget):
    rig = Rig(prefill_token_budget=budget)
    for tag in range(5):
        rig.submit(tag, prompt(160) + prompt(3, tag), 1)
    assert sum(sum(tick.values()) for tick in rig.run()) == 160 + 5 * 3


def test_a_retry_reuses_an_aborted_prefill():
    rig = Rig(prefill_token_budget=32)
    handle = rig.submit("a", prompt(100))
    rig.tick()
    rig.tick()
    handle.abort()
    assert cached_tokens(rig, prompt(100)) == 64


def test_no_page_leaks():
    rig, rng = Rig(FakeExecutor(page_count=32)), random.Random(0)
    for tag in range(200):
        handle = rig.submit(tag, prompt(rng.randint(1, 90), tag % 7), 20, stop_token_ids=[9, 10])
        for _ in range(rng.randrange(6)):
            rig.tick()
        if rng.random() < 0.4:
            handle.abort()
    rig.run()
    assert cached_tokens(rig, prompt(500, 99)) == 0


def test_two_requests_that_outgrow_the_pool_do_not_livelock():
    rig = Rig(FakeExecutor(page_count=32), prefill_token_budget=32, prefix_cache=False)
    handles = [rig.submit(tag, prompt(180, tag), 250) for tag in range(2)]
    with pytest.raises(ContextLengthError):
        rig.submit("too long", prompt(600))
    rig.run()
    assert [len(handle.result(0).token_ids) for handle in handles] == [250, 250]
    assert rig.scheduler.stats.preemptions == 1


def test_a_full_pool_fails_nobody():
    rig = Rig(FakeExecutor(page_count=32))
    handles = [rig.submit(tag, prompt(20, tag), 300) for tag in range(4)]
    rig.run()
    for tag, handle in enumerate(handles):
        assert handle.result(0).token_ids == run_alone(prompt(20, tag), 300)
    assert 0 < rig.scheduler.stats.preemptions <= 6
