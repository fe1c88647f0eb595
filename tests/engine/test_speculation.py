"""How much is guessed, on a fake clock. The simulation checks that answers never change."""

from dataclasses import replace

import pytest

from ropeway import GenerationRequest, InferenceEngine, ModelLoadError
from ropeway.engine.speculation.costs import RowCosts
from ropeway.engine.speculation.ngram import NgramProposer
from tests.support.fake_executor import FakeExecutor, ScriptedExecutor, run_alone
from tests.support.scheduler_rig import Rig, prompt
from tests.support.tokenizers import sentencepiece_tokenizer


def machine(free_rows):
    """A step takes 16 ms up to so many rows, and beyond that grows with them."""
    return lambda batch: 0.016 * max(1, sum(len(s.token_ids) for s in batch.segments) / free_rows)


def speedup(make_executor, stream_count, free_rows, **speculation):
    times_s = []
    for options in ({}, speculation):
        rig = Rig(make_executor(), step_s=machine(free_rows), **options)
        for name in range(stream_count):
            rig.submit(name, prompt(100), 100, seed=name)
        while not rig.scheduler.stats.generated_tokens >= stream_count:
            rig.tick()
        started_s = rig.now
        rig.run()
        times_s.append(rig.now - started_s)
    return times_s[0] / times_s[1]


def quoter():
    return ScriptedExecutor(prompt(100), page_count=256)


def babbler():
    return FakeExecutor(page_count=256)


def test_lookup_continues_the_longest_match_and_of_those_the_latest():
    assert NgramProposer().propose([1, 2, 3, 4, 9, 2, 5, 1, 2], 3)[0] == [3, 4, 9]
    assert NgramProposer().propose([2, 3, 2, 4, 2], 1)[0] == [4]
    assert NgramProposer().propose([1, 2, 3], 3)[0] == []


@pytest.mark.parametrize("free_rows", [1, 4, 16])
def test_row_costs_are_learned_while_the_machine_drifts(free_rows):
    costs = RowCosts()
    for tick in range(600):
        rows = [1, 2, 8, 4, 16, 1, 32][tick % 7]
        costs.observe(rows, max(1, rows / free_rows) * (1 + tick / 300))
    for rows in (2, 4, 8, 16, 32):
        assert costs.relative(rows) == pytest.approx(max(1, rows / free_rows), rel=0.1)


def test_quoting_is_several_times_faster():
    assert speedup(quoter, 1, 8, speculate=True) > 4


@pytest.mark.parametrize("make_executor", [quoter, babbler])
@pytest.mark.parametrize("stream_count", [1, 4, 16])
def test_lookup_costs_little_at_any_load(make_executor, stream_count):
    assert speedup(make_executor, stream_count, 6, speculate=True) > 0.95


def test_a_draft_model_is_used_as_far_as_it_is_right():
    assert speedup(babbler, 1, 8, draft=babbler()) > 2
    assert speedup(babbler, 1, 8, draft=ScriptedExecutor([99], page_count=256)) > 0.95


@pytest.mark.parametrize("stream_count", [2, 4, 16])
def test_a_draft_model_reads_no_prompt_for_answers_too_short_to_repay_it(stream_count):
    times_s = []
    for draft in (None, babbler()):
        costs = {"step_s": machine(4), "draft_step_s": lambda batch: machine(4)(batch) / 6}
        rig = Rig(babbler(), draft=draft, prefill_token_budget=0, **costs)
        for name in range(stream_count):
            rig.submit(name, prompt(60, name), 18 + name % 14)
        rig.tick()
        started_s = rig.now
        rig.run()
        times_s.append(rig.now - started_s)
    assert times_s[0] / times_s[1] > 0.97


def test_a_draft_model_reads_a_prefix_once_and_gives_its_pages_back():
    draft, read_counts = FakeExecutor(page_count=12), []
    draft.before_step = lambda batch: read_counts.extend(len(s.token_ids) for s in batch.segments)
    rig = Rig(FakeExecutor(windows=(9, None)), draft=draft)
    most_read = []
    for tag in (0, 0, 1, 2):
        read_counts.clear()
        rig.submit("a", prompt(100, tag), 60, seed=len(most_read))
        rig.run()
        most_read.append(max(read_counts) > 96)
    assert most_read == [True, False, True, True]


def test_a_recurrent_model_is_refused_as_a_draft_but_is_guessed_for():
    with pytest.raises(ModelLoadError, match="can't be a draft model"):
        InferenceEngine(FakeExecutor(), speculate=FakeExecutor(slot_count=2))
    with InferenceEngine(ScriptedExecutor(prompt(40), slot_count=2)) as engine:
        result = engine.submit(GenerationRequest(prompt_token_ids=prompt(40))).result()
        assert result.token_ids[:40] == prompt(40)
        assert engine.stats.accepted_tokens > 10


def test_a_draft_model_that_fails_harms_no_request():
    draft = FakeExecutor()
    draft.before_step = lambda batch: 1 / 0
    rig = Rig(draft=draft)
    handle = rig.submit("a", prompt(10), 20)
    rig.run()
    assert handle.result(0).token_ids == run_alone(prompt(10), 20)


def test_a_draft_model_with_another_vocabulary_is_refused_by_name():
    draft = FakeExecutor(tokenizer=sentencepiece_tokenizer())
    draft.model = replace(draft.model, name="stranger")
    with pytest.raises(ModelLoadError, match="stranger can't draft for fake"):
        InferenceEngine(FakeExecutor(), speculate=draft)


@pytest.mark.parametrize(
    ("flags", "limit", "drafts"),
    [([False], 2, False), ([True, True], 1, False), ([True, False], 1, True)],
)
def test_only_speculative_requests_within_the_limit_are_guessed_for(flags, limit, drafts):
    rig = Rig(
        quoter(),
        speculate=True,
        max_speculative_concurrency=limit,
        prefix_cache=False,
        prefill_token_budget=0,
    )
    for name, flag in enumerate(flags):
        rig.submit(name, prompt(40), 30, speculative=flag)
    rig.run()
    stats = rig.scheduler.stats
    assert (stats.drafted_tokens >= stats.accepted_tokens > 0) == drafts


def test_the_limit_can_be_set_while_running():
    requests = [GenerationRequest(prompt_token_ids=prompt(40), max_tokens=30)] * 2
    options = {"admit_coalesce_ms": 60_000, "prefix_cache": False}
    with InferenceEngine(quoter(), 2, **options) as engine:
        assert engine.max_speculative_concurrency == 2
        with pytest.raises(ValueError, match="max_speculative_concurrency"):
            engine.max_speculative_concurrency = 0
        for limit in (1, 2):
            engine.max_speculative_concurrency = limit
            engine.generate(requests, progress=False)
            assert bool(engine.stats.accepted_tokens) == (limit == 2)
