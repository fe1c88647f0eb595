"""Files that llama.cpp's own tools wrote. Each test needs its tool on the PATH."""

import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest
from huggingface_hub import snapshot_download
from ropeway.models.registry import record_program

from ropeway.compute.cpu.executor import CpuProgram
from ropeway.compute.cpu.machine import open_cpu
from ropeway.models.gguf.checkpoint import GgufCheckpoint
from ropeway.text.tokenizer import Tokenizer
from tests.support.gguf_files import Type, logprobs, random_tensors, write_folder, write_gguf

LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
# One process for all the folders, as the converter takes seconds to import.
CONVERT_EACH = """
import os, runpy, sys
script, *folders = sys.argv[1:]
sys.path.insert(0, os.path.dirname(script))
for folder in folders:
    sys.argv = [script, folder, "--outtype", "f32", "--outfile", f"{folder}.gguf"]
    runpy.run_path(script, run_name="__main__")
"""


def tool(name):
    return shutil.which(name) or pytest.skip(f"llama.cpp's {name} is not on the PATH")


def run(*command):
    finished = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert finished.returncode == 0, finished.stderr[-2000:]


@pytest.mark.parametrize(
    ("family", "quant", "types"),
    [
        ("llama", "Q4_K_M", {"Q4_K", "Q6_K"}),
        ("qwen2", "Q5_K_M", {"Q5_K", "Q6_K"}),
        ("qwen3", "Q4_K_S", {"Q4_K", "Q5_K"}),
        ("qwen3", "Q6_K", {"Q6_K"}),
        *(("llama", name, {name}) for name in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "F16")),
        ("qwen2", "BF16", {"BF16"}),
    ],
)
def test_quantized_files(tmp_path, family, quant, types):
    path = tmp_path / f"{quant}.gguf"
    run(tool("llama-quantize"), write_gguf(tmp_path / "source.gguf", family), path, quant, "1")
    tensors = gguf.GGUFReader(path).tensors
    assert types <= {tensor.tensor_type.name for tensor in tensors}

    floats = {t.name: (gguf.dequantize(t.data, t.tensor_type), Type.F32) for t in tensors}
    expected = logprobs(write_gguf(tmp_path / "floats.gguf", family, extra=floats), dtype="float32")
    np.testing.assert_array_equal(logprobs(path, dtype="float32"), expected)
    assert np.abs(logprobs(path) - expected).mean() < 0.06

    # Rows this short feel the 16 bytes that each has beside its weights.
    program = record_program(GgufCheckpoint(path), None)
    held_bytes = CpuProgram(program, open_cpu(1), "bfloat16", "bfloat16").weight_bytes
    assert held_bytes < 1.2 * path.stat().st_size


def test_converted_files_match_their_checkpoints(tmp_path):
    converter = tool("convert_hf_to_gguf.py")
    files = ["tokenizer.json", "tokenizer_config.json"]
    source = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    folders = []
    for family, scaling in {"llama": LLAMA3_SCALING, "qwen2": None, "qwen3": None}.items():
        tensors = random_tensors(family, tied=True, vocab_size=49152)
        folders.append(write_folder(tmp_path / family, family, tensors, rope_scaling=scaling))
        for name in files:
            shutil.copy(f"{source}/{name}", folders[-1])
    run(sys.executable, "-c", CONVERT_EACH, converter, *folders)

    chat = [{"role": "user", "content": "Ropeways carry 2,400 people an hour: naïve? 🚡"}]
    for folder in folders:
        path = folder.with_suffix(".gguf")
        expected = logprobs(folder, dtype="float32")
        np.testing.assert_allclose(logprobs(path, dtype="float32"), expected, atol=1e-4)
    embedded = GgufCheckpoint(folders[0].with_suffix(".gguf")).read_tokenizer()
    assert embedded.encode_chat(chat) == Tokenizer.from_folder(folders[0]).encode_chat(chat)
