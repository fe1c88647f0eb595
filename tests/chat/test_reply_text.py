import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ropeway.chat.reply_parser import parse_message
from ropeway.chat.reply_text import ReplyText
from ropeway.core.reply_format import ReplyFormat, Thinking
from ropeway.text.stop_strings import StopStrings
from ropeway.text.tokenizer import Tokenizer
from tests.support.tokenizers import (
    byte_level_backend,
    byte_level_tokenizer,
    sentencepiece_tokenizer,
)

BYTE_LEVEL = byte_level_tokenizer()
SENTENCEPIECE = sentencepiece_tokenizer()
MAY_THINK, THINKS = (Thinking("<think>", "</think>", is_begun) for is_begun in (False, True))


def deltas(tokenizer, token_ids, prompt=(), stop=(), **options):
    output = ReplyText(tokenizer, prompt, stop, **options)
    return [*map(output.push, token_ids), output.finish()]


def test_characters_split_over_tokens_arrive_whole():
    pieces = deltas(BYTE_LEVEL, BYTE_LEVEL.encode("a🦩뷁b"))
    assert pieces == ["a", "", "", "", "🦩", "", "", "뷁", "b", ""]


def test_a_character_cut_short_is_replaced_only_at_the_end():
    assert deltas(BYTE_LEVEL, BYTE_LEVEL.encode("a🦩")[:3]) == ["a", "", "", "\ufffd"]


def test_the_answer_completes_a_character_that_the_prompt_began():
    token_ids = BYTE_LEVEL.encode("a🦩b")
    assert "".join(deltas(BYTE_LEVEL, token_ids[4:], prompt=token_ids[:4])) == "🦩b"


def test_the_first_space_is_kept():
    token_ids = SENTENCEPIECE.encode("red green blue pink 뷁")
    assert "".join(deltas(SENTENCEPIECE, token_ids[3:], prompt=token_ids[:3])) == " blue pink 뷁"


def test_special_and_padding_ids_give_no_text():
    assert deltas(BYTE_LEVEL, [BYTE_LEVEL.eos_token_id, 99_999]) == ["", "", ""]


@pytest.mark.parametrize(
    ("stop", "text", "stopped"),
    [("wo thr", "one t", True), ("four five", "one two three four", False), ("one", "", True)],
)
def test_stop_strings_over_tokens(stop, text, stopped):
    output = ReplyText(BYTE_LEVEL, [], [stop])
    shown = "".join(map(output.push, BYTE_LEVEL.encode("one two three four"))) + output.finish()
    assert (shown, output.stop_string) == (text, stop if stopped else None)


@settings(derandomize=True)
@given(st.lists(st.integers(3, 290)))
def test_any_tokens_give_the_text_that_the_library_decodes(token_ids):
    assert "".join(deltas(BYTE_LEVEL, token_ids)) == BYTE_LEVEL.decode(token_ids)


@settings(derandomize=True, max_examples=500)
@given(
    st.lists(st.text("abc", max_size=5)),
    st.lists(st.text("abc", min_size=1, max_size=5), max_size=3),
)
def test_stopping_does_not_depend_on_how_the_text_is_cut(pieces, stops):
    text = expected = "".join(pieces)
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(lengths)]
            break
    matcher = StopStrings(stops)
    assert "".join(map(matcher.push, pieces)) + matcher.finish() == expected


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("<|im_start|>", "one\n"),
        ("\n<|im_start|>red", "one"),
        ("<|im_start|>blue", "one\nred two"),
        ("d t", "one\nre"),
        ("|", "one\nred two"),
    ],
)
def test_a_stop_string_may_name_a_special_token(stop, text):
    token_ids = BYTE_LEVEL.encode("one\n<|im_start|>red<|endoftext|> two")
    assert "".join(deltas(BYTE_LEVEL, token_ids, stop=[stop])) == text


@pytest.mark.parametrize(
    ("stop", "text"), [("red", "redone "), ("</think>", "red"), ("<|im_start|>", "")]
)
def test_stops_in_a_thought_whose_markers_are_not_shown(stop, text):
    backend = byte_level_backend()
    backend.add_special_tokens(["<think>", "</think>"])
    tokenizer = Tokenizer(backend)
    token_ids = tokenizer.encode("<think><|im_start|>red</think>one red")
    reply = ReplyFormat(MAY_THINK)
    assert "".join(deltas(tokenizer, token_ids, stop=[stop], reply_format=reply)) == text


@settings(derandomize=True, max_examples=300)
@given(
    st.lists(st.sampled_from(["<think>", "</think>", "<", "\n", "red", " "])).map("".join),
    st.sampled_from(["red", "\n", "<", ">\n"]),
    st.sampled_from([None, MAY_THINK, THINKS]),
)
def test_stops_cut_just_what_the_parser_calls_the_answer(reply, stop, thinking):
    def parsed(text):
        message = parse_message(ReplyFormat(thinking), text)
        return [message.reasoning, message.content]

    reasoning, answer = parsed(reply)
    shown = deltas(
        BYTE_LEVEL, BYTE_LEVEL.encode(reply), stop=[stop], reply_format=ReplyFormat(thinking)
    )
    assert parsed("".join(shown)) == [reasoning, answer.partition(stop)[0]]


def test_text_is_held_no_longer_than_it_could_begin_a_stop():
    matcher = StopStrings(["aab"])
    assert [matcher.push(piece) for piece in ("xa", "a", "a", "c")] == ["x", "", "a", "aac"]
