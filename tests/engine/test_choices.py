"""Several choices for one prompt, and prompt logprobs that stay with the pages."""

import pytest

from ropeway import RequestAbortedError
from tests.support.fake_executor import FakeExecutor, predict, run_alone
from tests.support.scheduler_rig import Rig, prompt


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_choices_share_the_prompt_and_have_their_own_noise(prefix_cache):
    rig = Rig(prefix_cache=prefix_cache)
    handle = rig.submit("a", prompt(100), 5, n=4)
    computed, most_pages = [], 0
    rig.executor.before_step = lambda batch: computed.extend(
        token for segment in batch.segments for token in segment.token_ids
    )
    while rig.tick():
        most_pages = max(most_pages, rig.used_pages)
    result, chunks = handle.result(0), list(handle)
    expected = [run_alone(prompt(100), 5, choice=index) for index in range(4)]
    assert [choice.token_ids for choice in result.choices] == expected
    assert len({tuple(token_ids) for token_ids in expected}) == 4
    for choice in result.choices:
        own = [chunk for chunk in chunks if chunk.index == choice.index]
        assert "".join(chunk.text for chunk in own) == choice.text
        assert [chunk.finish_reason for chunk in own] == [None] * 4 + ["length"]
    assert (result.usage.total_tokens, result.usage.cached_tokens) == (120, 0)
    assert (len(computed), most_pages) == (100 + 3 * 4 + 4 * 4, 6 + 4)
    assert rig.scheduler.cache.stats().cached_pages == (6 if prefix_cache else 0)


def test_more_choices_than_fit_take_turns():
    rig = Rig(FakeExecutor(page_count=4), max_in_flight=3)
    handle = rig.submit("a", prompt(20), 40, n=9)
    rig.run()
    expected = [run_alone(prompt(20), 40, choice=index) for index in range(9)]
    assert [choice.token_ids for choice in handle.result(0).choices] == expected


def test_an_abort_ends_running_and_waiting_choices():
    rig = Rig(max_in_flight=2)
    handle = rig.submit("a", prompt(20), 40, n=5)
    for _ in range(3):
        rig.tick()
    handle.abort()
    assert isinstance(handle.future.exception(0), RequestAbortedError)
    assert (rig.used_pages, len(rig.scheduler.queue), rig.tick()) == (0, 0, {})


def score(rig, tokens, top_count=1):
    handle = rig.submit("a", tokens, 0, prompt_logprobs=top_count)
    rig.run()
    first, *scores = handle.result(0).prompt_logprobs
    assert first is None
    assert [(each.token_id, each.logprob, len(each.top)) for each in scores] == [
        (token, predict(tokens[:index], token)[1], top_count)
        for index, token in enumerate(tokens[1:], 1)
    ]
    for each in scores:
        each.logprob = None  # a caller's changes must not reach the cache
    return handle.result(0).usage.cached_tokens


def test_a_shared_context_is_scored_once():
    rig = Rig()
    assert [score(rig, [*prompt(50), ending, 9]) for ending in (5, 6, 7)] == [0, 48, 48]


def test_the_score_across_a_page_boundary_is_of_the_right_token():
    rig = Rig()
    assert [score(rig, [*prompt(48), ending, 9]) for ending in (5, 6, 5, 6)] == [0, 32, 48, 48]


def test_pages_without_enough_scores_are_computed_again():
    rig = Rig()
    rig.submit("unscored", prompt(50))
    rig.run()
    assert [score(rig, prompt(50), top_count) for top_count in (1, 0, 3, 2)] == [0, 48, 0, 48]
