"""`ropeway serve --model-repository`, and Triton's own clients for it."""

import json
import re
from contextlib import contextmanager
from queue import SimpleQueue
from threading import Thread
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import np_to_triton_dtype

from tests.support.http_server import serve_process, wait_until


class Client:
    def __init__(self, protocol, address):
        self.protocol = protocol
        self.triton = protocol.InferenceServerClient(address)

    def inputs(self, arrays):
        """A bare number stands for the input X, as one row of INT32."""
        if not isinstance(arrays, dict):
            arrays = {"X": np.array([[arrays]], np.int32)}
        described = self.protocol.InferInput
        return [
            described(name, list(a.shape), np_to_triton_dtype(a.dtype)).set_data_from_numpy(a)
            for name, a in arrays.items()
        ]

    def infer(self, model, arrays, sequence_id=0, flags="", headers=(), **options):
        options |= steer(sequence_id, flags) | {"headers": dict(headers)}  # HTTP's adds to them.
        return self.triton.infer(model, self.inputs(arrays), **options)

    def total(self, *arguments, **options):
        return self.infer(*arguments, **options).as_numpy("SUM").item()


class Stream(Client):
    def __init__(self, address, headers=None):
        super().__init__(tritonclient.grpc, address)
        self._answers = SimpleQueue()
        self.triton.start_stream(
            lambda result, error: self._answers.put(error or result), headers=headers
        )

    def send(self, model, arrays, sequence_id=0, flags="", **options):
        inputs = self.inputs(arrays)
        self.triton.async_stream_infer(model, inputs, **steer(sequence_id, flags), **options)

    def receive(self):
        return self._answers.get(timeout=20)

    def values(self, count, name="SUM"):
        """The next answers' values or, for errors, their messages."""
        answers = [self.receive() for _ in range(count)]
        return [
            a.message() if isinstance(a, Exception) else a.as_numpy(name).item() for a in answers
        ]


def steer(sequence_id, flags):
    return {
        "sequence_id": sequence_id,
        "sequence_start": "S" in flags,
        "sequence_end": "E" in flags,
    }


def fetch(url, body=None, headers=()):
    """(status, text). With a body, which may be JSON, it is a POST."""
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    try:
        with urlopen(Request(url, data, dict(headers)), timeout=20) as response:
            return response.status, response.read().decode(errors="replace")
    except HTTPError as error:
        return error.code, error.read().decode()


class Endpoints:
    def __init__(self, url, grpc_address):
        self.url, self.grpc_address = url, grpc_address
        self.grpc = Client(tritonclient.grpc, self.grpc_address)
        self.http = Client(tritonclient.http, url.removeprefix("http://"))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.grpc.triton.close()
        self.http.triton.close()

    @contextmanager
    def stream(self, headers=None):
        stream = Stream(self.grpc_address, headers)
        try:
            yield stream
        finally:
            stream.triton.stop_stream(cancel_requests=True)
            stream.triton.close()

    def fetch(self, path, body=None, headers=()):
        return fetch(self.url + path, body, headers)

    def metric(self, name, model):
        pattern = rf'^{name}{{model="{model}",.*}} (\S+)$'
        return sum(map(float, re.findall(pattern, self.fetch("/metrics")[1], re.MULTILINE)))

    def wait_for_metric(self, name, model, value):
        wait_until(lambda: self.metric(name, model) == value, timeout_s=10)


class Server(Endpoints):
    def __init__(self, process, url, log):
        super().__init__(url, re.search(r"gRPC at (\S+)", log)[1])
        self.process, self.log = process, log
        self._reader = Thread(target=self._keep_log, daemon=True)
        self._reader.start()

    def __exit__(self, *_):
        super().__exit__()
        self.process.terminate()
        self._reader.join(30)

    def _keep_log(self):
        for line in self.process.stderr:
            self.log += line


@contextmanager
def repository_server(folder, *flags):
    with (
        serve_process("--model-repository", str(folder), "--grpc-port=0", *flags) as started,
        Server(*started) as server,
    ):
        yield server
