"""Checks every architecture and tensor type on files that llama.cpp's own tools wrote.

    python -m tests.models.gguf.beside_llama_cpp SOURCE BIN [CASE...]

SOURCE holds llama.cpp's convert_hf_to_gguf.py, and BIN its programs. Small random checkpoints are
converted and quantized, and Ropeway must give llama.cpp's token ids and logprobs for each file.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import unicodedata
from pathlib import Path

import gguf
import numpy as np

from ropeway.core.errors import ModelLoadError
from ropeway.models.checkpoint.gguf import container
from ropeway.models.checkpoint.gguf.checkpoint import GgufCheckpoint
from ropeway.text.gguf_tokenizer import read_gguf_tokenizer
from tests.models.gguf import recordings
from tests.models.gguf.originals import CASES, TEXT, save_original
from tests.support.gguf_files import logprobs

MAX_FLOAT_ERROR = 0.01  # llama.cpp looks GELU up in a table of float16.
MAX_MEAN_INTEGER_ERROR, MAX_ERROR_RATIO = 0.1, 1.5

_MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
_TYPE_SETS = {
    "kernel-types": (
        *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
        *("IQ4_NL", "IQ4_XS", "MXFP4"),
    ),
    "expanded-types": container.EXPANDED_TYPES,
}
_VOCABULARIES = (
    *("gemma-4", "gpt-2", "llama-bpe", "llama-spm", "phi-3"),
    *("qwen2", "qwen35", "refact", "starcoder"),
)
# All in one process, which imports torch once. The converter knows a pre-tokenizer only by the ids
# that a published vocabulary gives, so it is told. It reads configs as they are written, because
# transformers has renamed fields that it needs.
_CONVERT = """
import json, logging, sys, traceback
logging.disable(logging.INFO)
sys.path.insert(0, sys.argv[1])
import convert_hf_to_gguf, conversion
conversion.ModelBase.load_hparams = staticmethod(
    lambda folder, *_, **__: json.loads((folder / "config.json").read_text())
)
for pre, arguments in json.loads(sys.argv[2]):
    conversion.TextModel.get_vocab_base_pre = lambda *_: pre
    sys.argv[1:] = arguments
    try:
        convert_hf_to_gguf.main()
    except Exception:
        traceback.print_exc(limit=-2)
"""


def run(*command):
    finished = subprocess.run(
        [*map(str, command)], capture_output=True, text=True, errors="replace"
    )
    if finished.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{finished.stderr[-600:]}")


class Check:
    """Files that are already in `folder` are not made again."""

    def __init__(self, source, programs, folder):
        self.source, self.programs, self.folder = source, programs, folder
        self.failures = []

    def convert(self, names):
        jobs = []
        for name in names:
            if not (path := self.folder / f"{name}.gguf").exists():
                original = save_original(name, self.folder / name)
                flags = ["--outtype", "f32", "--outfile", str(path), *CASES[name].flags]
                jobs.append((CASES[name].pre, [str(original), *flags]))
        if jobs:
            subprocess.check_call([sys.executable, "-c", _CONVERT, self.source, json.dumps(jobs)])

    def case(self, name):
        if name in CASES:
            self.architecture(name)
        elif name in _TYPE_SETS:
            self.types(name)
        else:
            self.vocabularies()

    def architecture(self, name):
        path = self.folder / f"{name}.gguf"
        token_ids, theirs = self.score(path)
        is_same = GgufCheckpoint(path).read_tokenizer().encode(TEXT) == token_ids
        self.report(f"{name}: {len(token_ids)} token ids", is_same)
        ours = logprobs(path, token_ids, dtype="float32")
        original = logprobs(self.folder / name, token_ids, dtype="float32")
        self.bound(f"{name}: most from llama.cpp", np.abs(ours - theirs).max(), MAX_FLOAT_ERROR)
        self.bound(f"{name}: most from the original", np.abs(ours - original).max(), 0.001)
        quant = CASES[name].quant
        self.integers(self.quantize(path, f"{name}-{quant}", quant))

    def types(self, name):
        """Each matrix of a file has another type."""
        path, importance = self.folder / "llama.gguf", self.folder / "importance.gguf"
        if not importance.exists():
            prose = Path(__file__).parents[2] / "data/prose.txt"
            sizes = ["-c", 64, "--chunks", 2, "-t", 1]
            run(self.programs / "llama-imatrix", "-m", path, "-f", prose, "-o", importance, *sizes)
        tensors = [f"blk.{layer}.{matrix}.weight" for layer in range(2) for matrix in _MATRICES]
        rules = [f"{t}={kind}" for t, kind in zip(tensors, _TYPE_SETS[name], strict=False)]
        flags = [word for rule in rules for word in ("--tensor-type", rule)]
        path = self.quantize(path, name, "Q8_0", "--imatrix", importance, *flags)
        missing = set(_TYPE_SETS[name]) - set(GgufCheckpoint(path).block_types)
        self.report(f"{name}: {' '.join(_TYPE_SETS[name])}", not missing)
        self.integers(path)

    def vocabularies(self):
        """Published ones, with the texts and ids that llama.cpp tests itself on."""
        for name in _VOCABULARIES:
            path = self.source / f"models/ggml-vocab-{name}.gguf"
            metadata, _ = container.read_files([container.File(path)])
            tokenizer = read_gguf_tokenizer(path, metadata.fields)[0]
            texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
            lines = Path(f"{path}.out").read_text().splitlines()
            are_same = [
                tokenizer.encode(text, add_special_tokens=False).ids == [*map(int, line.split())]
                for text, line in zip(texts, lines, strict=False)
                # Qwen's own tokenizer composes accents, as Ropeway does and llama.cpp does not.
                if "qwen" not in name or unicodedata.is_normalized("NFC", text)
            ]
            self.report(f"{name}: token ids of {len(are_same)} texts", set(are_same) == {True})

    def record(self, name):
        recording = recordings.describe(self.folder / f"{name}.gguf")
        path = recordings.write_file(recording, self.folder / f"{name}-recorded.gguf")
        recordings.save(name, recording, *self.score(path))

    def integers(self, path):
        """Each rounds its inputs in its own way, so both are held to the file in float32."""
        token_ids, theirs = self.score(path)
        exact = logprobs(path, token_ids, dtype="float32")
        their_error = np.abs(theirs - exact).mean()
        self.bound(f"{path.stem}: llama.cpp's mean error", their_error, MAX_MEAN_INTEGER_ERROR)
        our_error = np.abs(logprobs(path, token_ids) - exact).mean()
        self.bound(f"{path.stem}: Ropeway's mean error", our_error, MAX_ERROR_RATIO * their_error)

    def quantize(self, floats, name, quant, *flags):
        if not (path := self.folder / f"{name}.gguf").exists():
            run(self.programs / "llama-quantize", *flags, floats, path, quant, 1)
        return path

    def score(self, path):
        """llama.cpp's token ids for the text, and its logprob of each after the first."""
        results = path.with_suffix(".results")
        if not results.exists() or results.stat().st_mtime < path.stat().st_mtime:
            exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1, "-c", 512]
            exact += ["-ub", 16]  # Some builds would hand a larger batch to BLAS, in floats.
            run(self.programs / "llama-results", "-m", path, "-p", TEXT, "-o", results, *exact)
        found = {tensor.name: tensor.data for tensor in gguf.GGUFReader(results).tensors}
        token_ids = found["tokens"].tolist()
        logits = found["logits"].astype(np.float64).reshape(len(token_ids), -1)[:-1]
        totals = np.log(np.exp(logits).sum(axis=1))
        return token_ids, logits[range(len(logits)), token_ids[1:]] - totals

    def bound(self, what, error, most):
        self.report(f"{what}: {error:.5f}", error < most)

    def report(self, what, passed):
        print("ok    " if passed else "FAILED", what, flush=True)
        self.failures += [] if passed else [what]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("programs", type=Path)
    parser.add_argument("cases", nargs="*", default=[*CASES, *_TYPE_SETS, "vocabularies"])
    parser.add_argument("--folder", type=Path, help="Keep the files here, and use them again.")
    parser.add_argument("--record", action="store_true", help="Renew tests/data/gguf/recorded.")
    options = parser.parse_intermixed_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        check = Check(options.source, options.programs, options.folder or Path(scratch))
        check.convert({name if name in CASES else "llama" for name in options.cases})
        for name in options.cases:
            try:
                check.case(name)
                if options.record and name in CASES:
                    check.record(name)
            except (ModelLoadError, RuntimeError) as error:
                check.report(f"{name}: {error}", passed=False)
    return check.failures


if __name__ == "__main__":
    sys.exit(bool(main()))
