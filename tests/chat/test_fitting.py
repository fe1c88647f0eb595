"""Any conversation is fitted to any template's rules, whole and with its earlier tokens kept."""

import random
import re

import pytest

from ropeway.chat.conversation import Conversation
from ropeway.chat.prompt import ChatEncoder
from tests.support.chat_models import MODELS, WEATHER
from tests.support.tokenizers import CHATML_TEMPLATE, byte_level_tokenizer, encode_chat

TOOL_LIST = "{% if tools %}{{ tools | tojson }}{% endif %}"
CALLS = (
    "{% for c in m.tool_calls or [] %}<tool_call>"
    '{"name": "{{ c.function.name }}", "arguments": '
    "{% for key, value in c.function.arguments.items() %}{{ key }}={{ value }}{% endfor %}"
    "}</tool_call>{% endfor %}"
)


def template(*, head="", refuses="false", shows="true", body="{{ m.content }}"):
    return (
        head + "{% for m in messages %}"
        "{% set before = loop.previtem.role if loop.previtem else '' %}"
        f"{{% if {refuses} %}}{{{{ raise_exception('refused') }}}}{{% endif %}}"
        f"{{% if {shows} %}}[{{{{ m.role }}}}]{body}[end]{{% endif %}}"
        "{% endfor %}"
    )


def with_tools(head="", body="{{ m.content }}", **rules):
    return template(head=head + TOOL_LIST, body=body + CALLS, **rules)


TEMPLATES = {
    "takes all": CHATML_TEMPLATE,
    "alternates": template(refuses="m.role != ['user', 'assistant'][loop.index0 % 2]"),
    "skips late system": with_tools(shows="m.role != 'system' or loop.first"),
    "hoists system": with_tools(
        "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}",
        shows="m.role != 'system'",
    ),
    "has a default system": with_tools(
        "{% if 'system' not in messages | map(attribute='role') %}Be kind.{% endif %}"
    ),
    "needs a user": with_tools(
        "{{ (messages | selectattr('role', 'eq', 'user') | first).role[:0] }}",
        refuses="m.role == 'system' and not loop.first",
    ),
    "strict about results": with_tools(
        refuses="(m.role == 'tool' and before != 'tool' and not loop.previtem.tool_calls)"
        " or (before == 'tool' and m.role in ('system', 'user'))"
        " or (before == m.role != 'tool') or not (m.content or m.tool_calls)"
    ),
    "looks up each result's call": with_tools(
        refuses="m.role == 'tool' and m.tool_call_id not in messages[:loop.index0]"
        " | selectattr('tool_calls') | sum('tool_calls', []) | map(attribute='id') | list"
    ),
    "no text beside calls": with_tools(body="{{ '' if m.tool_calls else m.content }}"),
    "short ids": MODELS["mistral"][0],
    "one call": MODELS["llama"][0],
}
WORD = re.compile(r"w\d+w")


def random_conversation(rng):
    """Each text is a word of its own, and the words come in order."""
    words = (f"w{n}w" for n in range(1000))
    messages = []
    while len(messages) < 7:
        role = rng.choice(["system", "user", "assistant", "assistant", "tool"])
        messages.append({"role": role, "content": next(words) if rng.random() < 0.8 else ""})
        if role == "assistant" and rng.random() < 0.6:
            calls = messages[-1]["tool_calls"] = []
            for index in range(rng.randint(1, 2)):
                arguments = rng.choice([{"city": (word := next(words))}, f'{{"city": "{word}'])
                function = {"name": "weather", "arguments": arguments}
                calls.append({"id": f"call_{len(messages)}_{index}", "function": function})
            for call in calls * (rng.random() < 0.8):
                messages.append(
                    {"role": "tool", "tool_call_id": call["id"], "content": next(words)}
                )
    return messages


def prompter(source, functions=(WEATHER,)):
    tokenizer = byte_level_tokenizer(source)
    encoder = ChatEncoder(tokenizer)

    def prompt(messages):
        chat = Conversation(messages=messages, functions=list(functions))
        return tokenizer.decode(encoder.encode(chat)[0])

    return prompt


@pytest.mark.parametrize("name", TEMPLATES)
def test_nothing_is_dropped_and_earlier_turns_stay(name):
    rng = random.Random(0)
    for prompt in (prompter(TEMPLATES[name]), prompter(TEMPLATES[name], ())):
        for _ in range(12):
            messages = random_conversation(rng)
            whole = prompt(messages)
            assert sorted(set(WORD.findall(whole))) == sorted(WORD.findall(str(messages)))
            for count in range(1, len(messages)):
                if messages[count]["role"] == "tool":
                    continue  # A format may put each result after its own call.
                part = prompt(messages[:count])
                if ends := [word.end() for word in WORD.finditer(part)]:
                    assert whole.startswith(part[: ends[-1]]), messages[:count]


def said(*turns):
    return [{"role": turn.split()[0], "content": turn.split()[1]} for turn in turns]


LOOP = [
    *said("user a"),
    {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": {}}}]},
    *said("tool b"),
]


@pytest.mark.parametrize(
    ("name", "messages", "ending"),
    [
        ("alternates", said("system a", "system b", "user c"), "[user]a\n\nb\n\nc[end]"),
        ("alternates", said("assistant a", "user b"), "[user][end][assistant]a[end][user]b[end]"),
        ("needs a user", said("system a"), "[system]a[end][user][end]"),
        ("needs a user", LOOP + said("system c"), "[tool]b\n\n<system>\nc\n</system>[end]"),
        ("no text beside calls", LOOP + said("system c"), "[tool]b[end][system]c[end]"),
        ("strict about results", said("user a", "tool b"), "<tool_result>\nb\n</tool_result>[end]"),
    ],
)
def test_what_the_model_is_shown(name, messages, ending):
    assert prompter(TEMPLATES[name], ())(messages).endswith(ending)


@pytest.mark.parametrize(
    "source",
    [
        with_tools(body="{{ m.reasoning_content }}{{ m.content }}"),
        with_tools(body="{{ m.thinking }}{{ m.content }}"),
        with_tools("{# <think> #}"),
        template(body="{{ m.reasoning_content }}{{ m.content }}"),
        template(head="{# <think> #}"),
    ],
)
def test_reasoning_is_carried_through_a_tool_loop(source):
    question, call, result = LOOP
    prompt = prompter(source)([question, call | {"reasoning_content": "pondered"}, result])
    assert prompt.count("pondered") == 1


def test_a_template_that_reads_instructions_only_at_the_top_is_shown_later_ones():
    source = template(shows="loop.first or m.role not in ('system', 'developer')")
    messages = said("developer a", "system b", "user c", "developer d")
    expected = "[developer]a\n\nb[end][user]c\n\n<system>\nd\n</system>[end]"
    assert prompter(source, ())(messages) == expected


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_librarys_messages_are_fitted_too(name):
    tokenizer = byte_level_tokenizer(TEMPLATES[name])
    call = LOOP[1] | {"tool_calls": LOOP[1]["tool_calls"] * 2}
    messages = [
        *said("developer w0w", "user w1w"),
        call,
        *said("tool w2w", "tool w3w", "system w4w"),
    ]
    prompt = tokenizer.decode(encode_chat(tokenizer, messages))
    assert WORD.findall(prompt) == WORD.findall(str(messages))
    assert prompt.count("weather") == 2
