"""Every way in takes every sampling field, and a seed of -1 asks for a random one.

The fake model's tokens depend on the seed.
"""

import json

import pytest

from ropeway import GenerationRequest, InferenceEngine
from ropeway.core.sampling import SAMPLING_FIELDS
from tests.support.fake_executor import FakeExecutor
from tests.support.triton_in_process import LANGUAGE_MODEL, kserve

CHAT = [{"role": "user", "content": "red"}]
# Within every range, and no field's default.
VALUES = {name: {int: 3, float: 0.25}[f.range.kind] for name, f in SAMPLING_FIELDS.items()}


def distinct_answers(ask):
    return [len({ask(seed) for _ in range(3)}) for seed in (-1, -2)]


def fields_of(sampling):
    return {name: getattr(sampling, name) for name in VALUES}


def test_in_the_library():
    executor, seen = FakeExecutor(vocab_size=1000), []
    executor.before_step = lambda batch: seen.extend(s.sampling for s in batch.segments)
    with InferenceEngine(executor) as engine:
        engine.submit(GenerationRequest("red", max_tokens=1, **VALUES)).result()
        assert fields_of(seen[0]) == VALUES

        def ask(seed):
            request = GenerationRequest("red", max_tokens=12, ignore_eos=True, seed=seed)
            return tuple(engine.submit(request).result().token_ids)

        assert distinct_answers(ask) == [3, 1]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("completions", {"prompt": "red", "max_tokens": 1}),
        ("chat/completions", {"messages": CHAT, "max_tokens": 1}),
        ("responses", {"input": "red"}),
        ("messages", {"messages": CHAT, "max_tokens": 1}),
    ],
)
def test_in_each_dialect(server, path, body):
    def ask(seed):
        with server.submissions() as submitted:
            server.http.post(f"/v1/{path}", json=body | VALUES | {"model": "fake", "seed": seed})
        assert fields_of(submitted[0]) == VALUES
        return submitted[0].seed

    assert distinct_answers(ask) == [3, 1]


def test_over_tritons_protocol():
    executor, seen = FakeExecutor(vocab_size=1000), []
    executor.before_step = lambda batch: seen.extend(s.sampling for s in batch.segments)
    with kserve(engine=InferenceEngine(executor)) as server:

        def ask(seed, **fields):
            parameters = {"max_tokens": 12, "ignore_eos": True, "seed": str(seed), **fields}
            body = {"text_input": "red", "parameters": parameters}
            answer = server.fetch(f"/v2/models/{LANGUAGE_MODEL}/generate", body)[1]
            return json.loads(answer)["text_output"]

        assert distinct_answers(ask) == [3, 1]
        ask(0, **{name: str(value) for name, value in VALUES.items()})
        assert fields_of(seen[-1]) == VALUES
