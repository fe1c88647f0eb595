"""Folders as publishers save them must give the ids that their own files give."""

import json
import shutil
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import hf_hub_download, snapshot_download
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from ropeway.core.errors import ModelLoadError
from ropeway.text.tokenizer import Tokenizer
from tests.support.tokenizers import byte_level_backend, encode_chat, sentencepiece_backend

TEXTS = [
    "hello world",
    " one  two\n\n1234 + 56\r\n\t7",
    "a🦩뷁b 雨 é",
    "<s>one</s> two<s> three",
    "<|im_start|>user\nred<|im_end|><|endoftext|> <tool> x <pad>",
    "Total:  12\n\n3",
    "",
]
CHAT = [
    {"role": "system", "content": "one  2"},
    {"role": "user", "content": "雨 <b>&'"},
    {"role": "assistant", "content": " three\n\n4"},
    {"role": "user", "content": "five"},
]
BOS_TEMPLATE = """{{ bos_token }}{% for m in messages %}
    {% if m.role == 'nobody' %}{% continue %}{% endif %}
    {% generation %}[{{ m.role }}] {{ m.content | tojson }}{% endgeneration %}{{ eos_token }}
{% endfor %}"""
OTHER_TEMPLATE = "{% for m in messages %}{{ m.content }}|{% endfor %}"
GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
LLAMA = GENERIC | {"tokenizer_class": "LlamaTokenizer", "chat_template": BOS_TEMPLATE}


def published(name):
    commit = Path(hf_hub_download(name, "config.json")).parent.name
    return Path(snapshot_download(name, revision=commit, allow_patterns=["*.json", "merges.txt"]))


def save(folder, backend, files):
    backend.save(str(folder / "tokenizer.json"))
    for name, content in {"config.json": {"model_type": "llama"}, **files}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def assert_matches_transformers(folder):
    """Only its generic class runs `tokenizer.json` as saved."""
    reader = PreTrainedTokenizerFast if (folder / "tokenizer.json").exists() else AutoTokenizer
    ours, theirs = Tokenizer.from_folder(folder), reader.from_pretrained(folder)
    assert ours.eos_token_id == AutoTokenizer.from_pretrained(folder).eos_token_id
    for text in TEXTS:
        token_ids = theirs.encode(text)
        assert ours.encode(text) == token_ids
        assert ours.decode(token_ids) == theirs.decode(token_ids)
    assert (ours.chat_template is None) == (theirs.chat_template is None)
    if theirs.chat_template:
        expected = theirs.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
        assert encode_chat(ours, CHAT) == expected


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_published_tokenizers(name):
    folder = published(name)
    assert_matches_transformers(folder)
    saved = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert list(map(Tokenizer.from_folder(folder).encode, TEXTS)) == [
        saved.encode(text).ids for text in TEXTS
    ]


@pytest.mark.parametrize(
    "config",
    [
        LLAMA,
        LLAMA | {"legacy": True},
        LLAMA | {"add_prefix_space": False},
        LLAMA | {"add_bos_token": False, "add_eos_token": True},
        LLAMA | {"pad_token": {"__type": "AddedToken", "content": "<pad>", "lstrip": True}},
        LLAMA | {"additional_special_tokens": ["<tool>"]},
        LLAMA | {"added_tokens_decoder": {"400": {"content": "<tool>", "special": False}}},
        GENERIC | {"chat_template": BOS_TEMPLATE},
    ],
)
def test_sentencepiece_configs(tmp_path, config):
    files = {"tokenizer_config.json": config}
    assert_matches_transformers(save(tmp_path, sentencepiece_backend(), files))


def test_the_llama_class_over_a_byte_level_file(tmp_path):
    config = LLAMA | {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    files = {"tokenizer_config.json": config | {"unk_token": "<|endoftext|>"}}
    assert_matches_transformers(save(tmp_path, byte_level_backend(), files))


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": GENERIC, "chat_template.jinja": BOS_TEMPLATE},
        {"tokenizer_config.json": LLAMA, "chat_template.jinja": OTHER_TEMPLATE},
        {"tokenizer_config.json": LLAMA, "special_tokens_map.json": {"eos_token": "<unk>"}},
        {
            "tokenizer_config.json": GENERIC
            | {
                "chat_template": [
                    {"name": "tool_use", "template": BOS_TEMPLATE},
                    {"name": "default", "template": OTHER_TEMPLATE},
                ]
            }
        },
    ],
)
def test_which_file_wins(tmp_path, files):
    assert_matches_transformers(save(tmp_path, sentencepiece_backend(), files))


@pytest.mark.parametrize("config", [{}, {"add_bos_token": True, "add_prefix_space": True}])
def test_only_vocab_and_merges(tmp_path, config):
    for name in ("config.json", "vocab.json", "merges.txt"):
        shutil.copy(published("distilbert/distilgpt2") / name, tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "added_tokens.json").write_text('{"<tool>": 50257}')
    assert_matches_transformers(tmp_path)


def test_one_bos_when_tokenizer_and_template_both_add_it(tmp_path):
    files = {
        "tokenizer_config.json": GENERIC,
        "chat_template.json": {"chat_template": BOS_TEMPLATE},
    }
    tokenizer = Tokenizer.from_folder(save(tmp_path, sentencepiece_backend(), files))
    assert tokenizer.encode("one").count(1) == encode_chat(tokenizer, CHAT).count(1) == 1


def test_saved_truncation_is_ignored(tmp_path):
    backend = byte_level_backend()
    backend.enable_truncation(2)
    assert len(Tokenizer.from_folder(save(tmp_path, backend, {})).encode("one two three")) == 3


def test_files_saved_on_windows(tmp_path):
    files = {"tokenizer_config.json": GENERIC, "chat_template.jinja": BOS_TEMPLATE}
    clean = Tokenizer.from_folder(save(tmp_path, sentencepiece_backend(), files))
    for path in tmp_path.iterdir():
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert encode_chat(Tokenizer.from_folder(tmp_path), CHAT) == encode_chat(clean, CHAT)


def test_merges_saved_by_an_editor(tmp_path):
    (tmp_path / "vocab.json").write_text('{"a": 0, "b": 1, "ab": 2}', "utf-8-sig")
    merges = tmp_path / "merges.txt"
    merges.write_text("#version: 0.2\na b \n\n", "utf-8-sig", newline="\r\n")
    assert Tokenizer.from_folder(tmp_path).encode("abb") == [2, 1]
    for damaged in ("", "a b b", "a c"):
        merges.write_text(damaged)
        with pytest.raises(ModelLoadError, match=r"merges\.txt"):
            Tokenizer.from_folder(tmp_path)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_damaged_file_is_named(tmp_path, name):
    with pytest.raises(ModelLoadError, match=name):
        Tokenizer.from_folder(save(tmp_path, byte_level_backend(), {name: '{"cut": '}))


def test_a_folder_without_a_tokenizer(tmp_path):
    with pytest.raises(ModelLoadError, match="has no tokenizer"):
        Tokenizer.from_folder(tmp_path)
