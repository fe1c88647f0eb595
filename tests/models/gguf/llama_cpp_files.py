"""Has llama.cpp's converter and quantizer write the files of random numbers in tests/data/gguf.

python -m tests.models.gguf.llama_cpp_files path/to/convert_hf_to_gguf.py path/to/llama-quantize
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import sentencepiece

from tests.support.gguf_files import TEMPLATE, model_config, random_tensors, write_folder

FOLDER = Path(__file__).parents[2] / "data/gguf"
TOKENIZER_MODEL = FOLDER / "tokenizer.model"

# K-quants need rows of 256. Shorter rows get the older types, as they do in published files.
_SMALL = {
    "vocab_size": 300,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "head_dim": 16,
    "tie_word_embeddings": True,
}
_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
CONFIGS = {
    "llama-Q4_K_M": model_config("llama", **_SMALL, rope_scaling=_LLAMA3),
    "qwen2-Q4_0": model_config("qwen2", **_SMALL, hidden_size=64),
    "qwen3-Q5_K_M": model_config("qwen3", **_SMALL, rope_scaling=_YARN),
}
_RARER_TYPES = {"qwen2-Q4_0": ["attn_k=f16", "attn_v=bf16", "ffn_up=q4_1", "ffn_down=q5_1"]}


def write_original(folder, name, tensors=None):
    write_folder(folder, CONFIGS[name], tensors or random_tensors(CONFIGS[name]))
    shutil.copy(TOKENIZER_MODEL, folder)
    settings = {"chat_template": TEMPLATE, "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def _train_tokenizer():
    """With Llama 2's settings."""
    with TOKENIZER_MODEL.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(
                (FOLDER.parent / "prose.txt").read_text("utf-8").lower().split()
            ),
            model_writer=file,
            model_type="bpe",
            vocab_size=_SMALL["vocab_size"],
            byte_fallback=True,
            character_coverage=0.98,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
        )


def main(converter, quantizer):
    FOLDER.mkdir(exist_ok=True)
    _train_tokenizer()
    for name in CONFIGS:
        with tempfile.TemporaryDirectory() as scratch:
            folder, floats = write_original(Path(scratch) / name, name), f"{scratch}/floats.gguf"
            subprocess.check_call(
                [sys.executable, converter, folder, "--outtype", "f32", "--outfile", floats]
            )
            types = [
                word for rule in _RARER_TYPES.get(name, ()) for word in ("--tensor-type", rule)
            ]
            quant = name.partition("-")[2]
            subprocess.check_call([quantizer, *types, floats, FOLDER / f"{name}.gguf", quant, "1"])


if __name__ == "__main__":
    main(*sys.argv[1:])
