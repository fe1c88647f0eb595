"""Prints how far each weight format's logprobs are from those of transformers in float32.

    python benchmarks/quality.py HuggingFaceTB/SmolLM2-360M-Instruct tests/data/prose.txt

A GGUF file is compared with Ropeway's own float32 run of the same file.

It needs the `test` extra. The tests hold Ropeway to its quality targets with the same functions.
"""

import argparse
from pathlib import Path

import numpy as np

from ropeway.compute.batch import NO_SLOT, Batch, Sampling, Segment
from ropeway.models.loading.loader import load_executor
from ropeway.models.loading.opening import open_checkpoint

FORMATS = {
    "float32": {"dtype": "float32"},
    "bfloat16": {},
    "int8": {"quantize": "int8"},
    "int8+kv8": {"quantize": "int8", "kv_cache_dtype": "int8"},
    "int4": {"quantize": "int4"},
}


def read_token_ids(model, path, count):
    tokenizer = open_checkpoint(model, None).read_tokenizer()
    return tokenizer.encode(path.read_text("utf-8-sig"))[:count]


def reference_logprobs(model, texts):
    """For each text, given as token ids, the logprob of every token but the first."""
    path = open_checkpoint(model, None).path
    if path.is_file():
        return ropeway_logprobs(model, texts, "float32")
    import torch
    import transformers

    reference = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)

    @torch.inference_mode()
    def score(token_ids):
        logits = reference(token_ids[None]).logits[0, :-1]
        return -torch.nn.functional.cross_entropy(logits, token_ids[1:], reduction="none").numpy()

    return [score(torch.tensor(token_ids)) for token_ids in texts]


def ropeway_logprobs(model, texts, weight_format):
    """As `reference_logprobs`."""
    executor = load_executor(model, max_model_len=max(map(len, texts)), **FORMATS[weight_format])

    def score(token_ids):
        pages = range(-(-len(token_ids) // executor.page_tokens) * len(executor.cache_windows))
        slot = 0 if executor.state_slot_count else NO_SLOT
        segment = Segment(token_ids[:-1], 0, pages, token_ids[1:], Sampling(), state_slot=slot)
        if executor.short_context_tokens:
            segment = segment._replace(is_long=len(token_ids) > executor.short_context_tokens)
        return np.array(executor.step(Batch([segment])).logprobs)

    return [score(token_ids) for token_ids in texts]


def compare(logprobs, reference):
    """The mean absolute difference, and the share by which perplexity rose."""
    differences = reference - logprobs
    return np.abs(differences).mean(), np.expm1(differences.mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a Hub id, a folder or a GGUF file")
    parser.add_argument("files", nargs="+", type=Path, help="UTF-8 text files")
    parser.add_argument("--tokens", type=int, default=1000, help="how many to take from each file")
    parser.add_argument("--formats", nargs="+", choices=FORMATS)
    arguments = parser.parse_args()
    stored_types = "/".join(open_checkpoint(arguments.model, None).block_types)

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
    for weight_format in arguments.formats or (["bfloat16"] if stored_types else FORMATS):
        scored = ropeway_logprobs(arguments.model, texts, weight_format)
        for path, logprobs, reference in zip(arguments.files, scored, references, strict=True):
            difference, rise = compare(logprobs, reference)
            print(
                f"| {stored_types or weight_format} | {path.name} | {len(logprobs) + 1} "
                f"| {difference:.2g} | {np.exp(-logprobs.mean()):.2f} | {rise:+.2%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
