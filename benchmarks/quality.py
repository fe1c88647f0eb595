"""Prints how far each weight format's logprobs are from those of transformers in float32.

    python benchmarks/quality.py HuggingFaceTB/SmolLM2-360M-Instruct tests/data/prose.txt

It needs the `test` extra. The tests hold Ropeway to its quality targets with the same functions.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import transformers

from ropeway.compute.batch import Batch, Sampling, Segment
from ropeway.models.hub import find_model_folder
from ropeway.models.loader import load_executor

FORMATS = {
    "float32": {"dtype": "float32"},
    "bfloat16": {},
    "int8": {"quantize": "int8"},
    "int4": {"quantize": "int4"},
}


def read_token_ids(model, path, count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(find_model_folder(model))
    return tokenizer.encode(path.read_text("utf-8-sig"), truncation=True, max_length=count)


def reference_logprobs(model, texts):
    """For each text, given as token ids, the logprob of every token but the first."""
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        find_model_folder(model), dtype=torch.float32
    )

    @torch.inference_mode()
    def score(token_ids):
        logits = reference(token_ids[None]).logits[0, :-1]
        return -torch.nn.functional.cross_entropy(logits, token_ids[1:], reduction="none").numpy()

    return [score(torch.tensor(token_ids)) for token_ids in texts]


def ropeway_logprobs(model, texts, weight_format):
    """As `reference_logprobs`."""
    executor = load_executor(model, **FORMATS[weight_format])

    def score(token_ids):
        pages = range(-(-len(token_ids) // executor.page_tokens))
        segment = Segment(token_ids[:-1], 0, pages, token_ids[1:], Sampling())
        return np.array(executor.step(Batch([segment])).logprobs)

    return [score(token_ids) for token_ids in texts]


def compare(logprobs, reference):
    """The mean absolute difference, and the share by which perplexity rose."""
    differences = reference - logprobs
    return np.abs(differences).mean(), np.expm1(differences.mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a Hub id or a folder")
    parser.add_argument("files", nargs="+", type=Path, help="UTF-8 text files")
    parser.add_argument("--tokens", type=int, default=1000, help="how many to take from each file")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    arguments = parser.parse_args()

    try:
        texts = [read_token_ids(arguments.model, p, arguments.tokens) for p in arguments.files]
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"could not read a text: {error}")
    for path, token_ids in zip(arguments.files, texts, strict=True):
        if len(token_ids) < 2:
            parser.error(f"{path} gives fewer than 2 tokens")
    references = reference_logprobs(arguments.model, texts)
    print("| Weights | Text | Tokens | Mean absolute logprob difference | Perplexity | Change |")
    print("|---|---|--:|--:|--:|--:|")
    for weight_format in arguments.formats:
        scored = ropeway_logprobs(arguments.model, texts, weight_format)
        for path, logprobs, reference in zip(arguments.files, scored, references, strict=True):
            difference, rise = compare(logprobs, reference)
            print(
                f"| {weight_format} | {path.name} | {len(logprobs) + 1} | {difference:.2g} "
                f"| {np.exp(-logprobs.mean()):.2f} | {rise:+.2%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
