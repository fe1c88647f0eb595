"""How many real-time voice streams the machine holds, with the client on the same machine.

    python benchmarks/sequences/voice_streams.py

Each stream sends 32 ms of audio every 32 ms, whether or not its last answer has come. Latency runs
from when a chunk was due, so a client or a server that falls behind cannot hide it.
"""

import argparse
import os
import select
import socket
import statistics
import sys
import time
from functools import cache
from pathlib import Path

import cpu_time
import numpy as np
import onnxruntime
import tritonclient.grpc
from h2.connection import H2Connection
from h2.events import DataReceived
from tritonclient.grpc import service_pb2

sys.path.append(str(Path(__file__).parents[2] / "examples" / "voice_activity"))
from detect_speech import CHUNK_S, own_server, silero_file

WARM_UP_S = 0.5
TICK_S = 0.001


class Call:
    """One ModelStreamInfer call on a plain socket.

    tritonclient spends more on a message than the server does, and would measure itself.
    """

    def __init__(self, address):
        host, port = address.rsplit(":", 1)
        self.socket = socket.create_connection((host, int(port)))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._unsent, self._unread = bytearray(), bytearray()
        self._h2 = H2Connection()
        self._h2.initiate_connection()
        path = "/inference.GRPCInferenceService/ModelStreamInfer"
        headers = {":method": "POST", ":scheme": "http", ":authority": address, ":path": path}
        self._h2.send_headers(1, [*headers.items(), ("content-type", "application/grpc")])

    def send(self, data):
        self._unsent += len(data).to_bytes(5) + data

    def exchange(self, wait_s):
        """Write what has been sent, and yield the responses that arrive within `wait_s`."""
        h2, unsent, unread = self._h2, self._unsent, self._unread
        while size := min(len(unsent), h2.local_flow_control_window(1), h2.max_outbound_frame_size):
            h2.send_data(1, bytes(unsent[:size]))
            del unsent[:size]
        self.socket.sendall(h2.data_to_send())
        if select.select([self.socket], [], [], wait_s)[0]:
            for event in h2.receive_data(self.socket.recv(1 << 16) or sys.exit("The server left")):
                if isinstance(event, DataReceived):
                    unread += event.data
                    h2.acknowledge_received_data(event.flow_controlled_length, 1)
        while len(unread) >= (end := 5 + int.from_bytes(unread[1:5])):
            yield service_pb2.ModelStreamInferResponse.FromString(bytes(unread[5:end]))
            del unread[:end]


def latencies_s(address, streams, seconds):
    steps = round((WARM_UP_S + seconds) / CHUNK_S)
    request = service_pb2.ModelInferRequest(
        model_name="vad",
        inputs=[{"name": "input", "datatype": "FP32", "shape": [1, 576]}],
        raw_input_contents=[np.random.default_rng(0).normal(0, 0.1, 576).astype("f4").tobytes()],
    )

    @cache
    def encoded(stream, is_first, is_last):
        request.parameters["sequence_id"].int64_param = stream + 1
        request.parameters["sequence_start"].bool_param = is_first
        request.parameters["sequence_end"].bool_param = is_last
        return request.SerializeToString()

    call, measured, sent = Call(address), [], 0
    began_s = time.perf_counter()

    def due_s(number):
        return began_s + number * CHUNK_S / streams

    with call.socket:
        while len(measured) < steps * streams:
            while sent < steps * streams and due_s(sent) <= time.perf_counter():
                step, stream = divmod(sent, streams)
                number = service_pb2.ModelInferRequest(id=str(sent)).SerializeToString()
                call.send(number + encoded(stream, step == 0, step == steps - 1))  # They merge.
                sent += 1
            for response in call.exchange(TICK_S):
                if response.error_message:
                    sys.exit(response.error_message)
                measured.append(time.perf_counter() - due_s(int(response.infer_response.id)))
    return measured[round(WARM_UP_S / CHUNK_S) * streams :]


def model_counts(address):
    """The requests that have been answered, and the batches that they ran in."""
    with tritonclient.grpc.InferenceServerClient(address) as client:
        (model,) = client.get_inference_statistics("vad").model_stats
    return np.array([model.inference_count, model.execution_count])


def model_alone_us(batch_size):
    """The CPU time per request of the bare model, which is part of the server's."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(silero_file(), options)
    feeds = {
        "input": np.random.default_rng(0).normal(0, 0.1, (batch_size, 576)).astype("f4"),
        "state": np.zeros((2, batch_size, 128), "f4"),
        "sr": np.array(16_000),
    }
    times_s = []
    for _ in range(50):
        started_s = time.thread_time()
        session.run(None, feeds)
        times_s.append(time.thread_time() - started_s)
    return statistics.median(times_s) / batch_size * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--streams", type=int, nargs="+", default=range(100, 1001, 50))
    parser.add_argument("--seconds", type=float, default=2.0, help="the length of one run")
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    with own_server() as address:
        (server_pid,) = cpu_time.children(os.getpid())
        for streams in arguments.streams:
            counts, before_s = model_counts(address), cpu_time.snapshot(server_pid)
            runs = [
                np.percentile(latencies_s(address, streams, arguments.seconds), [50, 99])
                for _ in range(arguments.runs)
            ]
            spent_s = cpu_time.snapshot(server_pid) - before_s
            requests, batches = model_counts(address) - counts
            batch_size = round(requests / batches)
            p50s_ms, p99s_ms = np.transpose(runs) * 1000
            p99_ms = statistics.median(p99s_ms)
            print(
                f"{streams} streams: p50 {statistics.median(p50s_ms):.1f} ms, p99 {p99_ms:.1f} ms "
                f"({min(p99s_ms):.1f} to {max(p99s_ms):.1f})\n"
                f"  {cpu_time.describe(spent_s, requests)}\n"
                f"  The model alone takes {model_alone_us(batch_size):.0f} of the server's, in "
                f"batches of {batch_size}. Requests are {CHUNK_S / streams * 1e6:.0f} µs apart",
                flush=True,
            )
            if p99_ms >= CHUNK_S * 1000:
                break


if __name__ == "__main__":
    main()
