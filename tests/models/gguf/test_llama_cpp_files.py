"""Files that llama.cpp's own tools wrote, against the checkpoints that they were given."""

import gguf
import numpy as np
import pytest
import sentencepiece
import transformers

from ropeway.models.checkpoint.gguf.checkpoint import GgufCheckpoint
from tests.models.gguf.llama_cpp_files import CONFIGS, FOLDER, TOKENIZER_MODEL, write_original
from tests.support.gguf_files import TOKEN_IDS, logprobs, random_tensors
from tests.support.random_families import reference_logprobs
from tests.support.tokenizers import encode_chat


def stored_tensors(name):
    return gguf.GGUFReader(FOLDER / f"{name}.gguf").tensors


def test_the_files_have_every_type():
    types = {tensor.tensor_type.name for name in CONFIGS for tensor in stored_tensors(name)}
    legacy = {"Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"}
    assert types == {"F32", "F16", "BF16", *legacy, "Q4_K", "Q5_K", "Q6_K"}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_file_is_its_checkpoint_but_for_rounding(tmp_path, name):
    path, tensors = FOLDER / f"{name}.gguf", {}
    theirs = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in stored_tensors(name)}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 1)
    for tensor_name, original in random_tensors(CONFIGS[name]).items():
        values = GgufCheckpoint(path).weight(tensor_name, *original.shape).read().astype(np.float32)
        assert np.linalg.norm(values - original) < 0.1 * np.linalg.norm(original)
        # The converter moves some rows, and the line above shows that we move them back.
        expected = theirs[names.get_name(tensor_name, (".weight", ".bias"))]
        np.testing.assert_array_equal(np.sort(values, axis=0), np.sort(expected, axis=0))
        tensors[tensor_name] = values

    folder = write_original(tmp_path, name, tensors)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = reference_logprobs(model, TOKEN_IDS)[range(len(TOKEN_IDS) - 1), TOKEN_IDS[1:]]
    np.testing.assert_allclose(logprobs(path, dtype="float32"), expected, rtol=0, atol=1e-4)
    assert 0 < np.abs(logprobs(path) - expected).mean() < 0.06


def test_the_embedded_tokenizer_and_template():
    ours = GgufCheckpoint(FOLDER / "llama-Q4_K_M.gguf").read_tokenizer()
    original = sentencepiece.SentencePieceProcessor(str(TOKENIZER_MODEL))
    for text in [
        "the other  hand",
        " naïve?\n🚡",
        (FOLDER.parent / "prose.txt").read_text("utf-8"),
    ]:
        assert ours.encode(text) == original.encode(text, add_bos=True)
        chat = [{"role": "user", "content": text}]
        assert encode_chat(ours, chat) == original.encode(text, add_eos=True)
