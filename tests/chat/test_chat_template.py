import pytest

from ropeway.core.errors import InvalidRequestError
from tests.support.chat_models import MODELS, TOOLS
from tests.support.tokenizers import byte_level_backend, byte_level_tokenizer, encode_chat

USER_ONLY = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"


def user(content):
    return {"role": "user", "content": content}


def render(template, messages):
    tokenizer = byte_level_tokenizer(template)
    return tokenizer.decode(encode_chat(tokenizer, messages))


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_text_parts_equal_a_string(role):
    tokenizer = byte_level_tokenizer()
    as_parts = [{"role": role, "content": [{"type": "text", "text": "hi"}]}]
    assert encode_chat(tokenizer, as_parts) == encode_chat(
        tokenizer, [{"role": role, "content": "hi"}]
    )


@pytest.mark.parametrize(
    ("messages", "field"),
    [
        ([], "messages"),
        ("hello", "messages"),
        ([{"content": "hi"}], "messages[0]"),
        ([user("hi"), user(None)], "messages[1].content"),
        ([user([{"type": "image_url", "image_url": {"url": ""}}])], "messages[0].content[0]"),
        ([user([{"type": "text"}])], "messages[0].content[0]"),
        ([{"role": "assistant", "tool_calls": ["look"]}], "messages[0].tool_calls"),
        ([user("\ud800")], "messages"),
    ],
)
def test_bad_messages_name_their_field(messages, field):
    with pytest.raises(InvalidRequestError) as caught:
        encode_chat(byte_level_tokenizer(), messages)
    assert caught.value.field == field


def test_tojson_does_not_escape():
    assert render("{{ messages[0].content | tojson }}", [user("雨 <b>&'")]) == '"雨 <b>&\'"'


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ raise_exception('bad order') }}", "bad order"),
        ("{% if %}", "chat template"),
        ("{{ messages.pop() }}", "unsafe"),
        (None, "no chat template"),
    ],
)
def test_template_failures_are_request_errors(template, words):
    with pytest.raises(InvalidRequestError, match=words):
        render(template, [user("hi")])


def test_a_dropped_message_is_refused_even_if_its_words_occur_elsewhere():
    with pytest.raises(InvalidRequestError, match="'narrator' message") as caught:
        render(USER_ONLY, [user("hi"), {"role": "narrator", "content": "hi"}])
    assert caught.value.field == "messages[1]"


def test_a_tool_call_is_refused_unless_the_template_writes_it():
    messages = [{"role": "assistant", "tool_calls": [{"function": {"name": "look"}}]}]
    assert render("{{ messages[0].tool_calls[0].function.name }}", messages) == "look"
    with pytest.raises(InvalidRequestError, match="leave out"):
        render("{{ messages[0].content }}", messages)


def test_trimming_a_message_is_not_dropping_it():
    template = "{% for m in messages %}{{ m.content.split('</think>')[-1] | trim }}{% endfor %}"
    assert render(template, [user("hm</think> yes "), user(" ")]) == "yes"


def test_a_message_is_never_run_as_a_template():
    assert render(USER_ONLY, [user("{{ 1 + 1 }}")]) == "{{ 1 + 1 }}"


@pytest.mark.parametrize("content", ["m.content", "m.content | trim"])
@pytest.mark.parametrize("is_continued", [False, True])
def test_tools_arguments_and_continuing_give_the_ids_of_transformers(content, is_continued):
    from transformers import PreTrainedTokenizerFast

    template = MODELS["hermes"][0].replace("m.content", content)
    messages = [user("hello"), {"role": "assistant", "content": "red "}]
    options = {"tools": TOOLS, "continue_final_message": is_continued}
    options["add_generation_prompt"] = not is_continued
    reference = PreTrainedTokenizerFast(tokenizer_object=byte_level_backend())
    expected = reference.apply_chat_template(
        messages, chat_template=template, enable_thinking=False, **options
    )
    assert expected["input_ids"] == encode_chat(
        byte_level_tokenizer(template),
        messages,
        template_arguments={"enable_thinking": False},
        **options,
    )
