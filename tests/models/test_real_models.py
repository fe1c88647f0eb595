"""The quality targets, on published weights and 1,000 tokens of prose."""

import functools
from pathlib import Path

import pytest

from benchmarks.quality import compare, read_token_ids, reference_logprobs, ropeway_logprobs

SMOLLM = "HuggingFaceTB/SmolLM2-360M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"
PROSE = Path(__file__).parents[1] / "data/prose.txt"


@functools.cache
def text_and_reference(model):
    token_ids = read_token_ids(model, PROSE, 1000)
    assert len(token_ids) == 1000
    return token_ids, reference_logprobs(model, [token_ids])[0]


@pytest.mark.parametrize(
    ("model", "weight_format", "max_difference", "max_perplexity_rise"),
    [
        pytest.param(SMOLLM, "float32", 0.001, 0.001, marks=pytest.mark.slow),
        pytest.param(SMOLLM, "bfloat16", 0.035, 0.005, marks=pytest.mark.slow),
        pytest.param(SMOLLM, "int8", 0.06, 0.005, marks=pytest.mark.slow),
        pytest.param(SMOLLM, "int8+kv8", 0.06, 0.005, marks=pytest.mark.slow),
        pytest.param(SMOLLM, "int4", 0.22, 0.06, marks=pytest.mark.slow),
        (DISTILGPT2, "float32", 0.001, 0.001),
        (DISTILGPT2, "bfloat16", 0.035, 0.005),
        (DISTILGPT2, "int8", 0.06, 0.005),
    ],
)
def test_logprobs_are_near_transformers(model, weight_format, max_difference, max_perplexity_rise):
    token_ids, reference = text_and_reference(model)
    difference, rise = compare(ropeway_logprobs(model, [token_ids], weight_format)[0], reference)
    assert difference <= max_difference
    assert rise <= max_perplexity_rise
