"""Times the first token of a question about an image, beside llama.cpp and transformers.

    python benchmarks/images.py --llama-server PATH --gguf FOLDER

The folder has the model as `F16.gguf` and `Q8_0.gguf`, and `mmproj-` before each name for its
tower. Every round sends all contenders one new JPEG, by turns, and times each from the file's bytes
to one token. Equal counts of prompt tokens show an equal resolution. transformers runs in this
process, in float32, which is its fastest format on a processor without bfloat16 instructions.
"""

import argparse
import asyncio
import base64
import statistics
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from io import BytesIO
from pathlib import Path

import aiohttp
import numpy as np
from contenders import PORT, Launch
from PIL import Image
from processes import Server

QUESTION = "What is in this image?"

Ask = Callable[[bytes], Awaitable[int]]
"""Gets one token, and returns the prompt's length."""


class ImageServer(Server):
    """It is ready when it says so. The usual probe never passes on llama.cpp with a tower."""

    async def _await_http(self, started_at: float) -> None:
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            while self._process.returncode is None:
                with suppress(aiohttp.ClientError):
                    async with session.get(f"{self.url}/health"):
                        return
                await asyncio.sleep(0.2)
        raise SystemExit(f"A server exited. See {self._log}.")


def photo(width: int, height: int, seed: int) -> bytes:
    blotches = np.random.default_rng(seed).integers(0, 256, (height // 16, width // 16, 3), "u1")
    Image.fromarray(blotches).resize((width, height)).save(file := BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def launches(options: argparse.Namespace) -> dict[str, Launch]:
    threads = str(options.threads)
    ours = [sys.executable, "-m", "ropeway", "serve", options.model, "--threads", threads]
    commands = {"Ropeway bfloat16": ours, "Ropeway int8": [*ours, "--quantize", "int8"]}
    for name in options.llama_formats if options.llama_server else ():
        commands[f"llama.cpp {name}"] = [
            *(options.llama_server, "-m", f"{options.gguf}/{name}.gguf"),
            *("--mmproj", f"{options.gguf}/mmproj-{name}.gguf", "-t", threads, "-tb", threads),
            *("-np", "1", "-c", "2048", "--cache-ram", "0", "--no-warmup"),
            *options.llama_flags.split(),
        ]
    address = ["--host", "127.0.0.1", "--port", PORT]
    return {name: Launch([*command, *address]) for name, command in commands.items()}


async def ask_server(session: aiohttp.ClientSession, server: Server, file: bytes) -> int:
    url = f"data:image/jpeg;base64,{base64.b64encode(file).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 1, "temperature": 0}
    server.thaw()
    async with session.post(f"{server.url}/v1/chat/completions", json=body) as response:
        answer = await response.json()
    server.freeze()
    return answer["usage"]["prompt_tokens"]


def load_transformers(name: str, threads: int) -> Ask:
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    torch.set_num_threads(threads)
    processor = AutoProcessor.from_pretrained(name)
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)

    async def ask(file: bytes) -> int:
        image = Image.open(BytesIO(file))
        parts = [{"type": "image", "image": image}, {"type": "text", "text": QUESTION}]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": parts}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        with torch.inference_mode():
            model(**inputs, logits_to_keep=1).logits.argmax()
        return inputs["input_ids"].shape[1]

    return ask


async def compare(options: argparse.Namespace) -> None:
    log = Path(tempfile.mkdtemp()) / "servers.log"
    print(f"The servers log to {log}.", file=sys.stderr)
    async with AsyncExitStack() as stack:
        unhurried = aiohttp.ClientTimeout(total=None)
        session = aiohttp.ClientSession(timeout=unhurried, raise_for_status=True)
        await stack.enter_async_context(session)
        contenders = {"transformers float32": load_transformers(options.model, options.threads)}
        for name, launch in launches(options).items():
            server = ImageServer(launch, log)
            stack.push_async_callback(server.stop)
            await server.start()
            server.freeze()
            contenders[name] = partial(ask_server, session, server)
        times_s: dict[str, list[float]] = {name: [] for name in contenders}
        token_counts = {}
        for turn in range(options.rounds + 1):  # The first warms up.
            file = photo(*options.size, seed=turn)
            for name in list(contenders)[:: -1 if turn % 2 else 1]:
                started_s = time.perf_counter()
                token_counts[name] = await contenders[name](file)
                times_s[name].append(time.perf_counter() - started_s)
                print(f"{name}: {times_s[name][-1]:.2f} s", file=sys.stderr)
    medians_s = {name: statistics.median(each[1:]) for name, each in times_s.items()}
    best_s = min(each for name, each in medians_s.items() if not name.startswith("Ropeway"))
    print("| Engine | Prompt tokens | First token, s | Range | Lead |\n|---|--:|--:|--:|--:|")
    for name, (_, *timed_s) in times_s.items():
        print(
            f"| {name} | {token_counts[name]} | {medians_s[name]:.2f} | "
            f"{min(timed_s):.2f} to {max(timed_s):.2f} | {best_s / medians_s[name]:.2f} |"
        )
    if max(token_counts.values()) > 1.1 * min(token_counts.values()):
        raise SystemExit("The resolutions differ, so the leads mean nothing. Try another --size.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--llama-server", help="Without it, llama.cpp is left out.")
    parser.add_argument("--gguf", help="The folder of llama.cpp's files.")
    parser.add_argument("--llama-formats", nargs="+", default=["F16", "Q8_0"])
    parser.add_argument("--llama-flags", default="", help="More flags, such as '-fa off'.")
    parser.add_argument("--size", nargs=2, type=int, default=[2048, 1536], help="Width and height.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    asyncio.run(compare(parser.parse_args()))


if __name__ == "__main__":
    main()
