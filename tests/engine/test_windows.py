"""Cache groups with sliding windows, through the scheduler."""

from tests.engine.test_kv_cache import cached_tokens
from tests.support.fake_executor import FakeExecutor, run_alone
from tests.support.scheduler_rig import Rig, prompt


def test_pages_that_leave_the_window_are_given_back():
    rig = Rig(FakeExecutor(windows=(20, 20, None)))
    handle = rig.submit("a", prompt(100), 300)
    while rig.tick():
        known = 100 + rig.scheduler.stats.generated_tokens
        assert rig.used_pages <= -(-known // 16) + 2 * 3
    assert handle.result(0).token_ids == run_alone(prompt(100), 300)


def test_more_runs_at_once_than_would_fit_without_the_window():
    rig = Rig(FakeExecutor(page_count=24, windows=(20,)))
    handles = [rig.submit(tag, prompt(20, tag), 300) for tag in range(8)]
    rig.run()
    assert rig.scheduler.stats.preemptions == 0
    assert handles[7].result(0).token_ids == run_alone(prompt(20, 7), 300)


def test_any_prefix_is_reused_and_only_its_window_is_taken():
    rig = Rig(FakeExecutor(windows=(20, None)), prefill_token_budget=1)
    cached_tokens(rig, prompt(200))
    assert cached_tokens(rig, prompt(70) + prompt(9, 1)) == 64
    rig.submit("b", prompt(200))
    rig.tick()
    assert rig.used_pages == 13 + 3


def test_a_prefix_whose_window_was_evicted_is_not_reused_but_a_longer_one_is():
    def after_eviction(tokens):
        rig = Rig(FakeExecutor(page_count=16, windows=(20, None)))
        cached_tokens(rig, prompt(200))
        cached_tokens(rig, prompt(100, 1))
        assert 0 < rig.scheduler.cache.stats().evicted_pages <= 8
        return cached_tokens(rig, tokens)

    assert after_eviction(prompt(70) + prompt(9, 1)) == 0
    assert after_eviction(prompt(200)) == 192


def test_a_full_window_needs_no_room_to_grow():
    rig = Rig(FakeExecutor(page_count=8, windows=(20,)))
    rig.submit("running", prompt(40, 1), 80)
    rig.tick()
    rig.submit("new", prompt(40, 2), 80)
    assert set(rig.tick()) == {"running", "new"}
    rig.run()
    assert rig.scheduler.stats.preemptions == 0
