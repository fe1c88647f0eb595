"""Contexts that the engine holds between requests."""

from dataclasses import replace

import pytest
from tokenizers.processors import TemplateProcessing

from ropeway import (
    BackpressureError,
    ContextLengthError,
    EngineClosedError,
    ExecutionError,
    GenerationRequest,
    InferenceEngine,
    InvalidRequestError,
    RequestAbortedError,
)
from tests.engine.test_engine import PATIENCE_S, held_executor, request
from tests.support.fake_executor import RAISES, FakeExecutor, run_alone
from tests.support.scheduler_rig import prompt
from tests.support.tokenizers import byte_level_tokenizer


def conversation(*prompts):
    context = []
    for tokens in prompts:
        context += tokens
        context += run_alone(context, 4)
    return tuple(context)


def test_requests_append_in_order_and_reuse_the_pages():
    prompts = [prompt(30, tag) for tag in range(5)]
    with InferenceEngine(FakeExecutor()) as engine, engine.open_sequence() as sequence:
        handles = [sequence.submit(request(tokens)) for tokens in prompts]
        usage = handles[-1].result(PATIENCE_S).usage
        assert sequence.token_ids == conversation(*prompts)
        assert (usage.prompt_tokens, usage.cached_tokens) == (4 * 34 + 30, 128)
        assert (sequence.is_idle, engine.in_flight, engine.kv_free_pages) == (True, 0, 64)
        restored = engine.open_sequence(sequence.token_ids)
        restored.submit(request([9])).result(PATIENCE_S)
        assert restored.token_ids == conversation(*prompts, [9])


def test_a_request_that_fails_leaves_the_context_to_the_next():
    executor, _, release = held_executor()
    with InferenceEngine(executor) as engine, engine.open_sequence() as sequence:
        prompts = [[4], prompt(600), [RAISES], prompt(600), [6], [7], [8]]
        running, _, bad, too_long, waiting, cancelled, last = [
            sequence.submit(request(tokens)) for tokens in prompts
        ]
        running.abort()
        waiting.abort()
        cancelled.future.cancel()
        release.set()
        last.result(PATIENCE_S)
        assert sequence.token_ids == conversation(prompt(600), [8])
    errors = [type(handle.future.exception(0)) for handle in (running, bad, too_long, waiting)]
    assert errors == [RequestAbortedError, ExecutionError, ContextLengthError, RequestAbortedError]


def test_only_the_text_that_opens_the_context_gets_a_bos():
    tokenizer = byte_level_tokenizer()
    tokenizer.backend.post_processor = TemplateProcessing("^ $A", special_tokens=[("^", 1)])
    [letter] = tokenizer.encode("a", add_special_tokens=False)
    with InferenceEngine(FakeExecutor(tokenizer=tokenizer)) as engine:
        sequence = engine.open_sequence()
        text = sequence.prepare(GenerationRequest("a", max_tokens=0))
        sequence.submit(request([RAISES]))
        sequence.submit(text)
        sequence.submit(text).result(PATIENCE_S)
        assert sequence.token_ids == (1, letter, letter)


def test_waiting_requests_are_bounded_and_end_with_the_engine():
    executor, entered, release = held_executor()
    with InferenceEngine(executor, max_queue_size=600) as engine:
        sequence = engine.open_sequence()
        *accepted, refused = [sequence.submit(request()) for _ in range(602)]
        assert isinstance(refused.future.exception(0), BackpressureError)
        assert entered.wait(PATIENCE_S)
        accepted[0].future.add_done_callback(lambda _: release.set())
    assert {type(handle.future.exception(0)) for handle in accepted} == {EngineClosedError}


def test_refusals_name_their_cause():
    with InferenceEngine(FakeExecutor()) as engine:
        with pytest.raises(InvalidRequestError, match="token id 999"):
            engine.open_sequence([999])
        sequence = engine.open_sequence()
        chat = GenerationRequest(messages=[{"role": "user", "content": "Hi"}])
        for bad, cause in [(chat, "messages"), (replace(request(), n=2), "n must"), (7, "not 7")]:
            with pytest.raises(InvalidRequestError, match=cause):
                sequence.submit(bad)
        submitted = sequence.submit(request())
        sequence.close()
        with pytest.raises(InvalidRequestError, match="closed"):
            sequence.submit(request())
        assert submitted.result(PATIENCE_S).token_ids


def test_one_callers_waiting_requests_do_not_shut_out_anothers():
    executor, entered, release = held_executor()
    with InferenceEngine(executor, max_queue_size=3) as engine:
        greedy = engine.open_sequence()
        greedy.submit(request(caller="greedy"))
        assert entered.wait(PATIENCE_S)
        *_, refused = [greedy.submit(request(caller="greedy")) for _ in range(4)]
        light = engine.open_sequence().submit(request(caller="light"))
        release.set()
        assert isinstance(refused.future.exception(0), BackpressureError)
        assert light.result(PATIENCE_S).token_ids
