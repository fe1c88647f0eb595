"""Small models through the whole back end: on a GPU if there is one, or in the interpreter."""

from dataclasses import replace

import numpy as np
import pytest

from ropeway import Constraint, GenerationRequest, InferenceEngine
from ropeway.compute.batch import SAMPLE, Batch, Sampling, Segment
from ropeway.compute.cuda import layout
from ropeway.models.loading.loader import load_executor
from tests.support.random_families import VOCAB_SIZE, reference_logprobs, save_random_model

TEXT = np.random.default_rng(0).integers(VOCAB_SIZE, size=40).tolist()
OPTIONS = {"device": "cuda", "dtype": "float32", "kv_cache_tokens": 256}
ONE_LAYER = {"num_hidden_layers": 1}
FAMILIES = {
    "llama": ONE_LAYER,
    "gpt2": ONE_LAYER,
    "qwen2": {"num_hidden_layers": 2, "sliding_window": 7},
    "qwen3": ONE_LAYER,
    "mistral": ONE_LAYER | {"sliding_window": 9},
    "phi3": ONE_LAYER,
    "granitemoehybrid": ONE_LAYER | {"layer_types": ["attention"]},
    "smollm3": {"num_hidden_layers": 2, "no_rope_layer_interval": 2},
    "gemma3_text": {"num_hidden_layers": 2, "sliding_window": 6, "sliding_window_pattern": 2},
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save_random_model("llama", folder, **ONE_LAYER, eos_token_id=1)
    return folder


def scoring(executor, start, end, first_target):
    pages = range(2 * len(executor.cache_windows))
    targets = TEXT[max(start, first_target) + 1 : end + 1]
    return Segment(TEXT[start:end], start, pages, targets, Sampling())


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_transformers_with_the_same_bits_in_prefill_and_decode(tmp_path, family):
    model = save_random_model(family, tmp_path, **FAMILIES[family])
    executor = load_executor(tmp_path, max_model_len=64, **OPTIONS)
    whole = executor.step(Batch([scoring(executor, 0, 18, 15)])).logprobs
    expected = reference_logprobs(model, TEXT[:18])[range(15, 18), TEXT[16:19]]
    np.testing.assert_allclose(whole, expected, rtol=0, atol=1e-4)
    assert executor.step(Batch([scoring(executor, 17, 18, 0)])).logprobs == whole[2:]


def test_longropes_two_sets_of_factors_share_a_pass(tmp_path):
    model = save_random_model("phi3", tmp_path, **ONE_LAYER, original_max_position_embeddings=6)
    executor = load_executor(tmp_path, **OPTIONS)
    short, long = scoring(executor, 0, 6, 3), scoring(executor, 0, 7, 3)
    logprobs = executor.step(Batch([short, long._replace(page_ids=[2], is_long=True)])).logprobs
    expected = [reference_logprobs(model, TEXT[:n])[range(3, n), TEXT[4 : n + 1]] for n in (6, 7)]
    np.testing.assert_allclose(logprobs, np.concatenate(expected), rtol=0, atol=1e-4)
    assert executor.short_context_tokens == 6


def test_a_batch_too_large_for_one_pass_is_cut(llama, monkeypatch):
    executor = load_executor(llama, **OPTIONS)
    batch = Batch([scoring(executor, 0, 11, 5), scoring(executor, 11, 12, 0)])
    expected = executor.step(batch)
    monkeypatch.setattr(layout, "MAX_ROWS", 5)
    monkeypatch.setattr(layout, "MAX_TARGETS", 2)
    assert executor.step(batch) == expected


@pytest.mark.parametrize(
    "change",
    [
        {"token_ids": [VOCAB_SIZE]},
        {"token_ids": [-1]},
        {"targets": [VOCAB_SIZE]},
        {"targets": [1, 1]},
        {"page_ids": [16]},
        {"page_ids": [-1]},
        {"start_position": 16},
        {"sampling": Sampling(logit_bias=[(VOCAB_SIZE, 1.0)])},
        {"sampling": Sampling(top_logprob_count=21)},
    ],
    ids=str,
)
def test_no_bad_index_reaches_the_device(llama, change):
    segment = Segment([1], 0, [0], [SAMPLE], Sampling())._replace(**change)
    with pytest.raises(ValueError, match=r"out of range|more targets|at most"):
        load_executor(llama, **OPTIONS).step(Batch([segment]))


def test_the_engine_gives_the_cpus_tokens_however_it_runs(llama, tmp_path):
    """Run ahead, batched, with guesses, under a grammar, and with pages from the disk."""
    plain = GenerationRequest(prompt_token_ids=TEXT[:4] * 4 + TEXT[:2], max_tokens=4, logprobs=1)
    requests = [
        replace(plain, temperature=0),
        replace(plain, prompt_token_ids=TEXT[:3], seed=1, max_tokens=6),
        replace(
            plain, prompt_token_ids=TEXT[:2], seed=2, constraint=Constraint(regex="[a-c]x[de]")
        ),
    ]

    def run(these, **options):
        with InferenceEngine.from_pretrained(llama, **OPTIONS | options) as engine:
            results = engine.generate(these, progress=False)
            return [result.choices[0] for result in results], engine.kv_cache_pool

    together, _ = run(requests, speculate="off", state_dir=tmp_path)
    on_cpu, pool = run(requests, device="cpu", state_dir=tmp_path)
    assert ([c.token_ids for c in together], pool.disk_hit_tokens) == (
        [c.token_ids for c in on_cpu],
        0,
    )
    resumed, pool = run(requests[:1], speculate=llama, state_dir=tmp_path)
    assert (resumed, pool.disk_hit_tokens) == (together[:1], 16)


def test_a_step_that_ran_ahead_is_used_only_if_it_was_right(llama, monkeypatch):
    executor, sampling, pages = load_executor(llama, **OPTIONS), Sampling(top_logprob_count=0), [0]
    started, start = [], executor._start
    monkeypatch.setattr(executor, "_start", lambda batch: started.append(batch) or start(batch))

    def step(token_id, position, continues=False):
        segment = Segment([token_id], position, pages, [SAMPLE], sampling)
        return executor.step(Batch([segment], continues=continues))

    [sampled] = step(5, 0).token_ids
    expected = {token_id: step(token_id, 1) for token_id in (sampled, 6)}
    for token_id, pass_count in [(sampled, 2), (6, 3)]:
        started.clear()
        step(5, 0, continues=True)
        assert (step(token_id, 1), len(started)) == (expected[token_id], pass_count)
