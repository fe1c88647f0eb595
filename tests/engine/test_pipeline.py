"""A request is prepared once, and an edited one is checked again."""

import pickle
from dataclasses import replace

import pytest

from ropeway import Constraint, GenerationRequest, InferenceEngine, InvalidRequestError
from ropeway.chat.conversation import Conversation
from ropeway.engine.pipeline import RequestPipeline
from tests.support.chat_models import TOOLS, ChatExecutor
from tests.support.fake_executor import FakeExecutor

VOCAB_SIZE = 1000
CHAT = [{"role": "user", "content": "red"}]


@pytest.fixture
def pipeline():
    return RequestPipeline(FakeExecutor(vocab_size=VOCAB_SIZE).model)


def test_the_engine_does_not_prepare_a_prepared_request_again():
    with InferenceEngine(FakeExecutor(vocab_size=VOCAB_SIZE)) as engine:
        prepared = engine.prepare(GenerationRequest(messages=CHAT))
        assert isinstance(prepared, GenerationRequest)
        assert engine.prepare(prepared) is prepared


@pytest.mark.parametrize(
    "edit", [{"min_p": 2}, {"prompt_token_ids": [VOCAB_SIZE]}, {"stop": [""]}, {"n": 0}]
)
def test_a_replaced_field_is_checked(pipeline, edit):
    prepared = pipeline.prepare(GenerationRequest("red"))
    with pytest.raises(InvalidRequestError) as refusal:
        pipeline.prepare(replace(prepared, **edit))
    assert [refusal.value.field] == list(edit)


def test_a_replaced_request_is_fitted_again_and_keeps_its_seed(pipeline):
    prepared = pipeline.prepare(GenerationRequest("red"))
    again = pipeline.prepare(replace(prepared, max_tokens=10**9, top_p=None))
    assert again == prepared


@pytest.mark.parametrize("field", ["prompt_token_ids", "stop_token_ids", "logit_bias"])
def test_a_list_or_map_edited_in_place_is_checked(pipeline, field):
    prepared = pipeline.prepare(GenerationRequest("red", stop_token_ids=[1], logit_bias={0: 1}))
    getattr(prepared, field)[0] = VOCAB_SIZE
    with pytest.raises(InvalidRequestError, match=field):
        pipeline.prepare(prepared)


def test_another_models_request_is_checked(pipeline):
    prepared = pipeline.prepare(GenerationRequest(prompt_token_ids=[VOCAB_SIZE - 1]))
    smaller = RequestPipeline(FakeExecutor(vocab_size=VOCAB_SIZE - 1).model)
    for request in (prepared, pickle.loads(pickle.dumps(prepared))):
        with pytest.raises(InvalidRequestError, match="has the token id"):
            smaller.prepare(request)


@pytest.mark.parametrize("model", ["no tools", "hermes", "always thinks", "mistral"])
def test_the_library_and_the_server_prepare_a_chat_alike(model):
    pipeline = RequestPipeline(ChatExecutor(model).model)
    library = pipeline.prepare(GenerationRequest(messages=CHAT, tools=TOOLS))
    chat = Conversation(messages=CHAT, functions=[tool["function"] for tool in TOOLS])
    server = pipeline.prepare(GenerationRequest(), chat)
    assert library.prompt_token_ids == server.prompt_token_ids
    assert library.reply_format == server.reply_format
    assert library.reply_format.functions.keys() == {"weather", "clock"}


def test_the_librarys_constraint_and_text_are_as_it_asked():
    pipeline = RequestPipeline(ChatExecutor("mistral").model)
    request = GenerationRequest(messages=CHAT, tools=TOOLS, constraint=Constraint(regex="a+"))
    prepared = pipeline.prepare(request)
    assert (prepared.constraint.regex, prepared.skip_special_tokens) == ("a+", True)
