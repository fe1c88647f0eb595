"""How many real-time voice streams the machine holds, with the client on the same machine.

    python benchmarks/sequences/voice_streams.py

Each stream sends 32 ms of audio every 32 ms, whether or not its last answer has come. Latency runs
from when a chunk was due, so a client or a server that falls behind cannot hide it.
"""

import argparse
import asyncio
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import tritonclient.grpc.aio as triton

sys.path.append(str(Path(__file__).parents[2] / "examples" / "voice_activity"))
from detect_speech import CHUNK_S, own_server

WARM_UP_S = 0.5


async def latencies_s(address, streams, seconds):
    steps = round((WARM_UP_S + seconds) / CHUNK_S)
    audio = np.random.default_rng(0).normal(0, 0.1, (1, 576)).astype(np.float32)
    inputs = [triton.InferInput("input", audio.shape, "FP32").set_data_from_numpy(audio)]
    began_s = time.perf_counter() + 0.1

    def due_s(number):
        return began_s + number * CHUNK_S / streams

    async def requests():
        for number in range(steps * streams):
            if (wait_s := due_s(number) - time.perf_counter()) > 0:
                await asyncio.sleep(wait_s)
            step, stream = divmod(number, streams)
            yield {
                "model_name": "vad",
                "inputs": inputs,
                "request_id": str(number),
                "sequence_id": stream + 1,
                "sequence_start": step == 0,
                "sequence_end": step == steps - 1,
            }

    measured = []
    async with triton.InferenceServerClient(address) as client:
        async for result, error in client.stream_infer(requests()):
            if error:
                raise error
            was_due_s = due_s(int(result.get_response().id))
            if was_due_s > began_s + WARM_UP_S:
                measured.append(time.perf_counter() - was_due_s)
    return measured


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--streams", type=int, nargs="+", default=range(100, 1001, 50))
    parser.add_argument("--seconds", type=float, default=3.0, help="the length of one run")
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    with own_server() as address:
        for streams in arguments.streams:
            runs = [
                np.percentile(
                    asyncio.run(latencies_s(address, streams, arguments.seconds)), [50, 99]
                )
                for _ in range(arguments.runs)
            ]
            p50s_ms, p99s_ms = np.transpose(runs) * 1000
            p99_ms = statistics.median(p99s_ms)
            print(
                f"{streams} streams: p50 {statistics.median(p50s_ms):.1f} ms, p99 {p99_ms:.1f} ms "
                f"({min(p99s_ms):.1f} to {max(p99s_ms):.1f})",
                flush=True,
            )
            if p99_ms >= CHUNK_S * 1000:
                break


if __name__ == "__main__":
    main()
