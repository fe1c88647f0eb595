"""State slots and their snapshots, through the scheduler."""

import pytest

from ropeway import Constraint, ExecutionError, InferenceEngine, Priority
from tests.engine.test_engine import request
from tests.engine.test_kv_cache import cached_tokens
from tests.support.fake_executor import RAISES, FakeExecutor, run_alone
from tests.support.scheduler_rig import Rig, prompt

with_and_without_pages = pytest.mark.parametrize("windows", [(None,), ()])


def hybrid(slot_count=24, windows=(None,), **settings):
    return Rig(FakeExecutor(256, windows=windows, slot_count=slot_count), **settings)


def computed(rig):
    segments = []
    rig.executor.before_step = lambda batch: segments.extend(batch.segments)
    rig.run()
    return sum(len(segment.token_ids) for segment in segments)


def test_a_request_waits_for_a_slot_unless_it_may_take_one():
    rig = hybrid(slot_count=2)
    handles = [rig.submit(name, prompt(5, tag), 40) for tag, name in enumerate("abc")]
    assert set(rig.tick()) == {"a", "b"}
    rig.submit("urgent", prompt(5), priority=Priority.HIGH)
    assert set(rig.tick()) == {"a", "urgent"}
    rig.run()
    assert handles[1].result(0).token_ids == run_alone(prompt(5, 1), 40)


@with_and_without_pages
def test_the_next_turn_resumes_from_the_reply_or_if_that_is_rewritten_from_the_prompt(windows):
    rig = hybrid(windows=windows)
    first = rig.submit("first", prompt(130), 100)
    rig.run()
    assert rig.scheduler.cache.stats().snapshots == 2
    reply = first.result(0).token_ids
    assert cached_tokens(rig, prompt(130) + reply + prompt(20, 1)) == 224
    assert cached_tokens(rig, prompt(123) + reply + prompt(20, 1)) == 112


def test_another_question_about_a_document_resumes_near_its_end():
    rig = hybrid()
    questions = [prompt(1000) + prompt(50, tag) for tag in (1, 2, 3)]
    assert [cached_tokens(rig, tokens) for tokens in questions] == [0, 784, 992]


@with_and_without_pages
@pytest.mark.parametrize("budget", [0, 40])
def test_a_burst_computes_its_shared_prefix_once(windows, budget):
    rig = hybrid(windows=windows, prefill_token_budget=budget)
    for tag in range(5):
        rig.submit(tag, prompt(160) + prompt(50, tag + 1), 1)
    assert computed(rig) == 160 + 5 * 50


@with_and_without_pages
@pytest.mark.parametrize("prefix_cache", [True, False])
def test_choices_share_the_prompt(windows, prefix_cache):
    rig = hybrid(windows=windows, prefix_cache=prefix_cache)
    handle = rig.submit("a", prompt(110), 5, n=4)
    assert computed(rig) == 110 + 3 * 14 + 4 * 4
    expected = [run_alone(prompt(110), 5, choice=index) for index in range(4)]
    assert [choice.token_ids for choice in handle.result(0).choices] == expected


def test_a_preempted_request_and_a_retried_prefill_lose_less_than_a_page():
    rig = hybrid(max_in_flight=1, prefill_token_budget=40)
    aborted = rig.submit("a", prompt(200))
    assert [rig.tick() for _ in range(2)] == [{"a": 32}] * 2
    aborted.abort()
    assert cached_tokens(rig, prompt(200)) == 64
    victim = rig.submit("victim", prompt(10, 1), 60)
    for _ in range(41):
        rig.tick()
    rig.submit("urgent", prompt(3), 1, priority=Priority.HIGH)
    assert [rig.tick(), rig.tick()] == [{"urgent": 3}, {"victim": 51 - 48}]
    rig.run()
    assert victim.result(0).token_ids == run_alone(prompt(10, 1), 60)


def test_snapshots_give_way_to_requests_and_the_last_slot_is_resumed_in_place():
    rig = hybrid(slot_count=2)
    cached_tokens(rig, prompt(60))
    rig.submit("other", prompt(5, 1), 8)
    assert cached_tokens(rig, prompt(60)) == 48
    assert cached_tokens(hybrid(slot_count=1), prompt(60)) == 0


def test_after_a_failed_step_only_the_request_that_fails_again_fails():
    rig = hybrid()
    stream = rig.submit("stream", prompt(40), 30)
    for _ in range(15):
        rig.tick()
    bad = rig.submit("bad", [5, RAISES, 6])
    assert rig.tick() == {"stream": 1, "bad": 3}
    assert rig.tick() == {"stream": 54 - 48, "bad": 3}
    assert isinstance(bad.future.exception(0), ExecutionError)
    rig.run()
    assert stream.result(0).token_ids == run_alone(prompt(40), 30)


def test_requests_finish_even_if_every_shared_step_fails():
    rig = hybrid(slot_count=2, prefill_token_budget=8)
    rig.executor.before_step = lambda batch: 1 / (len(batch.segments) == 1)
    handles = [rig.submit(tag, prompt(12, tag), 6) for tag in range(2)]
    rig.run()
    assert [handle.result(0).token_ids for handle in handles] == [
        run_alone(prompt(12, tag), 6) for tag in range(2)
    ]


def test_forced_tokens_cost_no_tick_each():
    rig = hybrid()
    form = Constraint(regex="[0-9]-FORCED-AND-MORE-FORCED-[A-F]")
    handle = rig.submit("a", prompt(10), 60, constraint=form, ignore_eos=False)
    assert len(rig.run()) < len(handle.result(0).token_ids) / 3


def test_a_model_without_attention_has_no_pool():
    with InferenceEngine(FakeExecutor(windows=(), slot_count=3)) as engine:
        assert engine.submit(request(prompt(50))).result().token_ids == run_alone(prompt(50), 4)
        assert (engine.kv_cache_pool, engine.kv_free_pages, engine.kv_free_slots) == (None,) * 3
