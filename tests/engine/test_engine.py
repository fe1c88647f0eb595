"""The engine with its real worker thread."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ropeway import (
    AdmissionTimeoutError,
    BackpressureError,
    Constraint,
    EngineClosedError,
    ExecutionError,
    GenerationRequest,
    InferenceEngine,
    InvalidRequestError,
    RequestAbortedError,
)
from tests.support.fake_executor import RAISES, FakeExecutor, run_alone
from tests.support.scheduler_rig import prompt

PATIENCE_S = 30


def request(tokens=(5, 6), max_tokens=4, **fields):
    return GenerationRequest(
        prompt_token_ids=tokens, max_tokens=max_tokens, seed=0, ignore_eos=True, **fields
    )


def held_executor():
    """Each step sets `entered`, then waits for `release`."""
    executor, entered, release = FakeExecutor(), threading.Event(), threading.Event()
    executor.before_step = lambda _: (entered.set(), release.wait(PATIENCE_S))
    return executor, entered, release


def test_streams_from_threads_and_event_loops_at_once():
    with InferenceEngine(FakeExecutor(), max_in_flight=4) as engine:

        def read(tag):
            handle = engine.submit(request(prompt(20, tag), 30))
            return [token for chunk in handle for token in chunk.token_ids]

        async def read_async(tag):
            handle = engine.submit(request(prompt(20, tag), 30))
            return [token async for chunk in handle for token in chunk.token_ids]

        async def read_many():
            return await asyncio.gather(*map(read_async, range(24)))

        with ThreadPoolExecutor(8) as threads:
            from_threads = threads.map(read, range(24))
            expected = [run_alone(prompt(20, tag), 30) for tag in range(24)]
            assert asyncio.run(read_many()) == list(from_threads) == expected


def test_a_stream_that_is_never_read_stalls_nobody_and_keeps_no_pages():
    with InferenceEngine(FakeExecutor()) as engine:
        unread = engine.submit(request(max_tokens=300))
        assert engine.submit(request()).result(PATIENCE_S).token_ids == run_alone([5, 6], 4)
        unread.result(PATIENCE_S)
        assert engine.kv_free_pages == 64
    assert len(list(unread)) == 300


def test_read_outs():
    executor, entered, release = held_executor()
    with InferenceEngine(executor, 1, max_decode_batch=5, max_queue_size=1) as engine:
        assert (engine.model, engine.max_in_flight) == (executor.model, 1)
        assert (engine.max_decode_batch, engine.admit_coalesce_ms) == (1, 0)
        engine.submit(request(prompt(20)))
        assert entered.wait(PATIENCE_S)
        queued, refused = engine.submit(request()), engine.submit(request())
        assert isinstance(refused.future.exception(0), BackpressureError)
        assert (engine.in_flight, engine.queue_size, engine.active_decode_count) == (1, 1, 0)
        assert (engine.kv_free_pages, engine.kv_free_slots) == (62, 62 * 16)
        assert engine.kv_cache_pool.usage == 2 / 64
        release.set()
        queued.result(PATIENCE_S)
        assert (engine.in_flight, engine.queue_size, engine.kv_free_pages) == (0, 0, 64)
        assert min(engine.queue_wait_ms_total, engine.prefill_ms_total, engine.decode_ms_total) > 0
        outcomes = engine.stats.requests_by_outcome
        assert {name: n for name, n in outcomes.items() if n} == {"length": 2, "rejected": 1}


def test_on_created_gets_the_handle_before_the_worker_can_see_it():
    executor, entered, _ = held_executor()
    seen = []
    with InferenceEngine(executor) as engine:

        def on_created(handle):
            seen.append((handle, engine.queue_size + engine.in_flight))
            handle.abort()

        handle = engine.submit(request(), on_created)
        assert seen == [(handle, 0)]
        assert isinstance(handle.future.exception(0), RequestAbortedError)
    assert not entered.is_set()


def test_an_on_created_that_raises_leaves_nothing_open():
    seen = []
    with InferenceEngine(FakeExecutor()) as engine, pytest.raises(ZeroDivisionError):
        engine.submit(request(), lambda handle: seen.append(handle) or 1 / 0)
    assert isinstance(seen[0].future.exception(0), RequestAbortedError)


def test_abort_ends_a_request_at_once_and_frees_its_pages_by_the_next_tick():
    executor, entered, release = held_executor()
    with InferenceEngine(executor) as engine:
        handle = engine.submit(request(prompt(40), 500))
        assert entered.wait(PATIENCE_S)
        handle.abort()
        handle.abort()
        with pytest.raises(RequestAbortedError):
            list(handle)
        release.set()
        engine.submit(request(max_tokens=1)).result(PATIENCE_S)
        assert engine.kv_free_pages == 64


def test_the_worker_wakes_itself_for_deadlines():
    with InferenceEngine(FakeExecutor(), admit_coalesce_ms=5) as engine:
        assert engine.submit(request()).result(PATIENCE_S).finish_reason == "length"
    with InferenceEngine(FakeExecutor(), admit_coalesce_ms=1e9, admission_timeout_ms=5) as engine:
        error = engine.submit(request()).future.exception(PATIENCE_S)
        assert isinstance(error, AdmissionTimeoutError)


def test_close_ends_every_handle_and_the_worker():
    threads_before = set(threading.enumerate())
    executor, entered, release = held_executor()
    engine = InferenceEngine(executor, max_in_flight=1)
    handles = [engine.submit(request()) for _ in range(3)]
    assert entered.wait(PATIENCE_S)
    handles[-1].future.add_done_callback(lambda _: release.set())
    engine.close()
    engine.close()
    assert all(isinstance(handle.future.exception(0), EngineClosedError) for handle in handles)
    assert set(threading.enumerate()) <= threads_before
    assert (engine.is_alive, engine.kv_free_pages, executor.closed) == (False, 64, False)
    with pytest.raises(EngineClosedError):
        engine.submit(request())


def test_a_dropped_engine_finishes_its_work_and_then_stops():
    threads_before = set(threading.enumerate())
    assert InferenceEngine(FakeExecutor()).submit(request()).result(PATIENCE_S).token_ids
    for worker in set(threading.enumerate()) - threads_before:
        for _ in range(200):
            gc.collect()
            worker.join(0.01)
            if not worker.is_alive():
                break
        assert not worker.is_alive()


def test_a_worker_that_dies_fails_every_handle():
    executor, entered, release = held_executor()
    executor.step = lambda batch: executor.before_step(batch) and None
    with InferenceEngine(executor, max_in_flight=1) as engine:
        handles = [engine.submit(request()) for _ in range(2)]
        assert entered.wait(PATIENCE_S)
        release.set()
        for handle in handles:
            with pytest.raises(ExecutionError, match="worker has stopped"):
                handle.result(PATIENCE_S)
        assert not engine.is_alive


def test_a_stuck_worker_fails_every_handle_and_close_does_not_wait_for_it():
    executor, entered, release = held_executor()
    hold, returned = executor.before_step, threading.Event()
    executor.before_step = lambda batch: (hold(batch), returned.set())
    with InferenceEngine(executor, max_in_flight=1, step_timeout_ms=200) as engine:
        handles = [engine.submit(request()) for _ in range(2)]
        assert entered.wait(PATIENCE_S)
        for handle in handles:
            with pytest.raises(ExecutionError, match="stuck"):
                handle.result(PATIENCE_S)
        assert not engine.is_alive
    assert not returned.is_set()
    release.set()


def test_an_idle_worker_is_not_stuck():
    options = {"admit_coalesce_ms": 900, "step_timeout_ms": 600}
    with InferenceEngine(FakeExecutor(), **options) as engine:
        assert engine.submit(request()).result(PATIENCE_S).finish_reason == "length"


def test_draining_refuses_new_work_and_lets_queued_and_running_work_finish():
    executor, _, release = held_executor()
    with InferenceEngine(executor, max_in_flight=1) as engine:
        sequence = engine.open_sequence()
        handles = [engine.submit(request()), *(sequence.submit(request()) for _ in range(2))]
        assert not engine.drain(0.01)
        assert (engine.is_alive, engine.is_accepting) == (True, False)
        for submit in (engine.submit, sequence.submit):
            with pytest.raises(EngineClosedError, match="shutting down"):
                submit(request())
        release.set()
        assert engine.drain()
        assert [handle.result(0).finish_reason for handle in handles] == ["length"] * 3


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_in_flight", 0),
        ("max_in_flight", 1.5),
        ("max_decode_batch", 0),
        ("prefill_token_budget", -1),
        ("max_queue_size", 0),
        ("admit_coalesce_ms", -1),
        ("step_timeout_ms", -1),
        ("priority_aging_ms", float("nan")),
    ],
)
def test_a_bad_setting_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        InferenceEngine(FakeExecutor(), **{name: value})


@pytest.mark.slow
def test_bulk_feeds_10000_prompts_lazily_and_in_order_past_the_bound_and_timeout():
    with InferenceEngine(FakeExecutor(), max_queue_size=1, admission_timeout_ms=1e-3) as engine:

        def requests():
            for tag in range(10_000):
                assert tag - engine.stats.requests_by_outcome["length"] <= 32
                yield request(prompt(2, tag), 1 + tag % 3)

        results = engine.generate(requests(), progress=False)
    expected = [run_alone(prompt(2, tag), 1 + tag % 3) for tag in range(10_000)]
    assert [result.token_ids for result in results] == expected


def test_bulk_reports_errors_per_item_and_shows_progress(capsys):
    with InferenceEngine(FakeExecutor()) as engine:
        good, invalid, failed, mistyped, text = engine.generate(
            [request(), request(temperature=-1), request([RAISES]), None, "a"]
        )
        assert engine.generate([]) == []
    assert good.token_ids == run_alone([5, 6], 4)
    assert (invalid.field, type(mistyped)) == ("temperature", InvalidRequestError)
    assert isinstance(failed.__cause__, ArithmeticError)
    assert text.usage.prompt_tokens == 1
    assert "5/5" in capsys.readouterr().err


def test_an_interrupted_bulk_call_aborts_what_it_started():
    executor, _, release = held_executor()

    def requests():
        yield from [request()] * 3
        raise KeyboardInterrupt

    with InferenceEngine(executor) as engine:
        with pytest.raises(KeyboardInterrupt):
            engine.generate(requests(), progress=False)
        assert engine.stats.requests_by_outcome["aborted"] == 3
        release.set()


def test_an_adopted_choice_goes_on_where_it_stopped():
    constraint = Constraint(regex="[0-9]{6}-FORCED-[A-F]{9}")
    with InferenceEngine(FakeExecutor()) as engine:
        prepared = engine.prepare(request(prompt(20), 30, n=2, constraint=constraint))
        whole = engine.submit(prepared).result(PATIENCE_S).choices[1].token_ids
        handle = engine.backend.adopt(prepared, "moved", 1, whole[:4])
        assert [token for chunk in handle for token in chunk.token_ids] == whole[4:]
        with pytest.raises(InvalidRequestError, match="already ended"):
            engine.backend.adopt(prepared, "ended", 1, whole)
