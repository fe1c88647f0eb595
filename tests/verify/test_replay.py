"""Whatever is guessed, a replay gives what generating gives."""

import random
from dataclasses import replace

import pytest

from ropeway import Constraint, GenerationRequest, InferenceEngine
from ropeway.models.loading.loader import load_executor
from ropeway.verify.replay import Expected, Replayer
from tests.support.fake_executor import TOKENIZER, FakeExecutor, ScriptedExecutor
from tests.support.lora_files import write_tiny_adapter
from tests.support.tiny_models import write_tiny_model

FIELDS = [
    {"temperature": 0},
    {"n": 3, "logprobs": 2, "prompt_logprobs": 1, "top_p": 0.9},
    {"repetition_penalty": 1.3, "frequency_penalty": 1, "logit_bias": {70: 5}, "min_tokens": 9},
    {"constraint": Constraint(regex="[a-z雨 ]{20,30}")},
    {"stop": ["e", "ab"]},
    {"max_tokens": 0, "prompt_logprobs": 0},
]


def assert_replays(make_executor, fields):
    """The replayer goes from request to request, so each finds the pages of the one before."""
    replayer, rng = Replayer(make_executor()), random.Random(0)
    with InferenceEngine(make_executor()) as engine:
        for seed, each in enumerate(fields):
            prompt = "red green " * rng.randrange(1, 20)
            request = engine.prepare(
                GenerationRequest(prompt, seed=seed, **{"max_tokens": 40} | each)
            )
            result = replace(engine.submit(request).result(), usage=None, request_id="")
            for hints in (
                lambda c: (c.text, c.token_ids),
                lambda c: (c.text, ()),
                lambda c: (c.text, [t if rng.random() < 0.9 else 10**9 for t in c.token_ids]),
            ):
                expected = [Expected(*hints(choice), 1000) for choice in result.choices]
                replayed = replayer.replay(request, expected)
                assert replace(replayed, usage=None, request_id="") == result


@pytest.mark.parametrize(
    "layout",
    [{}, {"windows": (None, 20)}, {"slot_count": 2}, {"windows": (), "slot_count": 1}],
    ids=str,
)
def test_with_any_kind_of_state(layout):
    # The fake model raises if a page or a slot holds what another text left there.
    assert_replays(lambda: FakeExecutor(vocab_size=1000, **layout), FIELDS[:3] + FIELDS[4:])


def test_on_the_kernels_with_an_adapter(tmp_path, monkeypatch):
    monkeypatch.setenv("ROPEWAY_CACHE_DIR", str(tmp_path / "cache"))
    model = write_tiny_model(tmp_path / "model", "llama", eos_token_id=0)
    lora = {"a": write_tiny_adapter(tmp_path / "adapter", model)}
    fields = [*FIELDS, {"adapter": "a"}, {}]
    assert_replays(lambda: load_executor(model, lora=lora, threads=1, kv_cache_tokens=256), fields)


@pytest.mark.parametrize("respelled_at", [None, 100])
def test_text_alone_takes_few_steps_even_if_it_tokenizes_otherwise(respelled_at):
    script = TOKENIZER.encode("one two red green " * 50)
    if respelled_at:
        letters = TOKENIZER.token_bytes(script[respelled_at]).decode()
        script[respelled_at : respelled_at + 1] = [TOKENIZER.encode(c)[0] for c in letters]
        assert TOKENIZER.encode(TOKENIZER.decode(script)) != script
    executor, steps = ScriptedExecutor(script), []
    executor.before_step = steps.append
    with InferenceEngine(executor) as engine:
        request = engine.prepare(GenerationRequest("one two"))
    result = Replayer(executor).replay(request, [Expected(TOKENIZER.decode(script), (), 1000)])
    assert result.token_ids[:-1] == script
    assert len(steps) <= len(script) / 16
