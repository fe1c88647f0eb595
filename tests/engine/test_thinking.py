"""The thinking budget, and reasoning efforts."""

import json
from dataclasses import replace

import numpy as np
import pytest

from ropeway import Constraint, GenerationRequest, InferenceEngine, InvalidRequestError, ToolCall
from ropeway.chat.formats import FORMATS
from tests.chat.test_formats import encoder
from tests.support.chat_models import TOOLS, ChatExecutor, chat_tokenizer
from tests.support.fake_executor import EOS, FakeExecutor
from tests.support.tokenizers import byte_level_tokenizer

HELLO = [{"role": "user", "content": "hello"}]


def ask(budget, **fields):
    fields = {"max_tokens": 80, "skip_special_tokens": False} | fields
    return GenerationRequest(messages=HELLO, thinking_token_budget=budget, **fields)


class Ponderer(FakeExecutor):
    """Repeats its thought until it sees that closed, and then says `blue`."""

    def __init__(self, tokenizer, thought, opening="<think>", closing="</think>", **fields):
        super().__init__(tokenizer=tokenizer, vocab_size=1000, **fields)
        self._thoughts = tokenizer.encode(opening) + tokenizer.encode(thought) * 100
        self._answer_ids = [*tokenizer.encode("blue"), EOS]
        self._closing = tokenizer.encode(closing)

    def _answer(self, context, target, mask, sampling, result):
        said, size = context[sampling.prompt_length :], len(self._closing)
        ends = [n for n in range(size, len(said) + 1) if said[n - size : n] == self._closing]
        token = self._answer_ids[min(len(said) - ends[0], 1)] if ends else self._thoughts[len(said)]
        if mask is not None:
            allowed = np.unpackbits(mask.view(np.uint8), bitorder="little")
            token = token if allowed[token] else int(allowed.argmax())
        super()._answer(context, token, None, sampling, result)


@pytest.mark.parametrize(
    ("tokenizer", "opening"),
    [
        (chat_tokenizer("hermes"), "<think>"),
        (chat_tokenizer("hermes", ["<think>", "</think>"]), "<think>"),
        (chat_tokenizer("always thinks"), ""),
    ],
    ids=["added markers", "special markers", "spelled out, and begun in the prompt"],
)
@pytest.mark.parametrize("constraint", [None, Constraint(choice=["blue", "pink"])])
def test_the_thought_is_closed_at_the_budget(tokenizer, opening, constraint):
    with InferenceEngine(Ponderer(tokenizer, "x", opening=opening)) as engine:
        for budget in (0, 1, 2, 19):
            result = engine.submit(ask(budget, constraint=constraint, n=2)).result()
            for choice in result.choices:
                assert choice.text == f"{opening}{'x' * budget}</think>blue"
                assert (choice.message.reasoning, choice.message.content) == ("x" * budget, "blue")
        assert engine.submit(ask(-1)).result().finish_reason == "length"


@pytest.mark.parametrize("constraint", [None, Constraint(choice=["blue"])])
def test_a_character_is_finished_first(constraint):
    with InferenceEngine(Ponderer(chat_tokenizer("hermes"), "雨")) as engine:
        message = engine.submit(ask(4, constraint=constraint)).result().message
    assert (message.reasoning, message.content) == ("雨雨", "blue")


@pytest.mark.parametrize("reply", ["<think>red</think>one two three four", "one two three four"])
def test_a_reply_that_is_past_its_thought_is_left_alone(reply):
    model = ChatExecutor("hermes")
    model.say(reply)
    with InferenceEngine(model) as engine:
        assert engine.submit(ask(3, tools=TOOLS)).result().text == reply


CLOCK = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'


@pytest.mark.parametrize(
    "thought", [CLOCK, '<tool_call>{"name": "weather", "arguments": {"city": "' + "x" * 60]
)
def test_calls_in_a_thought_count_toward_its_budget(thought):
    with InferenceEngine(Ponderer(chat_tokenizer("hermes"), thought, page_count=256)) as engine:
        result = engine.submit(ask(60, tools=TOOLS)).result()
        assert result.token_ids[61] == engine.model.tokenizer.added_token_ids["</think>"]
    assert (result.message.content, result.message.tool_calls) == ("blue", [])


def test_a_call_that_ends_the_reply_within_the_budget_is_meant():
    model = ChatExecutor("hermes")
    model.say(f"<think>red{CLOCK}")
    with InferenceEngine(model) as engine:
        message = engine.submit(ask(60, tools=TOOLS)).result().message
    assert message.tool_calls == [ToolCall("clock", "{}")]


@pytest.mark.parametrize("name", ["mistral_named", "gemma4", "harmony"])
def test_a_demanded_call_follows_the_cut_in_formats_with_markers_of_their_own(name):
    start, end = FORMATS[name].thought
    model = Ponderer(encoder(name)[1], "x", opening=start, closing=end)
    with InferenceEngine(model) as engine:
        message = engine.submit(ask(5, tools=TOOLS, tool_choice="clock")).result().message
    assert (message.reasoning, message.tool_calls) == ("xxxxx", [ToolCall("clock", "{}")])


def test_a_marker_that_the_model_has_begun_is_only_finished():
    model = ChatExecutor("always thinks")
    model.say("red</think>blue")
    with InferenceEngine(model) as engine:
        assert engine.submit(ask(4)).result().text == "red</think>blue"


@pytest.mark.parametrize(
    "fields",
    [{}, {"runs_ahead": True}, {"slot_count": 8}, {"page_count": 8}],
    ids=["speculating", "running ahead", "recurrent", "preempted"],
)
def test_load_speculation_and_grammars_change_no_bit(fields):
    tokenizer = chat_tokenizer("always thinks")
    requests = [
        ask(budget, logprobs=1, constraint=constraint)
        for budget in (0, 7, 30, 41)
        for constraint in (None, Constraint(regex="blue|pink"))
    ]
    with InferenceEngine(Ponderer(tokenizer, "xyz", opening=""), speculate="off") as engine:
        alone = [engine.submit(request).result().choices for request in requests]
    assert [len(choices[0].message.reasoning) for choices in alone[::2]] == [0, 7, 30, 41]
    speculate = "off" if "runs_ahead" in fields else "ngram"
    model = Ponderer(tokenizer, "xyz", opening="", **fields)
    with InferenceEngine(model, speculate=speculate) as engine:
        assert engine.submit(requests[-2]).result().choices == alone[-2]
        assert [each.choices for each in engine.generate(requests, progress=False)] == alone
        if "runs_ahead" in fields:
            assert model.continued_count
        elif not fields:
            assert engine.stats.accepted_tokens


def test_a_budget_survives_editing_and_is_refused_where_there_is_no_chat():
    with InferenceEngine(Ponderer(chat_tokenizer("hermes"), "x")) as engine:
        edited = replace(engine.prepare(ask(9)), thinking_token_budget=2)
        assert engine.submit(edited).result().message.reasoning == "xx"
        for request in (ask(-2), ask(1.5), GenerationRequest("hello", thinking_token_budget=2)):
            with pytest.raises(InvalidRequestError) as caught:
                engine.submit(request)
            assert caught.value.field == "thinking_token_budget"


def takes_only(*efforts):
    refuse = "{{ raise_exception('no such effort') }}"
    return f"{{% if reasoning_effort not in {json.dumps(efforts)} %}}{refuse}{{% endif %}}SHOWN"


@pytest.mark.parametrize(
    ("choosing", "expected"),
    [
        (takes_only("low", "medium", "xhigh"), "low low low medium xhigh xhigh xhigh"),
        (takes_only("none", "high"), "none high high high high high high"),
        ("SHOWN", "low low low medium high high high"),
        (
            "{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}",
            "low low low high high max max",
        ),
        (
            "{% if reasoning_effort == 'low' %}low{% elif reasoning_effort == 'high' %}high"
            "{% else %}plain{% endif %}",
            "low low low plain high high high",
        ),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(choosing, expected):
    source = choosing.replace("SHOWN", "{{ reasoning_effort }}") + "|{{ messages[0].content }}"
    tokenizer = byte_level_tokenizer(source)
    with InferenceEngine(FakeExecutor(tokenizer=tokenizer, vocab_size=1000)) as engine:

        def shown(**fields):
            prepared = engine.prepare(GenerationRequest(messages=HELLO, **fields))
            return tokenizer.decode(prepared.prompt_token_ids).partition("|")[0]

        efforts = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
        assert " ".join(shown(reasoning_effort=effort) for effort in efforts) == expected
        if choosing == "SHOWN":
            exact = {"reasoning_effort": "max"}
            assert shown(reasoning_effort="low", chat_template_kwargs=exact) == "max"
