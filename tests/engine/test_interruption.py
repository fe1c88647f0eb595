"""What is left when a bulk call is cut short, or the process forks."""

import signal
import subprocess
import sys
import threading

import pytest

from ropeway import GenerationRequest, InferenceEngine, RequestAbortedError
from tests.support.fake_executor import FakeExecutor, run_alone
from tests.support.http_server import wait_until


def request(token):
    return GenerationRequest(prompt_token_ids=[token], max_tokens=4, seed=0, ignore_eos=True)


@pytest.mark.parametrize("kind", [KeyboardInterrupt, OSError])
def test_what_had_finished_comes_with_the_exception(kind):
    executor, release = FakeExecutor(), threading.Event()
    main_thread_id = threading.get_ident()

    def interrupt_and_hold(_):
        if kind is KeyboardInterrupt:
            signal.pthread_kill(main_thread_id, signal.SIGINT)
        release.wait(30)

    def requests():
        yield from map(request, (5, 6, 7))
        wait_until(lambda: engine.stats.requests_by_outcome["length"] == 3)
        executor.before_step = interrupt_and_hold
        yield request(8)
        if kind is not KeyboardInterrupt:
            raise kind

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with InferenceEngine(executor) as engine:
        try:
            with pytest.raises(kind) as raised:
                engine.generate(requests(), progress=False)
        finally:
            release.set()
            signal.signal(signal.SIGINT, previous)
    *finished, unfinished = raised.value.outcomes
    assert [result.token_ids for result in finished] == [run_alone([t], 4) for t in (5, 6, 7)]
    assert isinstance(unfinished, RequestAbortedError)


FORKING = """
import os, signal, sys, threading
import pytest
from ropeway import *
from ropeway.compute.cpu.machine import open_cpu
from tests.support.fake_executor import FakeExecutor

class Echo:
    def execute(self, requests):
        return [request.inputs for request in requests]

request = GenerationRequest("a", max_tokens=2, ignore_eos=True)
step = SequenceRequest({"X": [[1]]}, sequence_id=1, start=True, end=True)
executor, release = FakeExecutor(), threading.Event()
executor.before_step = lambda _: release.wait()
engine, batcher = InferenceEngine(executor), SequenceBatcher(Echo(), ModelSequenceBatching())
sequence, handle = engine.open_sequence(), engine.submit(request)
future = handle.future
executor.cpu = open_cpu(2)
if os.fork() == 0:
    signal.alarm(30)
    for use in (
        lambda: engine.submit(request), lambda: engine.generate([request]), engine.drain,
        lambda: sequence.submit(request), handle.result, lambda: next(handle),
        lambda: batcher.submit(step), lambda: handle.future, future.result, future.exception,
    ):
        with pytest.raises(EngineClosedError, match="before the process forked"):
            use()
    assert not engine.is_alive
    handle.abort(), engine.close(), batcher.close()
    with InferenceEngine(FakeExecutor()) as own:
        assert len(own.submit(request).result().token_ids) == 2
    sys.exit()
status = os.wait()[1]
release.set()
assert len(handle.result().token_ids) == 2 and batcher.submit(step).result()["X"] == 1
sys.exit(f"The child's status is {status}" if status else 0)
"""


def test_a_forked_child_gets_a_clear_error_and_the_parent_goes_on():
    subprocess.run([sys.executable, "-c", FORKING], check=True, timeout=120)
