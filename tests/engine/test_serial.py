"""Executors that have only `model.generate`."""

import itertools
import threading
from types import SimpleNamespace

import pytest

from ropeway import (
    ExecutionError,
    GenerationRequest,
    InferenceEngine,
    InvalidRequestError,
    Priority,
    RequestAbortedError,
    TokenChunk,
    TokenLogprob,
)

PATIENCE_S = 30


def serve(generate, **settings):
    return InferenceEngine(SimpleNamespace(model=SimpleNamespace(generate=generate)), **settings)


def echo_words(request):
    yield from request.prompt.split("|")


@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({}, "one two three", "stop"),
        ({"max_tokens": 2}, "one two", "length"),
        ({"max_tokens": 0}, "", "length"),
        ({"stop": "wo thr"}, "one t", "stop"),
        ({"stop": "three four"}, "one two three", "stop"),
    ],
)
def test_text_is_streamed_within_the_requests_limits(fields, text, reason):
    with serve(echo_words) as engine:
        handle = engine.submit(GenerationRequest("one| two| three", **fields))
        assert "".join(chunk.text for chunk in handle) == handle.result().text == text
        assert handle.result().finish_reason == reason
        assert engine.kv_cache_pool is engine.kv_free_pages is engine.kv_free_slots is None


def test_chunks_carry_their_ids_logprobs_and_finish_reason():
    scores = [TokenLogprob(1, -0.5), TokenLogprob(2, -1.5)]
    pieces = [TokenChunk("ab", [1, 2], logprobs=scores), TokenChunk(finish_reason="length"), "late"]
    with serve(lambda _: pieces) as engine:
        [result] = engine.generate([GenerationRequest(prompt_token_ids=[9])], progress=False)
    assert (result.text, result.token_ids, result.logprobs) == ("ab", [1, 2], scores)
    assert (result.finish_reason, result.usage.total_tokens) == ("length", 3)


def test_one_runs_at_a_time_by_priority_and_abort_closes_the_generator():
    events = []

    def generate(request):
        events.append(f"open {request.prompt}")
        try:
            yield from itertools.repeat("x")
        finally:
            events.append(f"close {request.prompt}")

    with serve(generate) as engine:
        endless = engine.submit(GenerationRequest("endless"))
        next(endless)
        low = engine.submit(GenerationRequest("low", max_tokens=1))
        engine.submit(GenerationRequest("high", max_tokens=1, priority=Priority.HIGH))
        engine.submit(GenerationRequest("never")).abort()
        assert (engine.in_flight, engine.queue_size) == (1, 2)
        endless.abort()
        with pytest.raises(RequestAbortedError):
            list(endless)
        low.result(PATIENCE_S)
    names = ["endless", "high", "low"]
    assert events == [f"{event} {name}" for name in names for event in ("open", "close")]


def test_the_generator_is_closed_even_if_nothing_follows():
    closed = threading.Event()

    def generate(_):
        try:
            yield from itertools.repeat("x")
        finally:
            closed.set()

    with serve(generate) as engine:
        engine.submit(GenerationRequest("a", max_tokens=3))
        assert closed.wait(PATIENCE_S)


def test_a_failing_model_fails_only_that_request():
    def generate(request):
        if request.prompt == "refused":
            raise InvalidRequestError("No.", "prompt")
        yield {"fine": "ok", "mistyped": 42}[request.prompt]

    with serve(generate) as engine:
        outcomes = engine.generate(["raises", "mistyped", "refused", "fine"], progress=False)
    assert list(map(type, outcomes[:3])) == [ExecutionError, ExecutionError, InvalidRequestError]
    assert isinstance(outcomes[0].__cause__, KeyError)
    assert outcomes[3].text == "ok"


def test_an_executor_without_a_model_is_refused():
    with pytest.raises(TypeError, match="generate"):
        InferenceEngine(object())
