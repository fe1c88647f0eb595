"""Times an embedder on texts of mixed length, beside three other engines.

    pip install sentence-transformers
    python benchmarks/embeddings.py --llama-server PATH --gguf F16.gguf Q8_0.gguf

All run by turns, from strings to normalized vectors, and all but llama.cpp in this process. The
peers get texts sorted by length, at whichever batch size is fastest for them.
"""

import argparse
import base64
import random
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from processes import free_port
from sentence_transformers import SentenceTransformer

from ropeway import InferenceEngine

PROSE = Path(__file__).parents[1] / "tests/data/prose.txt"
PEER_BATCH_SIZES = (4, 32)
LLAMA_SLOT_COUNTS = (1, 4)
ONNX_FILES = {"float32": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}

Embed = Callable[[list[str]], np.ndarray]


def mixed_texts(count: int) -> list[str]:
    """From 4 to 180 words, with as many in each doubling of the length."""
    words, rng = PROSE.read_text("utf-8").split(), random.Random(0)
    lengths = [round(4 * 45 ** rng.random()) for _ in range(count)]
    starts = [rng.randrange(len(words) - length) for length in lengths]
    return [" ".join(words[s : s + n]) for s, n in zip(starts, lengths, strict=True)]


def onnx_embedder(
    path: str, reference: SentenceTransformer, threads: int
) -> Callable[..., np.ndarray]:
    """For a model that takes the mean of its tokens."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def embed(texts: list[str], batch_size: int) -> np.ndarray:
        order, means = np.argsort([len(text) for text in texts]), []
        for start in range(0, len(texts), batch_size):
            batch = [texts[i] for i in order[start : start + batch_size]]
            tokens = reference.tokenizer(batch, padding=True, truncation=True, return_tensors="np")
            feeds = {each.name: tokens[each.name] for each in session.get_inputs()}
            mask = tokens["attention_mask"].astype(np.float32)
            means.append(np.einsum("btd,bt->bd", session.run(None, feeds)[0], mask))
        vectors = np.concatenate(means)[np.argsort(order)]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


@contextmanager
def llama_embedder(command: list[str], slot_count: int) -> Iterator[Embed]:
    """It batches a text from each slot. An idle server uses no CPU."""
    port = free_port()
    flags = f"--embedding --host 127.0.0.1 --port {port} -np {slot_count} -c {512 * slot_count}"
    flags += " --cache-ram 0 --log-disable"

    def embed(texts: list[str]) -> np.ndarray:
        order = np.argsort([len(text) for text in texts])
        body = {"input": [texts[i] for i in order], "encoding_format": "base64"}
        data = client.post("/v1/embeddings", json=body).raise_for_status().json()["data"]
        vectors = [np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in data]
        return np.array(vectors)[np.argsort(order)]

    with (
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None) as client,
        subprocess.Popen([*command, *flags.split()]) as process,
    ):
        try:
            while process.poll() is None:
                with suppress(httpx.HTTPError):
                    client.get("/health").raise_for_status()
                    break
                time.sleep(0.1)
            else:
                raise SystemExit(f"llama-server exited with status {process.returncode}.")
            yield embed
        finally:
            process.kill()


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--onnx", default="Xenova/all-MiniLM-L6-v2", help="The same, exported.")
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--llama-server", help="Without it, llama.cpp is left out.")
    parser.add_argument("--gguf", nargs="+", type=Path, default=[], help="The same, converted.")
    parser.add_argument("--llama-flags", default="", help="More flags, such as '-fa off'.")
    return parser.parse_args()


def compare(options: argparse.Namespace, servers: ExitStack) -> None:
    texts = mixed_texts(options.texts)
    torch.set_num_threads(options.threads)
    reference = SentenceTransformer(options.model, device="cpu")
    peers = {"sentence-transformers float32": partial(reference.encode, normalize_embeddings=True)}
    for width, file in ONNX_FILES.items():
        path = hf_hub_download(options.onnx, file)
        peers[f"ONNX Runtime {width}"] = onnx_embedder(path, reference, options.threads)
    contenders: dict[tuple[str, int], Embed] = {
        (name, size): partial(embed, batch_size=size)
        for name, embed in peers.items()
        for size in PEER_BATCH_SIZES
    }
    for file in options.gguf if options.llama_server else ():
        flags = f"-t {options.threads} -tb {options.threads} {options.llama_flags}"
        for count in LLAMA_SLOT_COUNTS:
            server = llama_embedder([options.llama_server, "-m", str(file), *flags.split()], count)
            contenders[f"llama.cpp {file.stem}", count] = servers.enter_context(server)
    for width, form in (("float32", "dtype"), ("bfloat16", "dtype"), ("int8", "quantize")):
        load = {"threads": options.threads, form: width}
        engine = InferenceEngine.from_pretrained(options.model, **load)
        contenders[f"Ropeway {width}", 0] = partial(engine.embed, truncate=True)

    rates: dict[tuple[str, int], list[float]] = {key: [] for key in contenders}
    vectors = {}
    for _ in range(options.rounds):
        for key, embed in contenders.items():
            embed(texts[:16])  # Meanwhile the last one's threads stop spinning.
            started_s = time.perf_counter()
            vectors[key] = embed(texts)
            rates[key].append(len(texts) / (time.perf_counter() - started_s))
    expected = next(iter(vectors.values()))
    print("| Engine | Batch | Texts a second | Range | Least cosine |\n|---|--:|--:|--:|--:|")
    for name in dict.fromkeys(name for name, _ in rates):
        key = max((k for k in rates if k[0] == name), key=lambda k: statistics.median(rates[k]))
        cosines = (vectors[key] * expected).sum(axis=1) / np.linalg.norm(vectors[key], axis=1)
        print(
            f"| {name} | {key[1] or 'packed'} | {statistics.median(rates[key]):.0f} | "
            f"{min(rates[key]):.0f} to {max(rates[key]):.0f} | {cosines.min():.5f} |"
        )


if __name__ == "__main__":
    with ExitStack() as stack:
        compare(parse_options(), stack)
