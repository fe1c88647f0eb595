"""Stream a WAV file through Silero VAD on Ropeway, and print where the speech is.

    python examples/voice_activity/detect_speech.py talk.wav
    python examples/voice_activity/detect_speech.py --microphone

It starts a server of its own, unless --url names one that serves the model `vad`. With
--microphone it serves a page instead, which marks speech live over a WebSocket.
"""

import argparse
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.machinery import PathFinder
from pathlib import Path
from queue import SimpleQueue
from threading import Thread

import numpy as np
import tritonclient.grpc as triton

SAMPLE_RATE = 16_000
CHUNK_SAMPLES = 512
CONTEXT_SAMPLES = 64
CHUNK_S = CHUNK_SAMPLES / SAMPLE_RATE
# Speech starts above one probability and ends below a lower one, so that it does not flicker.
SPEECH_ABOVE, SILENCE_BELOW = 0.5, 0.35
SHORTEST_PAUSE_S = SHORTEST_SPEECH_S = 0.25


def read_audio(path):
    """The file's samples, in mono at 16 kHz."""
    try:
        import soundfile
    except ImportError:
        sys.exit('error: reading audio needs soundfile: pip install ".[examples]"')
    try:
        with open(path, "rb") as file:
            channels, rate = soundfile.read(file, dtype="float32", always_2d=True)
    except (OSError, soundfile.LibsndfileError) as error:
        sys.exit(f"error: cannot read {path} as audio: {getattr(error, 'error_string', error)}")
    samples = channels.mean(axis=1)
    length = round(len(samples) * SAMPLE_RATE / rate)
    if rate != SAMPLE_RATE and length:
        samples = np.fft.irfft(np.fft.rfft(samples), length) * (length / len(samples))
    return samples.astype(np.float32)


def chunks_of(samples):
    """The model's inputs: each chunk, after the end of the one before."""
    padded = np.pad(samples, (CONTEXT_SAMPLES, -len(samples) % CHUNK_SAMPLES))
    width = CONTEXT_SAMPLES + CHUNK_SAMPLES
    return [padded[None, at : at + width] for at in range(0, len(samples), CHUNK_SAMPLES)]


def speech_probabilities(url, chunks):
    """Send the chunks as one sequence, and yield each one's answer. The server keeps the state."""
    answers = SimpleQueue()
    sequence_id = secrets.token_hex(8)
    with triton.InferenceServerClient(url) as client:
        try:
            client.get_model_metadata("vad")
        except triton.InferenceServerException as error:
            sys.exit(f"error: {url}: {error.message()}")
        client.start_stream(lambda result, error: answers.put(error or result))
        for index, chunk in enumerate(chunks):
            audio = triton.InferInput("input", chunk.shape, "FP32").set_data_from_numpy(chunk)
            client.async_stream_infer(
                "vad",
                [audio],
                sequence_id=sequence_id,
                sequence_start=index == 0,
                sequence_end=index == len(chunks) - 1,
            )
            answer = answers.get()
            if isinstance(answer, Exception):
                sys.exit(f"error: {answer}")
            yield answer.as_numpy("output").item()


def segments(probabilities):
    """Yield (start, end) in seconds for each stretch of speech, as soon as it is over."""
    start_s = end_s = None
    for index, probability in enumerate(probabilities):
        now_s = (index + 1) * CHUNK_S
        if probability >= (SPEECH_ABOVE if start_s is None else SILENCE_BELOW):
            start_s, end_s = index * CHUNK_S if start_s is None else start_s, now_s
        elif start_s is not None and now_s - end_s >= SHORTEST_PAUSE_S:
            if end_s - start_s >= SHORTEST_SPEECH_S:
                yield start_s, end_s
            start_s = None
    if start_s is not None and end_s - start_s >= SHORTEST_SPEECH_S:
        yield start_s, end_s


def silero_file():
    """The package is only looked in, never imported: its code needs PyTorch, and its model not."""
    cache = Path.home() / ".cache" / "ropeway" / "silero-vad"
    spec = PathFinder.find_spec("silero_vad", [*sys.path, str(cache)])
    if spec is None:
        print(f"Installing silero-vad, without its dependencies, in {cache}", file=sys.stderr)
        install = ["pip", "install", "--quiet", "--no-deps", "--target", cache, "silero-vad>=6,<7"]
        subprocess.run([sys.executable, "-m", *install], check=True, stdout=sys.stderr)
    package = Path(spec.origin).parent if spec else cache / "silero_vad"
    return package / "data" / "silero_vad.onnx"


def make_repository(folder):
    shutil.copytree(Path(__file__).parent / "models", folder, dirs_exist_ok=True)
    (Path(folder) / "vad" / "1").mkdir(exist_ok=True)
    shutil.copy(silero_file(), Path(folder) / "vad" / "1")
    return folder


@contextmanager
def own_server(*flags, address_after="gRPC at "):
    """Run `ropeway serve` on free ports, and give the address that it logs after those words."""
    with tempfile.TemporaryDirectory() as folder:
        flags += "--model-repository", make_repository(folder), "--port", "0", "--grpc-port", "0"
        command = [sys.executable, "-m", "ropeway", "serve", *flags]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                yield _logged_address(server, address_after)
            finally:
                server.terminate()


def _logged_address(server, words):
    log = ""
    for line in server.stderr:
        log += line
        if found := re.search(rf"{words}(\S+)", line):
            Thread(target=server.stderr.read, daemon=True).start()
            return found[1]
    sys.exit(f"{log}error: the server did not start")


class PageHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


def serve_microphone_page():
    """Serve the page and its model until Ctrl-C or SIGTERM."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    handler = partial(PageHandler, directory=Path(__file__).parent / "page")
    with suppress(KeyboardInterrupt), ThreadingHTTPServer(("127.0.0.1", 0), handler) as pages:
        origin = f"http://127.0.0.1:{pages.server_port}"
        with own_server("--allowed-origin", origin, address_after="Ready at http://") as address:
            print(f"Open {origin}/?stream=ws://{address}/v2/models/vad/stream", flush=True)
            pages.serve_forever()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("wav", nargs="?", help="any sample rate, depth and number of channels")
    parser.add_argument("--url", help="a running server's gRPC address, such as 127.0.0.1:8001")
    parser.add_argument("--write-repository", metavar="DIR", help="only write the repository there")
    parser.add_argument("--microphone", action="store_true", help="serve a page that listens")
    arguments = parser.parse_args()
    if arguments.write_repository:
        print(f"ropeway serve --model-repository {make_repository(arguments.write_repository)}")
        return
    if arguments.microphone:
        serve_microphone_page()
        return
    if not arguments.wav:
        parser.error("name a WAV file, or give --microphone")
    chunks = chunks_of(read_audio(arguments.wav))
    with ExitStack() as stack:
        url = arguments.url or stack.enter_context(own_server())
        count = 0
        for count, (start_s, end_s) in enumerate(segments(speech_probabilities(url, chunks)), 1):
            print(f"{count:3}  speech from {start_s:6.2f} s to {end_s:6.2f} s", flush=True)
        if not count:
            print("no speech")


if __name__ == "__main__":
    main()
