"""Conversations whose pages are evicted last."""

import pytest

from ropeway import InferenceEngine, Priority
from ropeway.engine.cache.retention import Retention
from tests.engine.test_engine import request
from tests.engine.test_kv_cache import cached_tokens
from tests.support.fake_executor import FakeExecutor
from tests.support.scheduler_rig import Rig, prompt


def flood(rig):
    for tag in range(100, 120):
        cached_tokens(rig, prompt(100, tag))


@pytest.mark.parametrize("model", [{}, {"windows": (20, None)}, {"slot_count": 6}])
def test_a_keyed_prompt_outlasts_ordinary_ones_until_its_time_is_up(model):
    rig = Rig(FakeExecutor(32, **model))
    cached_tokens(rig, prompt(110, 1), prompt_cache_key="k", prompt_cache_retention_s=60)
    cached_tokens(rig, prompt(110, 2))
    flood(rig)
    assert [cached_tokens(rig, prompt(110, tag)) for tag in (1, 2)] == [96, 0]
    rig.now += 60
    flood(rig)
    assert cached_tokens(rig, prompt(110, 1)) == 0


def test_retained_pages_block_no_admission_and_leave_room_for_ordinary_reuse():
    rig = Rig(FakeExecutor(32))
    for tag in range(20):
        cached_tokens(rig, prompt(64, tag), prompt_cache_key=str(tag))
    assert [cached_tokens(rig, prompt(40, tag)) for tag in (50, 51, 50)] == [0, 0, 32]
    rig.submit("whole pool", prompt(500, 99))
    assert "whole pool" in rig.tick()


def test_a_release_ends_only_its_own_key_under_its_own_salt():
    with InferenceEngine(FakeExecutor()) as engine:
        for key, salt, length in [("a", None, 80), ("b", None, 48), ("a", "salted", 16)]:
            engine.submit(request(prompt(length), prompt_cache_key=key, cache_salt=salt)).result()
        counts = [engine.kv_cache_pool.retained_pages]
        for key, salt in [("a", None), ("unknown", None), ("b", None), ("a", "salted")]:
            engine.release_prompt_cache(key, salt)
            counts.append(engine.kv_cache_pool.retained_pages)
        assert counts == [6, 4, 4, 1, 0]
        with engine.open_sequence() as sequence:
            sequence.submit(request(prompt(40, 1))).result()
            assert engine.kv_cache_pool.retained_pages == 2
        engine.submit(request()).result()  # the worker is past the sequence's callback
        assert engine.kv_cache_pool.retained_pages == 0


def test_the_oldest_leases_end_when_there_are_too_many():
    retention = Retention(max_size=9, on_change=lambda _: None)
    shared = bytes(32)
    tips = [bytes([tag]) * 32 for tag in range(1, 7)]
    for tip in tips:
        retention.keep("key", [shared, tip], 60)
    assert [retention.covers(key) for key in (shared, *tips)] == [True, False, False, *[True] * 4]
    retention.release("key")
    assert not any(map(retention.covers, (shared, *tips)))


def test_a_preempted_requests_pages_outlast_those_of_requests_that_ended_later():
    rig = Rig(FakeExecutor(page_count=10), max_in_flight=1)
    rig.submit("victim", prompt(64), 8)
    rig.tick()
    for tag in range(1, 5):
        rig.submit(f"urgent {tag}", prompt(64, tag), 2, priority=Priority.HIGH)
    assert [tick["victim"] for tick in rig.run() if "victim" in tick] == [1] * 7
    assert rig.scheduler.cache.stats().retained_pages == 0


def test_a_preempted_request_that_is_aborted_retains_nothing():
    rig = Rig(max_in_flight=1)
    victim = rig.submit("victim", prompt(64), 8)
    rig.tick()
    rig.submit("urgent", prompt(4, 1), 8, priority=Priority.HIGH)
    rig.tick()
    assert rig.scheduler.cache.stats().retained_pages == 4
    victim.abort()
    assert rig.scheduler.cache.stats().retained_pages == 0


def test_a_preempted_request_too_large_to_retain_still_outlasts_stale_pages():
    rig = Rig(FakeExecutor(page_count=20), max_in_flight=1)
    rig.submit("stale", prompt(48, 1), 1)
    rig.run()
    rig.submit("victim", prompt(256), 8)
    while rig.scheduler.cache.stats().used_pages < 17:
        rig.tick()
    rig.submit("urgent", prompt(40, 2), 2, priority=Priority.HIGH)
    assert max(tick["victim"] for tick in rig.run() if "victim" in tick) < 16
    assert rig.scheduler.stats.preemptions == 1


def test_a_preempted_request_keeps_no_lease_once_it_resumes():
    rig = Rig(max_in_flight=1)
    rig.submit("victim", prompt(64), 8)
    rig.tick()
    first_hash = next(iter(rig.scheduler.running.values())).page_hashes[0]
    rig.submit("urgent", prompt(4, 1), 2, priority=Priority.HIGH)
    rig.tick()
    assert rig.scheduler.cache.retention.covers(first_hash)
    while "victim" not in rig.tick():
        pass
    assert not rig.scheduler.cache.retention.covers(first_hash)
