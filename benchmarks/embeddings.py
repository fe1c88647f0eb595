"""Times an embedder on texts of mixed length, beside sentence-transformers and ONNX Runtime.

    pip install sentence-transformers && python benchmarks/embeddings.py

All run in this process, by turns, from strings to normalized vectors. The peers get texts sorted by
length, at whichever batch size is fastest for them.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer

from ropeway import InferenceEngine

PROSE = Path(__file__).parents[1] / "tests/data/prose.txt"
PEER_BATCH_SIZES = (4, 32)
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--onnx", default="Xenova/all-MiniLM-L6-v2", help="The same, exported.")
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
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
    main()
