"""An embedded vocabulary must give the ids of the tokenizer that it was taken from."""

import json
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from tokenizers import Regex, normalizers, pre_tokenizers

from ropeway.text.gguf_tokenizer import read_gguf_tokenizer
from ropeway.text.tokenizer import Tokenizer
from tests.support.tokenizers import sentencepiece_backend

TEXTS = [
    "hello world, one two",
    "I'M sure they'll say:\n\n1. CamelCase/\n   2400  + 56789\r\n\t7 ",
    "a🦩뷁b 雨 e\u0301",
    "<|im_start|>user\nred<|im_end|><|endoftext|>",
    "",
    (Path(__file__).parents[2] / "data/prose.txt").read_text("utf-8"),
]


def embedded(backend, **fields):
    """As the converter stores it, with padding at the end."""
    saved = json.loads(backend.to_str())
    tokens = [backend.id_to_token(id_) for id_ in range(backend.get_vocab_size())]
    special_ids = {token["id"] for token in saved["added_tokens"]}
    fields = {
        "tokens": [*tokens, "<tool_call>", "[PAD]"],
        "token_type": [3 if id_ in special_ids else 1 for id_ in range(len(tokens))] + [4, 5],
        "merges": [" ".join(pair) for pair in saved["model"]["merges"]],
        **fields,
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    return Tokenizer(*read_gguf_tokenizer(Path("model.gguf"), metadata))


def published(name):
    return tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))


def assert_same_ids(ours, original):
    for text in TEXTS:
        token_ids = original.encode(text).ids
        assert ours.encode(text) == token_ids
        assert ours.decode(token_ids) == original.decode(token_ids, skip_special_tokens=False)


@pytest.mark.parametrize(
    ("name", "pre"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"), ("distilbert/distilgpt2", "gpt-2")],
)
def test_published_byte_level_tokenizers(name, pre):
    original = published(name)
    assert_same_ids(embedded(original, model="gpt2", pre=pre), original)


@pytest.mark.parametrize("pre", ["qwen2", "llama-bpe"])
def test_splitting_by_pattern(pre):
    """GPT-2's vocabulary has runs of digits and of newlines, so a wrong split shows."""
    from transformers.convert_slow_tokenizer import TikTokenConverter
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    original = published("distilbert/distilgpt2")
    pattern = PRETOKENIZE_REGEX if pre == "qwen2" else TikTokenConverter().pattern
    original.normalizer = normalizers.NFC() if pre == "qwen2" else None
    original.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    assert_same_ids(embedded(original, model="gpt2", pre=pre), original)


@pytest.mark.parametrize("kept_scores", [True, False])
def test_sentencepiece(kept_scores):
    original = sentencepiece_backend()
    size = original.get_vocab_size()
    scores = [-float(id_) if kept_scores else -1000.0 for id_ in range(size + 2)]
    ours = embedded(original, model="llama", merges=None, scores=scores, bos_token_id=1)
    assert_same_ids(ours, original)
    assert ours.encode("<tool_call></s>") == [1, size, 2]
    assert [ours.visible_bytes(id_) for id_ in (2, size, size + 1)] == [b"", b"<tool_call>", b""]


def test_phi3_takes_the_spaces_after_its_special_tokens():
    def pieces(name):
        tokens = ["<unk>", "<s>", "</s>", "<|user|>", "a", "▁"]
        fields = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 3, 3, 1, 1]}
        metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
        tokenizer = read_gguf_tokenizer(Path("model.gguf"), metadata | {"general.name": name})[0]
        return tokenizer.encode("<|user|>  a", add_special_tokens=False).ids

    assert pieces("Phi 3.5 Mini") == pieces("Llama") == [3, 5, 5, 5, 4]
    assert pieces("Phi-3.5-mini") == [3, 5, 4]


def test_scores_decide_which_pieces_merge():
    def pieces(scores):
        tokens = ["<unk>", "<s>", "</s>", "a", "b", "c", "ab", "bc"]
        fields = {"model": "llama", "tokens": tokens, "scores": scores, "add_space_prefix": False}
        metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
        tokenizer = read_gguf_tokenizer(Path("model.gguf"), metadata)[0]
        return tokenizer.encode("abc", add_special_tokens=False).tokens

    assert pieces([0] * 6 + [-1, -2]) == ["ab", "c"]
    assert pieces([0] * 6 + [-2, -1]) == ["a", "bc"]
