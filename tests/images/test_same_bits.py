"""With any weights but bfloat16, an image gives the same bits on every instruction set."""

import pytest

from ropeway import GenerationRequest, InferenceEngine
from ropeway.compute.cpu import _native
from ropeway.models.loading import loader
from tests.support.random_vision import FAMILIES, asking, picture


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs(vision_model, family, monkeypatch):
    monkeypatch.setattr(loader, "calibration_samples", lambda *_: [[9, 2, 4, 8], [7, 3, 5]])
    messages = [asking("What?", picture(64, 24))]
    request = GenerationRequest(messages=messages, max_tokens=2, logprobs=3, seed=1)
    seen = []
    for threads, instruction_set in enumerate(_native.instruction_sets(), start=1):
        monkeypatch.setenv("ROPEWAY_INSTRUCTION_SET", instruction_set)
        with InferenceEngine.from_pretrained(
            vision_model(family)[0], quantize="int8", threads=threads, kv_cache_tokens=512
        ) as engine:
            result = engine.submit(request).result()
        seen.append((result.system_fingerprint, result.choices))
    assert seen[0][1][0].logprobs
    assert seen == seen[:1] * len(seen)
