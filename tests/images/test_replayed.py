"""A replay of a chat with images, between replays of plain ones."""

import pytest

from ropeway import GenerationRequest, InferenceEngine
from ropeway.models.loading.loader import load_executor
from ropeway.verify.replay import Expected, Replayer
from tests.support.random_vision import FAMILIES, asking, picture


@pytest.mark.parametrize("family", FAMILIES)
def test_each_is_what_generating_gives(vision_model, family):
    folder = vision_model(family)[0]
    options = {"threads": 1, "kv_cache_tokens": 512}
    fields = {"max_tokens": 4, "logprobs": 0, "seed": 1}
    plain = GenerationRequest(prompt_token_ids=list(range(40, 80)), **fields)
    images = [
        GenerationRequest(messages=[asking("What?", picture(64, 24, seed))], **fields)
        for seed in (1, 2)
    ]
    executor = load_executor(folder, **options)
    executor.full_speed_tokens = 20  # A chunk would end within an image.
    replayer = Replayer(executor)
    with InferenceEngine.from_pretrained(folder, **options) as engine:
        for request in map(engine.prepare, (plain, *images, plain)):
            result = engine.submit(request).result()
            replayed = replayer.replay(request, [Expected(result.text, result.token_ids, 99)])
            assert replayed.choices == result.choices
