"""Reading reasoning and tool calls out of a reply, and the grammars that make them valid."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ropeway.chat.reply_grammar import reply_constraint
from ropeway.chat.reply_parser import ReplyParser
from ropeway.core.constraint import Constraint
from ropeway.core.reply_format import CallFormat, ReplyFormat, Thinking, call_format_of
from ropeway.text.grammar.matcher import compile_constraint
from tests.support.chat_models import CALLS, MODELS, TWO_CALLS, WEATHER, chat_tokenizer

NAMES = frozenset({"weather", "clock"})
FORMATS = {
    "no tools": ReplyFormat(Thinking.NO, CallFormat.HERMES, NAMES),
    "hermes": ReplyFormat(Thinking.MAYBE, CallFormat.HERMES, NAMES),
    "always thinks": ReplyFormat(Thinking.BEGUN, CallFormat.HERMES, NAMES),
    "llama": ReplyFormat(Thinking.NO, CallFormat.LLAMA3, NAMES),
    "mistral": ReplyFormat(Thinking.NO, CallFormat.MISTRAL, NAMES),
    "mistral named": ReplyFormat(Thinking.NO, CallFormat.MISTRAL_NAMED, NAMES),
}
each_model = pytest.mark.parametrize("model", MODELS)


def parse(model, parts):
    parser = ReplyParser(FORMATS[model])
    pieces = [piece for part in parts for piece in parser.push(part)]
    pieces += parser.push("", is_last=True)
    runs = itertools.groupby(pieces, lambda piece: piece.kind)
    return [(kind, "".join(piece.text for piece in run)) for kind, run in runs]


@each_model
def test_the_template_decides_the_format(model):
    expected = None if model == "no tools" else FORMATS[model].calls
    assert call_format_of(MODELS[model][0]) is expected


@each_model
def test_parallel_calls(model):
    expected = [("reasoning", "red")] * (FORMATS[model].thinking is not Thinking.NO)
    for name, arguments in CALLS:
        expected += [("call", name), ("arguments", arguments)]
    assert parse(model, [TWO_CALLS[model]]) == parse(model, TWO_CALLS[model]) == expected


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
    functions = [WEATHER | {"strict": strict}, {"name": "clock"}]
    constraint = reply_constraint(
        FORMATS[model], tokenizer.added_token_ids, functions, must_call=must_call, answer=answer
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
