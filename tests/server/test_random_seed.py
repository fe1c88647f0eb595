"""A seed of -1 asks for a random one. The fake model's tokens depend on the seed."""

import json

import pytest

from ropeway import GenerationRequest, InferenceEngine
from tests.support.fake_executor import FakeExecutor
from tests.support.triton_in_process import LANGUAGE_MODEL, kserve

CHAT = [{"role": "user", "content": "red"}]


def distinct_answers(ask):
    return [len({ask(seed) for _ in range(3)}) for seed in (-1, -2)]


def test_in_the_library():
    with InferenceEngine(FakeExecutor(vocab_size=1000)) as engine:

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
            server.http.post(f"/v1/{path}", json=body | {"model": "fake", "seed": seed})
        return server.engine.prepare(submitted[0]).seed

    assert distinct_answers(ask) == [3, 1]


def test_over_tritons_protocol():
    with kserve(engine=InferenceEngine(FakeExecutor(vocab_size=1000))) as server:

        def ask(seed):
            parameters = {"max_tokens": 12, "ignore_eos": True, "seed": str(seed)}
            body = {"text_input": "red", "parameters": parameters}
            answer = server.fetch(f"/v2/models/{LANGUAGE_MODEL}/generate", body)[1]
            return json.loads(answer)["text_output"]

        assert distinct_answers(ask) == [3, 1]
