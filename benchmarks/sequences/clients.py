"""Closed-loop clients for the running sum. Each checks every answer, and returns the latencies."""

import asyncio
import itertools
import time
from contextlib import ExitStack
from queue import SimpleQueue

import numpy as np
import tritonclient.grpc
import tritonclient.http.aio

MODEL = "running_sum"
STEPS = 20  # Requests in a sequence, as perf_analyzer has by default.
SEQUENCES_PER_STREAM = 8
ONES = np.ones((1, 16), np.float32)
_sequence_ids = itertools.count(1 << 40)  # Clear of perf_analyzer's.


class Caller:
    """Runs one sequence after another, and stops after the first END past the deadline."""

    def __init__(self, deadline_s):
        self.deadline_s = deadline_s
        self.latencies_s = []

    def next_request(self):
        step = len(self.latencies_s) % STEPS
        self.sent_s = time.perf_counter()
        if step == 0:
            if self.sent_s > self.deadline_s:
                return None
            self.sequence_id = next(_sequence_ids)
        return {
            "sequence_id": self.sequence_id,
            "sequence_start": step == 0,
            "sequence_end": step == STEPS - 1,
        }

    def check(self, result):
        expected = len(self.latencies_s) % STEPS + 1
        self.latencies_s.append(time.perf_counter() - self.sent_s)
        if result.as_numpy("SUM")[0, 0] != expected:
            raise AssertionError(f"expected {expected}, got {result.as_numpy('SUM')}")


def _callers(count, seconds):
    return [Caller(time.perf_counter() + seconds) for _ in range(count)]


def _inputs(protocol):
    return [protocol.InferInput("VALUE", list(ONES.shape), "FP32").set_data_from_numpy(ONES)]


def grpc_stream(address, sequences, seconds):
    """Sequences share streams, but not all one: with 64 on a stream, Triton 2.51 mostly crashes."""
    callers, inputs = _callers(sequences, seconds), _inputs(tritonclient.grpc)
    answers = SimpleQueue()
    with ExitStack() as stack:
        streams = [
            stack.enter_context(tritonclient.grpc.InferenceServerClient(address))
            for _ in range(0, sequences, SEQUENCES_PER_STREAM)
        ]

        def send(index):
            request = callers[index].next_request()
            if request:
                stream = streams[index // SEQUENCES_PER_STREAM]
                stream.async_stream_infer(MODEL, inputs, request_id=str(index), **request)
            return bool(request)

        for stream in streams:
            stream.start_stream(lambda result, error: answers.put(error or result))
        running = sum(send(index) for index in range(sequences))
        while running:
            result = answers.get(timeout=5)
            if isinstance(result, Exception):
                raise result
            index = int(result.get_response().id)
            callers[index].check(result)
            running -= not send(index)
    return [latency for caller in callers for latency in caller.latencies_s]


def http(address, sequences, seconds):
    """Each sequence has a connection of its own."""
    callers, inputs = _callers(sequences, seconds), _inputs(tritonclient.http)

    async def call(client, caller):
        while request := caller.next_request():
            caller.check(await client.infer(MODEL, inputs, **request))

    async def call_all():
        async with tritonclient.http.aio.InferenceServerClient(address, conn_limit=0) as client:
            await asyncio.gather(*(call(client, caller) for caller in callers))

    asyncio.run(call_all())
    return [latency for caller in callers for latency in caller.latencies_s]
