"""Every architecture, against the logprobs that llama.cpp gave for the same file."""

import os
import warnings

import numpy as np
import pytest

from ropeway.compute.cpu.blocks import grouped_shape
from ropeway.compute.program import multiplied_matrices
from ropeway.core.errors import ModelLoadError
from ropeway.models.checkpoint.gguf.architectures.registry import ARCHITECTURES
from ropeway.models.checkpoint.gguf.checkpoint import GgufCheckpoint
from ropeway.models.families.registry import record_program
from tests.models.gguf import beside_llama_cpp, recordings
from tests.models.gguf.originals import CASES
from tests.support.executor_driver import open_driver
from tests.support.gguf_files import Type, logprobs


def test_each_has_a_recording():
    assert {recordings.load(name)["architecture"] for name in CASES} == set(ARCHITECTURES)


@pytest.mark.parametrize("name", CASES)
def test_floats_give_the_recorded_logprobs(tmp_path, name):
    recording = recordings.load(name)
    path = recordings.write_file(recording, tmp_path / "model.gguf")
    ours = logprobs(path, recording["token_ids"], dtype="float32", threads=1)
    assert np.abs(ours - recording["logprobs"]).max() < beside_llama_cpp.MAX_FLOAT_ERROR
    path.unlink()


@pytest.mark.parametrize("name", ["gpt2", "lfm2", "qwen35moe-fused", "granitehybrid-experts"])
def test_matrices_that_are_cut_or_reordered_stay_in_their_blocks(tmp_path, name):
    recording = recordings.load(name)
    path = recordings.write_file(recording, tmp_path / "model.gguf", Type.Q8_0)
    program = record_program(GgufCheckpoint(path))
    for matrix in (matrix for op in program.ops for matrix in multiplied_matrices(op)):
        assert grouped_shape(matrix) or "gate_inp" in matrix.weights[0].name
    ours = logprobs(path, recording["token_ids"], threads=1)
    assert np.abs(ours - recording["logprobs"]).mean() < beside_llama_cpp.MAX_MEAN_INTEGER_ERROR


@pytest.mark.parametrize(
    ("name", "kind"),
    [("gpt-oss", Type.MXFP4), ("gemma4-experts", Type.Q5_1), ("qwen35moe-fused", Type.Q8_0)],
)
def test_experts_in_blocks_give_the_same_bits_alone_and_batched(tmp_path, name, kind):
    recording = recordings.load(name)
    path = recordings.write_file(recording, tmp_path / "model.gguf", kind)
    text = np.random.default_rng(0).integers(256, size=120).tolist()  # An expert gets two passes.
    options = {"dtype": "bfloat16", "kv_cache_tokens": 512}
    [whole] = open_driver(path, threads=1, **options).logprobs([text], [len(text)])
    texts = [text, text[::-1][:30], text[:20]]
    chunked, _, stepped = open_driver(path, threads=3, **options).logprobs(texts, [23, 9, 1])
    assert np.isfinite(whole).all()
    np.testing.assert_array_equal(chunked, whole)
    np.testing.assert_array_equal(stepped, whole[:20])


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("qwen35", "ssm.inner_size", 2**32 - 8, "has the shape"),
        ("gpt-oss", "rope.freq_base", 1.0, "rope_theta"),
    ],
)
def test_a_damaged_setting_is_refused(tmp_path, name, key, value, message):
    recording = recordings.load(name)
    recording["settings"][key] = value
    path = recordings.write_file(recording, tmp_path / "model.gguf")
    with pytest.raises(ModelLoadError, match=message):
        record_program(GgufCheckpoint(path))


def test_beside_llama_cpp_itself():
    folders = [os.environ.get(f"LLAMA_CPP_{name}") for name in ("SOURCE", "BIN")]
    if not all(folders):
        reason = "NOT CHECKED AGAINST llama.cpp ITSELF. Set LLAMA_CPP_SOURCE and LLAMA_CPP_BIN."
        warnings.warn(reason, stacklevel=1)
        pytest.skip(reason)
    assert beside_llama_cpp.main(folders) == []
