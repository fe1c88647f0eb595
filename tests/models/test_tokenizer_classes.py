"""The class that a checkpoint names decides how text is split only if no file says."""

import json
import shutil

import pytest
import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
from transformers import AutoTokenizer

from ropeway.core.errors import ModelLoadError
from ropeway.text.tokenizer import Tokenizer
from tests.models.gguf.llama_cpp_files import TOKENIZER_MODEL
from tests.support.tokenizers import byte_level_backend, encode_chat, sentencepiece_backend

TEXTS = [
    "hello world, the other one",
    " one  two\n\n2400 + 56\r\n\t7 I'M",
    "a🦩뷁b 雨 e\u0301 नमस्ते a\u0316\u0317.",
    "<s>one</s> two<s> three<|im_end|>the<|endoftext|><bos>",
    "",
]


def write_configs(folder, model_type, **fields):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "tokenizer_config.json").write_text(json.dumps(fields))


def assert_same_ids(folder, theirs=None):
    ours, theirs = Tokenizer.from_folder(folder), theirs or AutoTokenizer.from_pretrained(folder)
    assert ours.eos_token_id == theirs.eos_token_id
    for text in TEXTS:
        token_ids = theirs.encode(text)
        assert ours.encode(text) == token_ids
        assert ours.decode(token_ids) == theirs.decode(token_ids)


def assert_runs_as_saved(folder, backend):
    ours = Tokenizer.from_folder(folder)
    assert list(map(ours.encode, TEXTS)) == [backend.encode(text).ids for text in TEXTS]


@pytest.fixture(scope="module")
def trained_on_the_texts():
    """It merges across every boundary, so any difference in splitting shows."""
    backend = byte_level_backend()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(TEXTS, trainer)
    return tokenizers.Tokenizer.from_str(
        json.dumps(json.loads(backend.to_str()) | {"added_tokens": []})
    )


@pytest.mark.parametrize(
    ("model_type", "class_name"),
    [
        ("qwen2", "Qwen2Tokenizer"),
        ("qwen2", "LlamaTokenizerFast"),
        ("qwen3", None),
        ("qwen3", "LlamaTokenizerFast"),
        ("qwen3_moe", "Qwen2TokenizerFast"),
        ("qwen3_5", "Qwen2Tokenizer"),
        ("qwen3_5_text", None),
        ("phi3", "GPT2Tokenizer"),
        ("smollm3", "PreTrainedTokenizerFast"),
        ("lfm2", None),
    ],
)
def test_byte_level_files(tmp_path, trained_on_the_texts, model_type, class_name):
    trained_on_the_texts.save(str(tmp_path / "tokenizer.json"))
    write_configs(tmp_path, model_type, tokenizer_class=class_name)
    assert_runs_as_saved(tmp_path, trained_on_the_texts)


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3", "qwen3_5"])
def test_qwen_with_only_vocab_and_merges(tmp_path, trained_on_the_texts, model_type):
    write_configs(tmp_path, model_type)
    trained_on_the_texts.save(str(tmp_path / "tokenizer.json"))
    theirs = AutoTokenizer.from_pretrained(tmp_path)  # It takes only the vocabulary and merges.
    (tmp_path / "tokenizer.json").unlink()
    trained_on_the_texts.model.save(str(tmp_path))
    assert_same_ids(tmp_path, theirs)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "phi3"])
def test_sentencepiece_files(tmp_path, model_type):
    sentencepiece_backend().save(str(tmp_path / "tokenizer.json"))
    listed = {"2": {"content": "</s>", "rstrip": True, "normalized": True}}
    fields = {"added_tokens_decoder": listed, "split_special_tokens": True, "eos_token": "</s>"}
    write_configs(tmp_path, model_type, tokenizer_class="LlamaTokenizer", **fields)
    assert_runs_as_saved(tmp_path, sentencepiece_backend())
    assert Tokenizer.from_folder(tmp_path).eos_token_id == 2


@pytest.mark.parametrize("legacy", [{}, {"legacy": True}, {"legacy": False}], ids=str)
@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_only_a_sentencepiece_model(tmp_path, model_type, legacy):
    shutil.copy(TOKENIZER_MODEL, tmp_path)
    (tmp_path / "added_tokens.json").write_text('{"<|im_end|>": 300}')
    fields = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "eos_token": "<|im_end|>"}
    write_configs(tmp_path, model_type, **fields, **legacy)
    assert_same_ids(tmp_path)


def test_a_sentencepiece_model_that_cannot_be_run_is_named(tmp_path):
    model = ModelProto.FromString(TOKENIZER_MODEL.read_bytes())
    model.trainer_spec.model_type = TrainerSpec.UNIGRAM
    (tmp_path / "tokenizer.model").write_bytes(model.SerializeToString())
    with pytest.raises(ModelLoadError, match=r"tokenizer\.model is not a SentencePiece BPE"):
        Tokenizer.from_folder(tmp_path)
    (tmp_path / "tokenizer.model").write_text("IQ== 0\n")
    with pytest.raises(ModelLoadError, match=r"tokenizer\.model"):
        Tokenizer.from_folder(tmp_path)


@pytest.mark.parametrize("in_files", [False, True])
def test_a_second_template_is_used_for_tools(tmp_path, in_files):
    templates = {
        "default": "{% for m in messages %}{{ m.content }}{% endfor %}",
        "tool_use": "{{ tools | tojson }}<tool_call>{{ messages[0].content }}",
    }
    byte_level_backend().save(str(tmp_path / "tokenizer.json"))
    listed = [{"name": name, "template": template} for name, template in templates.items()]
    write_configs(tmp_path, "llama", chat_template=listed)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    if in_files:
        theirs.save_pretrained(tmp_path)
        assert (tmp_path / "additional_chat_templates/tool_use.jinja").exists()
    chat = [{"role": "user", "content": "one"}]
    for tools in (None, [{"type": "function", "function": {"name": "two"}}]):
        expected = theirs.apply_chat_template(chat, tools=tools)["input_ids"]
        assert encode_chat(Tokenizer.from_folder(tmp_path), chat, tools=tools) == expected


@pytest.mark.parametrize(
    "fields", [{"added_tokens_decoder": []}, {"chat_template": [1]}, {"eos_token": {}}], ids=str
)
def test_a_config_of_the_wrong_form_is_named(tmp_path, fields):
    byte_level_backend().save(str(tmp_path / "tokenizer.json"))
    write_configs(tmp_path, "llama", **fields)
    with pytest.raises(ModelLoadError, match=r"tokenizer_config\.json"):
        Tokenizer.from_folder(tmp_path)
