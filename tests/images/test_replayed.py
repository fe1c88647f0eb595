"""A replay of a chat with images, between replays of plain ones."""

from ropeway import GenerationRequest, InferenceEngine
from ropeway.models.loading.loader import load_executor
from ropeway.verify.replay import Expected, Replayer
from tests.support.random_vision import asking, picture


def test_each_is_what_generating_gives(vision_model):
    folder = vision_model("qwen3_5")[0]
    options = {"threads": 1, "kv_cache_tokens": 512}
    fields = {"max_tokens": 4, "logprobs": 0, "seed": 1}
    plain = GenerationRequest(prompt_token_ids=list(range(40, 80)), **fields)
    image = GenerationRequest(messages=[asking("What?", picture(64, 64))], **fields)
    replayer = Replayer(load_executor(folder, **options))
    with InferenceEngine.from_pretrained(folder, **options) as engine:
        for request in map(engine.prepare, (plain, image, plain)):
            result = engine.submit(request).result()
            replayed = replayer.replay(request, [Expected(result.text, result.token_ids, 99)])
            assert replayed.choices == result.choices
