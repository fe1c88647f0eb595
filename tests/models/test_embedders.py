"""Embedders and cross-encoders beside transformers, and the files that describe them."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from ropeway import InferenceEngine, InvalidRequestError, ModelLoadError
from ropeway.models.loading.hub import find_model_folder
from tests.support.random_embedders import (
    run_reference,
    save_random_embedder,
    text_of,
    write_json,
    write_modules,
)
from tests.support.random_families import edit_json

# They cross pages, tiles, blocks of keys and the rows of one pass.
TEXTS = [text_of(count, seed=count) for count in (1, 15, 0, 290, 33, 600, 7)]
POOLED = {
    "mean": lambda rows: rows.mean(axis=0),
    "max": lambda rows: rows.max(axis=0),
    "cls": lambda rows: rows[0],
    "lasttoken": lambda rows: rows[-1],
}
QWEN = {"num_key_value_heads": 1, "head_dim": 16, "tie_word_embeddings": False}
CLASSIFIER = {"auto_class": "AutoModelForSequenceClassification", "num_labels": 1}


def load(folder, **options):
    return InferenceEngine.from_pretrained(folder, **{"dtype": "float32", "threads": 2} | options)


@pytest.mark.parametrize(
    ("model_type", "fields", "mode", "pooling"),
    [
        ("bert", {}, "mean", None),
        ("bert", {}, "cls", {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}),
        ("xlm-roberta", {"type_vocab_size": 1}, "max", {"pooling_mode": "max"}),
        ("mpnet", {}, "mean", {"pooling_mode": ["mean"]}),
        ("qwen3", QWEN, "lasttoken", {"pooling_mode_lasttoken": True}),
        ("qwen3", QWEN, "mean", {"pooling_mode": "mean"}),
    ],
)
def test_vectors_match_and_have_the_same_bits_in_any_batch(
    tmp_path, model_type, fields, mode, pooling
):
    model, tokenizer = save_random_embedder(tmp_path, model_type, **fields)
    if pooling:
        write_modules(tmp_path, pooling)
    expected = [POOLED[mode](run_reference(model, tokenizer.encode(text))) for text in TEXTS]
    with load(tmp_path, prefill_token_budget=0) as engine:
        together = engine.embed(TEXTS)
        assert engine.stats.ticks == 1
    np.testing.assert_allclose(together, expected, atol=1e-4)
    with load(tmp_path, prefill_token_budget=50, threads=1) as engine:
        assert np.array_equal([engine.embed([text])[0] for text in TEXTS], together)
        assert np.array_equal(engine.embed(TEXTS[::-1])[::-1], together)
    for quantize, error in ((None, 0.02), ("int8", 0.05)):
        with load(tmp_path, quantize=quantize, dtype="bfloat16") as engine:
            rough = engine.embed(TEXTS)
            assert np.array_equal(engine.embed(TEXTS[3:5]), rough[3:5])
        assert np.linalg.norm(rough - together) < error * np.linalg.norm(together)


@pytest.mark.parametrize("model_type", ["bert", "xlm-roberta"])
def test_scores_match_with_the_longer_text_cut_first(tmp_path, model_type):
    model, tokenizer = save_random_embedder(tmp_path, model_type, **CLASSIFIER)
    write_json(tmp_path / "tokenizer_config.json", {"model_max_length": 64})
    tokenizer.enable_truncation(64)
    with load(tmp_path) as engine:
        for query in (text_of(4), text_of(50)):
            logits = [run_reference(model, tokenizer.encode(query, text))[0] for text in TEXTS]
            scores = engine.rerank(query, TEXTS, truncate=True)
            np.testing.assert_allclose(scores, 1 / (1 + np.exp(-np.array(logits))), atol=1e-5)


def test_prompts_dense_layers_normalization_and_the_limit(tmp_path):
    model, tokenizer = save_random_embedder(tmp_path, "bert")
    write_modules(tmp_path, {"pooling_mode": "mean", "include_prompt": False}, "Dense", "Normalize")
    weight, bias = (np.random.default_rng(0).normal(0, 0.1, s).astype("f4") for s in ((20, 72), 20))
    write_json(tmp_path / "2_Dense/config.json", {"in_features": 72, "out_features": 20})
    save_file(
        {"linear.weight": weight, "linear.bias": bias}, tmp_path / "2_Dense/model.safetensors"
    )
    prompts = {"prompts": {"query": "q r ", "document": "d "}, "default_prompt_name": "document"}
    write_json(tmp_path / "config_sentence_transformers.json", prompts)
    write_json(
        tmp_path / "sentence_bert_config.json", {"max_seq_length": 64, "do_lower_case": True}
    )
    tokenizer.enable_truncation(64)

    def expected(prompt, text, dimensions=20):
        rows = run_reference(model, tokenizer.encode(prompt + text))[1 + len(prompt.split()) :]
        vector = np.tanh(weight @ rows.mean(axis=0) + bias)[:dimensions]
        return pytest.approx(vector / np.linalg.norm(vector), abs=1e-5)

    with load(tmp_path) as engine:
        assert engine.embed(["A b"])[0] == expected("d ", "a b")
        assert engine.embed(["a"], prompt_name="query", dimensions=5)[0] == expected("q r ", "a", 5)
        assert engine.embed([text_of(61)])[0] == expected("d ", text_of(61))
        for count, size in ((62, "65"), (500, "503"), (50_000, r"at least \d+")):
            assert engine.embed([text_of(count)], truncate=True)[0] == expected("d ", text_of(61))
            with pytest.raises(
                InvalidRequestError, match=rf"is 64 tokens.*input\[1\]` has {size}\."
            ):
                engine.embed(["a", text_of(count)])
        assert engine.embed([]).shape == (0, 20)
        ids = [0, *[5] * 99, 2]
        assert np.array_equal(engine.embed([ids], truncate=True), engine.embed([[*ids[:63], 2]]))


def test_a_quantized_copy_follows_its_dense_layer_and_runs_alone(tmp_path):
    save_random_embedder(folder := tmp_path / "m", "mpnet", num_attention_heads=18)
    write_modules(folder, {}, "Dense")
    dense = {"out_features": 72, "bias": False, "activation_function": "torch.nn.Identity"}
    write_json(folder / "2_Dense/config.json", dense)

    def embed(sign=None):
        if sign:
            weights = {"linear.weight": sign * np.eye(72, dtype="f4")}
            save_file(weights, folder / "2_Dense/model.safetensors")
        with load(folder, quantize="int8") as engine:
            return engine.embed(TEXTS[:2])

    assert np.array_equal(-embed(sign=1), last := embed(sign=-1))
    shutil.rmtree(folder)
    assert np.array_equal(embed(), last)


def test_what_would_change_the_vectors_is_refused_by_name(tmp_path):
    def refused(words, **options):
        with pytest.raises(ModelLoadError, match=words):
            load(tmp_path, **options)

    save_random_embedder(tmp_path, "bert")
    refused("bert has pooling for embeddings or reranking", device="cuda")
    write_modules(tmp_path, {"pooling_mode_weightedmean_tokens": True})
    refused("weightedmean")
    write_modules(tmp_path, {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True})
    refused(r'\["cls", "mean"\]')
    write_modules(tmp_path, {}, "LayerNorm")
    refused("models.LayerNorm, but")
    write_modules(tmp_path, {}, "Normalize", "Dense")
    refused("in that order")
    write_json(tmp_path / "modules.json", [{"path": "../x", "type": "sentence_transformers.Dense"}])
    refused("outside its folder")
    (tmp_path / "modules.json").unlink()
    edit_json(tmp_path / "config.json", architectures=["BertForSequenceClassification"])
    refused("2 labels")
    edit_json(tmp_path / "config.json", position_embedding_type="alibi")
    refused("position_embedding_type")


@pytest.mark.parametrize(("quantize", "least_cosine"), [(None, 0.9995), ("int8", 0.995)])
def test_a_published_embedder(quantize, least_cosine):
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = ["A ropeway never stops.", "Où est la gare ? 駅はどこですか", "def f(x): return x + 1"]
    folder = find_model_folder(name)
    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    with InferenceEngine.from_pretrained(name, quantize=quantize) as engine:
        assert engine.model.max_model_len == 256
        for text, vector in zip(texts, engine.embed(texts), strict=True):
            mean = model(**tokenizer(text, return_tensors="pt"))[0][0].mean(0).detach().numpy()
            assert vector @ mean / np.linalg.norm(mean) > least_cosine
