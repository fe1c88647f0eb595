"""A grammar's work is done beside the tick, which goes on without those whose masks are late."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ropeway import Constraint, ExecutionError
from ropeway.engine.scheduling.masking import Masker
from ropeway.text.grammar import matcher as grammar
from tests.support.fake_executor import FakeExecutor
from tests.support.scheduler_rig import Rig, SameThread, prompt

FORM = {"constraint": Constraint(regex="[0-9]{2}-FORCED-[A-F]{1,6}"), "ignore_eos": False}


def answer_alone(**settings):
    rig = Rig(**settings)
    handle = rig.submit("form", prompt(20), 30, **FORM)
    rig.run()
    return handle.result().token_ids


@pytest.mark.parametrize("held_after_ticks", [0, 1])
def test_streams_go_on_while_a_grammar_is_busy(monkeypatch, held_after_ticks):
    go, ready, threads = threading.Event(), threading.Event(), ThreadPoolExecutor(1)
    pool = SameThread()
    expected, rig = answer_alone(), Rig(speculate=True, masker=Masker(ready.set, pool, pool))
    form = rig.submit("form", prompt(20), 30, **FORM)
    plain = rig.submit("plain", prompt(20, tag=1), 12, speculative=False)
    for _ in range(held_after_ticks):
        rig.tick()
    advance = grammar.GrammarCursor.advance
    monkeypatch.setattr(
        grammar.GrammarCursor, "advance", lambda *arguments: go.wait(20) and advance(*arguments)
    )
    pool.submit = threads.submit

    ticks = rig.run()
    assert len(plain.result(0).token_ids) == 12
    assert sum("form" in tick for tick in ticks) == 1
    assert not form.future.done()
    assert not ready.is_set()

    go.set()
    while not form.future.done():
        assert ready.wait(20)
        ready.clear()
        rig.run()
    threads.shutdown()
    assert form.result().token_ids == expected
    rig.audit_pages()


def test_an_answer_does_not_fail_for_what_a_copy_of_its_matcher_met(monkeypatch):
    expected, consume, failures = answer_alone(), grammar._consume, [1]

    def fail_once(matcher, token_id):
        consume(matcher, 10**6 if failures and failures.pop() else token_id)

    monkeypatch.setattr(grammar, "_consume", fail_once)
    assert answer_alone() == expected


def test_a_grammar_that_passes_a_limit_fails_alone(monkeypatch):
    monkeypatch.setattr(grammar, "_LIMITS", grammar.LLParserLimits(max_items_in_row=30))
    ambiguous = Constraint(grammar="start: s <[1]> <[1]>\ns: s s | /[a-z]/")
    rig = Rig(FakeExecutor())
    slow = rig.submit("slow", prompt(20), 99, constraint=ambiguous, logit_bias={1: -100})
    plain = rig.submit("plain", prompt(20, tag=1), 99)
    rig.run()
    assert len(plain.result().token_ids) == 99
    with pytest.raises(ExecutionError, match="constraint could not be followed"):
        slow.result()
