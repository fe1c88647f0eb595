"""Reading reasoning and tool calls out of a reply, and the grammars that make them valid."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ropeway import GenerationRequest, InferenceEngine, Message, ToolCall
from ropeway.chat.conversation import Conversation
from ropeway.chat.formats import call_format_of
from ropeway.chat.prompt import ChatEncoder
from ropeway.chat.reply_grammar import reply_constraint
from ropeway.chat.reply_parser import ReplyParser, hides_markers, parse_message
from ropeway.core.constraint import Constraint
from ropeway.core.reply_format import ReplyFormat, Thinking
from ropeway.text.grammar.matcher import compile_constraint
from ropeway.text.tokenizer import Tokenizer
from tests.support.chat_models import (
    CALLS,
    MODELS,
    TOOLS,
    TWO_CALLS,
    WEATHER,
    ChatExecutor,
    chat_tokenizer,
)

FUNCTIONS = {"weather": WEATHER, "clock": {"name": "clock"}}
FORMATS = {
    "no tools": ReplyFormat(None, "hermes", FUNCTIONS),
    "hermes": ReplyFormat(Thinking("<think>", "</think>"), "hermes", FUNCTIONS),
    "always thinks": ReplyFormat(Thinking("<think>", "</think>", True), "hermes", FUNCTIONS),
    "llama": ReplyFormat(None, "llama3", FUNCTIONS),
    "mistral": ReplyFormat(None, "mistral", FUNCTIONS),
    "mistral named": ReplyFormat(None, "mistral_named", FUNCTIONS),
}
each_model = pytest.mark.parametrize("model", MODELS)


def parse(model, parts):
    parser = ReplyParser(FORMATS[model])
    events = [event for part in parts for event in parser.push(part)] + parser.push("", "stop")
    parsed = []
    for block in parser.blocks:
        assert "".join(text or "" for grown, text in events if grown is block) == block.text
        is_call = block.kind == "call"
        parsed += [("call", block.tool_name)] * is_call
        parsed.append(("arguments" if is_call else block.kind, block.text))
    return parsed


@each_model
def test_the_template_decides_the_format(model):
    expected = None if model == "no tools" else FORMATS[model].call_format
    assert getattr(call_format_of(MODELS[model][0]), "name", None) == expected


@each_model
def test_parallel_calls(model):
    expected = [("reasoning", "red")] * (FORMATS[model].thinking is not None)
    for name, arguments in CALLS:
        expected += [("call", name), ("arguments", arguments)]
    assert parse(model, [TWO_CALLS[model]]) == parse(model, TWO_CALLS[model]) == expected


@each_model
def test_the_library_gives_the_message_beside_the_unchanged_text(model):
    executor = ChatExecutor(model)
    executor.say(TWO_CALLS[model])
    chat = GenerationRequest(messages=[{"role": "user", "content": "hi"}], tools=TOOLS)
    with InferenceEngine(executor) as engine:
        requests = [chat, replace(chat, stop="}\\"), "hi"]
        whole, stopped, plain = engine.generate(requests, progress=False)
    reasoning = "red" if FORMATS[model].thinking else ""
    assert whole.message == Message("", reasoning, [ToolCall(*call) for call in CALLS])
    assert whole.text == TWO_CALLS[model].replace("[TOOL_CALLS]", "").replace("[ARGS]", "")
    assert stopped.message == Message("", reasoning, [ToolCall("weather", '{"city": "Å')])
    assert plain.message == Message(whole.text)


CLOCK = [("call", "clock"), ("arguments", "{}")]


@pytest.mark.parametrize(
    ("model", "reply", "expected"),
    [
        (
            "hermes",
            'a\n<tool_call>{"name": "clock"}</tool_call>\nb',
            [("text", "a"), *CLOCK, ("text", "b")],
        ),
        ("hermes", '<tool_call>{"arguments": "{}", "name": "clock"}', CLOCK),
        ("hermes", '<tool_call>[{"name": "clock", "arguments": {}}]</tool_', CLOCK),
        ("hermes", "<think>cut", [("reasoning", "cut")]),
        ("llama", '<|python_tag|>{"name": "clock", "parameters": {}}', CLOCK),
        ("mistral", '[TOOL_CALLS] [{"name": "clock", "arguments": {}, "id": "x"}]', CLOCK),
        ("mistral named", "[TOOL_CALLS]clock[CALL_ID]abc[ARGS]{}", CLOCK),
    ],
)
def test_other_spellings(model, reply, expected):
    assert parse(model, reply) == expected


@pytest.mark.parametrize(
    ("model", "reply"),
    [
        ("hermes", " a <tool_call> b <think>c</think> <tool_"),
        ("hermes", "<tool_call>{not json}</tool_call>\n"),
        ("llama", ' {"name": "Ada", "parameters": {}} is data'),
        ("mistral", "[TOOL_CALLS][ oh"),
        ("mistral named", "[TOOL_CALLS]two words"),
    ],
)
def test_what_is_no_call_stays_text(model, reply):
    assert parse(model, reply) == [("text", reply)]


FRAGMENTS = [*'{}[]",; \n\\x', "<think>", "</think>", "<tool_call>", "</tool_call>", "[ARGS]"]
FRAGMENTS += ["[TOOL_CALLS]", "<|python_tag|>", '{"name": "clock"', ', "arguments": {', "}}"]


@settings(derandomize=True, deadline=None, max_examples=1000)
@given(st.sampled_from(list(MODELS)), st.integers(0, 150), st.lists(st.sampled_from(FRAGMENTS)))
def test_the_result_never_depends_on_where_the_reply_is_cut(model, length, fragments):
    reply = TWO_CALLS[model][:length] + "".join(fragments)
    assert parse(model, reply) == parse(model, [reply])


def grammar(model, *, strict=False, must_call=False, answer=None):
    """Returns a test for whether a reply fits."""
    tokenizer = chat_tokenizer(model)
    reply = replace(FORMATS[model], functions=FUNCTIONS | {"weather": WEATHER | {"strict": strict}})
    constraint = reply_constraint(
        reply, tokenizer.added_token_ids, must_call=must_call, answer=answer
    )
    start = compile_constraint(constraint, tokenizer, 400, [2]).start

    def fits(reply):
        matcher = start.deep_copy()
        return matcher.consume_tokens(tokenizer.encode(reply)) and matcher.is_accepting()

    return fits


@each_model
@pytest.mark.parametrize("must_call", [False, True], ids=["strict", "required"])
def test_the_grammar_allows_only_valid_calls(model, must_call):
    fits, calls = grammar(model, strict=not must_call, must_call=must_call), TWO_CALLS[model]
    assert fits(calls)
    assert not fits(calls.replace("city", "town"))
    assert not fits(calls.replace("clock", "watch"))
    assert fits("red</think>hello" if model == "always thinks" else "hello") != must_call


@pytest.mark.parametrize(
    ("answer", "text"),
    [
        (Constraint(json_schema={"type": "array", "items": {"type": "integer"}}), "[1, 2]"),
        (Constraint(regex=r"\d/\d"), "1/2"),
        (Constraint(choice=['a"b', "c"]), 'a"b'),
        (Constraint(grammar='root ::= "a"+'), "aa"),
        (Constraint(grammar='start: "b"+'), "bb"),
    ],
)
def test_reasoning_is_free_before_a_constrained_answer(answer, text):
    fits = grammar("hermes", answer=answer)
    assert fits(text)
    assert fits(f"<think>any <thing>\n</think>\n\n{text}")
    assert not fits("<think>red</think>pink")


def test_a_thought_may_have_other_markers_and_open_with_several_tokens():
    tokenizer = chat_tokenizer("hermes", ["<|channel>"])
    reply = ReplyFormat(Thinking("<|channel>thought", "<channel|>"))
    answer = Constraint(choice=["blue"])
    constraint = reply_constraint(reply, tokenizer.added_token_ids, must_call=False, answer=answer)
    matcher = compile_constraint(constraint, tokenizer, 400, [2]).start.deep_copy()
    text = "<|channel>thought\nred<channel|>blue"
    assert matcher.consume_tokens(tokenizer.encode(text))
    assert matcher.is_accepting()
    assert hides_markers(reply, tokenizer)
    assert parse_message(reply, text) == Message("blue", "red")


@pytest.mark.parametrize("named", ["mistral", "no tools"])
def test_the_template_named_for_tools_is_used_when_there_are_tools(named):
    plain = chat_tokenizer("no tools")
    tokenizer = Tokenizer(plain.backend, {}, plain.chat_template, f"named{MODELS[named][0]}")
    chat = Conversation(messages=[{"role": "user", "content": "hi"}], functions=[WEATHER])
    token_ids, reply = ChatEncoder(tokenizer).encode(chat)
    expected = (True, "mistral") if named == "mistral" else (False, "hermes")
    assert (tokenizer.decode(token_ids).startswith("namedtools: "), reply.call_format) == expected
    token_ids, _ = ChatEncoder(tokenizer).encode(replace(chat, functions=[]))
    assert "named" not in tokenizer.decode(token_ids)
