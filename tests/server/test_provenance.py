"""Every dialect says which fingerprint and seed gave an answer."""

import re

import orjson
import pytest

from ropeway import GenerationRequest
from ropeway.models.language_model import GenerationDefaults
from tests.support.fake_executor import FakeExecutor

CHAT = {"model": "fake", "messages": [{"role": "user", "content": "red"}]}
BODIES = {
    "/v1/completions": {"prompt": "red", "max_tokens": 6},
    "/v1/chat/completions": CHAT | {"max_tokens": 6},
    "/v1/responses": {"input": "red", "max_output_tokens": 16},
    "/v1/messages": CHAT | {"max_tokens": 6},
    "/api/chat": CHAT | {"options": {"num_predict": 6}},
    "/api/generate": {"model": "fake", "prompt": "red", "options": {"num_predict": 6}},
}


def endless(**fields):
    """A model with no end token, or a drawn seed could end an answer at once."""
    return FakeExecutor(vocab_size=1000, generation_defaults=GenerationDefaults(), **fields)


@pytest.fixture(scope="module")
def sampler(start_shared_server):
    return start_shared_server(endless())


def ask(server, path, *, stream, **sampling):
    """The fingerprints and seeds that it was told, and the texts."""
    body = BODIES[path] | {"stream": stream}
    body |= {"options": body["options"] | sampling} if "options" in body else sampling
    answer = server.http.post(path, json=body).raise_for_status().text
    string = r'"(?:[^"\\]|\\.)*"'
    told = (
        set(re.findall(rf'"{key}":("\w+"|\w+)', answer)) for key in ("system_fingerprint", "seed")
    )
    return *(list(map(orjson.loads, each)) for each in told), re.findall(
        rf'"(?:text|content|response)":({string})', answer
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_the_seed_that_is_told_gives_the_answer_again(sampler, path, stream):
    first = [fingerprint], [seed], texts = ask(sampler, path, stream=stream)
    assert fingerprint == sampler.engine.model.system_fingerprint()
    assert float(seed) == seed
    assert ask(sampler, path, stream=stream, seed=seed) == first
    assert ask(sampler, path, stream=stream, seed=seed + 1)[2] != texts
    assert ask(sampler, path, stream=stream, temperature=0)[1] == []


def test_each_prompt_of_a_list_is_told_its_own_seed(sampler):
    choices = sampler.complete(["red", "red"]).choices
    assert choices[0].seed != choices[1].seed
    assert [sampler.complete("red", seed=c.seed).choices[0].text for c in choices] == [
        choice.text for choice in choices
    ]


def test_the_library_is_told_the_same(sampler):
    result = sampler.engine.submit(GenerationRequest("red", max_tokens=6)).result()
    answer = sampler.complete("red", max_tokens=6, seed=result.seed)
    assert (answer.choices[0].text, answer.system_fingerprint) == (
        result.text,
        result.system_fingerprint,
    )


def test_the_templates_defaults_count(sampler, start_server):
    other = start_server(endless(), template_arguments={"enable_thinking": False})
    assert (
        other.chat(max_tokens=1).system_fingerprint != sampler.chat(max_tokens=1).system_fingerprint
    )
