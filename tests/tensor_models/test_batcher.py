import asyncio
from queue import SimpleQueue
from threading import Event

import numpy as np
import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

import ropeway
from ropeway import ModelSequenceBatching, SequenceBatcher, SequenceRequest
from tests.support.sequence_rig import STATE


class RunningSum:
    def __init__(self):
        self.ends = SimpleQueue()
        self.may_run = Event()
        self.may_run.set()

    def execute(self, requests):
        self.may_run.wait()
        totals = [request.inputs["X"] + request.inputs["OLD"] for request in requests]
        return [ValueError("negative") if t < 0 else {"SUM": t, "NEW": t} for t in totals]

    def on_sequence_end(self, sequence_id, reason):
        self.ends.put((sequence_id, reason))


def config(text=""):
    return text_format.Parse(STATE + text, ModelSequenceBatching())


def add(batcher, sequence_id, value, **fields):
    return batcher.submit(SequenceRequest({"X": [[value]]}, sequence_id=sequence_id, **fields))


def test_the_configuration_may_be_of_tritonclients_class():
    theirs = text_format.Parse(STATE, model_config_pb2.ModelSequenceBatching())
    with SequenceBatcher(RunningSum(), theirs) as batcher:
        add(batcher, "a", 2, start=True)
        assert add(batcher, "a", 3).result(10) == {"SUM": 5}


@pytest.mark.parametrize("strategy", ["", "oldest {}"])
def test_interleaved_sequences_on_two_instances_keep_their_own_sums(strategy):
    given = config(strategy)
    with SequenceBatcher([RunningSum(), RunningSum()], given, max_batch_size=3) as batcher:
        handles = {
            (number, step): add(batcher, number, number, start=step == 1, end=step == 5)
            for step in range(1, 6)
            for number in range(1, 21)
        }
        for (number, step), handle in handles.items():
            assert handle.result(10) == {"SUM": number * step}
    assert given == config(strategy)


def test_a_failure_costs_its_request_alone():
    with SequenceBatcher(RunningSum(), config()) as batcher:
        add(batcher, "a", 2, start=True)
        with pytest.raises(ropeway.ExecutionError, match="negative"):
            add(batcher, "a", -9).result(10)
        with pytest.raises(ropeway.ExecutionError, match="KeyError"):
            batcher.submit(SequenceRequest({"Y": [[1]]}, sequence_id="a")).result(10)
        with pytest.raises(ropeway.InvalidRequestError, match="batch-size 1"):
            batcher.submit(SequenceRequest({"X": [1, 2]}, sequence_id="a")).result(10)
        assert add(batcher, "a", 1).result(10) == {"SUM": 3}


def test_the_model_hears_of_cancellation_and_expiry():
    model = RunningSum()
    model.may_run.clear()
    with SequenceBatcher(model, config("max_sequence_idle_microseconds: 1000")) as batcher:
        add(batcher, 1, 1, start=True)
        add(batcher, 2, 1, start=True)
        handle = add(batcher, 2, 1)
        handle.abort()
        with pytest.raises(ropeway.InvalidRequestError):
            add(batcher, 3, 1).result(10)  # By now, the abort has been seen too.
        model.may_run.set()
        with pytest.raises(ropeway.RequestAbortedError):
            handle.result(10)
        assert {model.ends.get(timeout=10) for _ in range(2)} == {(1, "expired"), (2, "cancelled")}


def test_an_iterative_model_streams():
    class CountTo:
        def execute(self, requests):
            for request in requests:
                if request.inputs["OLD"] + 1 < request.inputs["X"]:
                    request.reschedule()
            return [dict.fromkeys(("N", "NEW"), r.inputs["OLD"] + 1) for r in requests]

    async def read(handle):
        return [chunk["N"].item() async for chunk in handle]

    with SequenceBatcher(CountTo(), config("iterative_sequence: true")) as batcher:
        short, long = (batcher.submit(SequenceRequest({"X": np.array([[n]])})) for n in (2, 4))
        assert [chunk["N"].item() for chunk in short] == [1, 2]
        assert asyncio.run(read(long)) == [1, 2, 3, 4]
        assert long.result() == {"N": 4}


def test_closing_ends_every_handle():
    idle = config("max_sequence_idle_microseconds: 60000000")
    with SequenceBatcher(RunningSum(), idle, max_batch_size=1) as batcher:
        add(batcher, 1, 1, start=True)
        backlogged = add(batcher, 2, 1, start=True)
    with pytest.raises(ropeway.EngineClosedError):
        backlogged.result(10)
    with pytest.raises(ropeway.EngineClosedError):
        add(batcher, 1, 1)
