"""Each call format, through a small template that writes calls as its publisher's does."""

import json
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ropeway import GenerationRequest, InferenceEngine
from ropeway.chat.conversation import Conversation
from ropeway.chat.formats import FORMATS
from ropeway.chat.formats.grammar import marker_parts
from ropeway.chat.prompt import ChatEncoder
from ropeway.chat.reply_grammar import reply_constraint
from ropeway.chat.reply_parser import ReplyParser
from ropeway.chat.reply_text import ReplyText
from ropeway.cli.terminal import _question, _take_turn
from ropeway.core.constraint import Constraint
from ropeway.core.errors import InvalidRequestError
from ropeway.core.reply_format import ReplyFormat, Thinking
from ropeway.text.grammar.matcher import compile_constraint
from ropeway.text.tokenizer import Tokenizer
from tests.support.fake_executor import ScriptedExecutor
from tests.support.tokenizers import byte_level_backend

TURNS = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}CALLS<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
GEMMA_VALUE = (
    '{% macro write(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    '{% for k in v %}{{ "," * (not loop.first) }}{{ k }}:{{ write(v[k]) }}{% endfor %}{{ "}" }}'
    '{% elif v is sequence %}[{% for x in v %}{{ "," * (not loop.first) }}{{ write(x) }}'
    "{% endfor %}]{% elif v is none %}{{ v }}{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def turns(call, separator="", before="", after=""):
    each = "{% for c in m.tool_calls %}{% set f = c.function %}{% if not loop.first %}"
    each += f"{{{{ {separator!r} }}}}{{% endif %}}{call}{{% endfor %}}"
    return TURNS.replace("CALLS", f"{{% if m.tool_calls %}}{before}{each}{after}{{% endif %}}")


TEMPLATES = {
    "hermes": turns("<tool_call>\n{{ f | tojson }}\n</tool_call>", "\n"),
    "llama3": turns(
        '{# ipython #}{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
    ),
    "mistral": turns("{{ f | tojson }}", ", ", "[TOOL_CALLS][", "]"),
    "mistral_named": "{# [THINK] #}"
    + turns("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
    "qwen_xml": turns(
        "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}"
        "<parameter={{ k }}>\n{{ v | tojson if v is iterable and v is not string else v }}\n"
        "</parameter>\n{% endfor %}</function>\n</tool_call>",
        "\n",
    ),
    "pythonic": "List of tools: [" + TURNS.replace("CALLS", ""),
    "phi4_mini": TURNS.replace(
        "CALLS", "{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}"
    ),
    "gemma4": "{# <|channel>thought tool_call_id #}"
    + GEMMA_VALUE
    + turns("<|tool_call>call:{{ f.name }}{{ write(f.arguments) }}<tool_call|>"),
    "harmony": "{{ tools | tojson }}{% for m in messages %}<|start|>{{ m.role }}"
    "{% if 'thinking' in m %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
    "<|start|>assistant{% endif %}{% if 'tool_calls' in m %}{% set f = m.tool_calls[0].function %}"
    " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}"
    "<|call|>{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}",
}
each_format = pytest.mark.parametrize("name", FORMATS)

PLACE = {
    "type": "object",
    "properties": {"x": {"type": "number"}, "near": {"$ref": "#/$defs/Place"}},
    "required": ["x"],
}
PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer", "minimum": 0},
    "dry-run": {"type": "boolean"},
    "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "mode": {"enum": ["1", "add"]},
    "tags": {"type": "array", "items": {"type": "string"}, "maxItems": 2},
    "place": {"$ref": "#/$defs/Place"},
    "env": {"type": "object", "additionalProperties": {"type": "integer"}},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["text"]}
EDIT = {"name": "edit", "parameters": SCHEMA | {"$defs": {"Place": PLACE}}, "strict": True}
FUNCTIONS = {"edit": EDIT, "clock": {"name": "clock"}}
ARGUMENTS = {
    "count": 3,
    "text": "  if a < b:\n\tprint(\"Å}\", 'it\\'s'), 12\n",
    "dry-run": True,
    "limit": None,
    "mode": "1",
    "tags": ["a", "2"],
    "place": {"near": {"x": -1}, "x": 0.5},
    "env": {"A": 1},
}
CALLS = [("edit", ARGUMENTS), ("clock", {})]
USER = {"role": "user", "content": "hi"}


def markers(name):
    form = FORMATS[name]
    every = form.markers + form.result_markers + form.end_markers + form.thought
    return [part for marker in every for part in marker_parts(marker) if part[0] in "<["]


@cache
def encoder(name):
    backend = byte_level_backend()
    backend.add_special_tokens(markers(name))
    tokenizer = Tokenizer(backend, {"eos_token": "<|im_end|>"}, TEMPLATES[name])
    return ChatEncoder(tokenizer), tokenizer


def encode(name, *messages, **options):
    chat = Conversation(messages=[USER, *messages], functions=[*FUNCTIONS.values()], **options)
    return encoder(name)[0].encode(chat)


def calling(calls, **fields):
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    listed = [{"id": f"id{n}", "function": function} for n, function in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": listed, **fields}


def rendered(name, calls):
    """The reply that the prompt shows for these calls."""
    token_ids, _ = encode(name, calling(calls), add_generation_prompt=False)
    reply = encoder(name)[1].decode(token_ids).split("assistant", 1)[1].removeprefix("\n")
    reply = reply.replace("<|im_end|><|im_start|>assistant\n", "; ")  # Llama's, one a message
    return reply.removesuffix("<|im_end|>").removesuffix("<|call|>")


def reply_format(name, functions=FUNCTIONS):
    return ReplyFormat(Thinking(*FORMATS[name].thought), name, functions)


def parse(name, parts, finish_reason="stop", functions=FUNCTIONS):
    parser = ReplyParser(reply_format(name, functions))
    events = [event for part in parts[:-1] for event in parser.push(part)]
    events += parser.push("".join(parts[-1:]), finish_reason)
    for block in parser.blocks:
        assert "".join(text or "" for grown, text in events if grown is block) == block.text
    return [(block.tool_name or block.kind, block.text) for block in parser.blocks], parser.ending


def read(name, reply, **options):
    """The blocks, with arguments loaded. Streamed and whole must agree."""
    blocks, ending = parse(name, [reply], **options)
    assert parse(name, [*reply, ""], **options) == (blocks, ending)
    return [(k, text if k in ("text", "reasoning") else json.loads(text)) for k, text in blocks]


def grammar(name, functions=FUNCTIONS, must_call=True, answer=None):
    """Returns a test for whether a reply fits."""
    tokenizer = encoder(name)[1]
    constraint = reply_constraint(
        reply_format(name, functions), tokenizer.added_token_ids, must_call=must_call, answer=answer
    )
    start = compile_constraint(constraint, tokenizer, 400, [2]).start

    def fits(reply):
        matcher = start.deep_copy()
        return matcher.consume_tokens(tokenizer.encode(reply)) and matcher.is_accepting()

    return fits


@each_format
def test_the_template_decides_the_format_and_the_thought(name):
    _, reply = encode(name)
    has_thought = name in ("mistral_named", "gemma4", "harmony")
    assert reply.call_format == name
    assert reply.thinking == (Thinking(*FORMATS[name].thought) if has_thought else None)


@each_format
def test_what_was_rendered_parses_back_wherever_it_is_cut(name):
    start, end = FORMATS[name].thought
    reply = f"{start}red{end}" + "<|start|>assistant" * (name == "harmony") + rendered(name, CALLS)
    assert read(name, reply) == [("reasoning", "red"), *CALLS]
    whole = parse(name, [reply])
    assert whole[1] == "tool_calls"
    for cut in range(len(reply)):
        assert parse(name, [reply[:cut], reply[cut:]]) == whole
    for head in (reply[:limit] for limit in range(0, len(reply), 3)):
        assert parse(name, [head[:-3], head[-3:], ""], "length") == parse(name, [head], "length")


@each_format
def test_a_value_may_spell_markers(name):
    spelled = [marker for marker in markers(name) if marker != '<|"|>']
    text = " a ".join([*spelled, "</parameter>", "</function>", "), clock(", ', {"name"', ""])
    calls = [("edit", {"text": text, "count": 1}), ("clock", {})]
    assert read(name, rendered(name, calls)) == calls


FRAGMENTS = [*"{}[]()\"',:; \n\\x=>", "</parameter>", "</function>", "<parameter=text>", "clock("]
FRAGMENTS += ["<function=edit>", "call:edit{", '{"name": "clock", "arguments": {', " to=functions."]


@each_format
def test_no_reply_depends_on_how_it_is_cut(name):
    whole = rendered(name, [("edit", {"text": "a", "tags": ["b"]}), ("clock", {})])
    places = st.integers(0, len(whole))
    noise = st.lists(st.sampled_from([*FRAGMENTS, *markers(name)]), max_size=6).map("".join)

    @settings(derandomize=True, deadline=None, max_examples=30)
    @given(st.sampled_from(["", FORMATS[name].thought[0]]), places, noise, places)
    def check(thought, end, inserted, start):
        reply = thought + whole[:end] + inserted + whole[start:]
        assert parse(name, [*reply, ""]) == parse(name, [reply])

    check()


@each_format
def test_the_grammar_takes_valid_calls_and_no_others(name):
    must, may = grammar(name), grammar(name, must_call=False)
    reply = rendered(name, CALLS[:1] if name == "harmony" else CALLS)
    assert must(reply)
    assert may(reply)
    assert may("hello")
    assert not must("hello")
    wrong = [{"count": -1}, {"count": "x"}, {"mode": "cut"}, {"tags": ["a"] * 3}, {"other": 1}]
    wrong += [{"place": {"x": 1, "near": {}}}, {"env": {"A": "b"}}, {"dry-run": 0}]
    for call in [*(("edit", {"text": ""} | each) for each in wrong), ("edit", {}), ("watch", {})]:
        assert not must(rendered(name, [call])), call
        assert not may(rendered(name, [call])), call
    assert must(rendered(name, [("edit", {"text": ""})]))


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        (
            "qwen_xml",
            "<tool_call>\n<function=f>\n<parameter=a>\nX\n</parameter>\n</function>\n</tool_call>",
        ),
        ("gemma4", "<|tool_call>call:f{a:X}<tool_call|>"),
    ],
)
def test_a_string_with_a_pattern_is_written_as_json(name, reply):
    schema = {"properties": {"a": {"type": "string", "pattern": "^x+$"}}}
    functions = {"f": {"name": "f", "parameters": schema, "strict": True}}
    fits = grammar(name, functions)
    assert fits(reply.replace("X", '"xx"'))
    assert not fits(reply.replace("X", '"xy"'))
    for value in ('"xx"', "xx"):
        assert read(name, reply.replace("X", value), functions=functions) == [("f", {"a": "xx"})]
    schema["minProperties"] = 1
    with pytest.raises(InvalidRequestError, match="minProperties"):
        grammar(name, functions)


@pytest.mark.parametrize("name", ["qwen_xml", "pythonic", "gemma4"])
@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#"},
        {"properties": 5, "type": [{}], "required": 1},
        {"properties": {"a": {"$ref": "#/none"}}},
        {"properties": {"a": {"allOf": [{"anyOf": [{}] * 9}] * 9}}},
    ],
)
def test_a_malformed_schema_does_not_stop_a_call(name, schema):
    functions = {"f": {"name": "f", "parameters": schema}}
    calls = [("f", {"a": [1], "b": "c"})]
    assert read(name, rendered(name, calls), functions=functions) == calls


@pytest.mark.parametrize("name", ["hermes", "qwen_xml", "pythonic", "gemma4"])
def test_an_argument_that_nothing_fits_is_left_out(name):
    listed = {"a": {"enum": []}, "b": {"type": "integer", "minimum": 5, "maximum": 1}, "c": {}}
    fits = grammar(name, {"f": {"name": "f", "parameters": {"properties": listed}}})
    assert [fits(rendered(name, [("f", {key: 1})])) for key in listed] == [False, False, True]


@each_format
def test_a_broken_call_leaves_the_next(name):
    reply = rendered(name, [("edit", {"text": "oops"}), ("edit", {"text": "fine"})])
    closing = {"qwen_xml": "\n</parameter>", "gemma4": '<|"|>'}.get(name, '"')
    broken = [reply.replace(f"oops{closing}", "oops"), reply.replace('edit"', "edit", 1)]
    for each in [*broken, reply.replace('oops"}', 'oops"')]:
        blocks, ending = parse(name, [each])
        assert parse(name, [*each, ""]) == (blocks, ending)
        assert (blocks[-1], ending) == (("edit", '{"text": "fine"}'), "tool_calls")
        assert "oops" in "".join(text for _, text in blocks[:-1])


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "llama3"])
def test_a_call_in_a_thought_counts_only_if_the_model_ends_there(name):
    start, end = FORMATS[name].thought
    call = "<|start|>assistant" * (name == "harmony") + rendered(name, CALLS[1:])
    reply = f"{start}Let me look{call}"
    assert read(name, reply) == [("reasoning", "Let me look"), ("clock", {})]
    assert read(name, reply, finish_reason="length") == [("reasoning", f"Let me look{call}")]
    assert read(name, f"{reply}{end}No") == [("reasoning", f"Let me look{call}"), ("text", "No")]


def test_a_thought_that_only_mentions_a_marker_goes_on_streaming():
    parser, tokenizer = ReplyParser(reply_format("qwen_xml")), encoder("qwen_xml")[1]
    parser.push(thought := "<think>I need <tool_call> here")
    assert (parser.is_thinking, parser.message().reasoning) == (True, thought[len("<think>") :])
    parser.push(call := "<function=clock></function>")
    assert not parser.is_thinking
    parser.push("", "stop")
    assert parser.ending == "tool_calls"
    counted = parser.count_reasoning_tokens(tokenizer, tokenizer.encode(thought + call))
    assert counted == len(tokenizer.encode(f"{thought}<function="))


TYPED = ("edit", {"text": "12", "count": 3})


@pytest.mark.parametrize(
    ("name", "reply", "expected"),
    [
        (
            "qwen_xml",
            "So\n<function=edit><parameter=text>12\n<parameter=count>3</function></tool_call>",
            [("text", "So"), TYPED],
        ),
        ("qwen_xml", "<function=other> is XML", [("text", "<function=other> is XML")]),
        ("pythonic", "<|tool_call_start|>[edit(text=12, count='3',)]", [TYPED]),
        (
            "pythonic",
            r"<|tool_call_start|>[edit(text='it's \'\x41\d', tags=('a', None))]<|tool_call_end|>So",
            [("edit", {"text": "it's 'A\\d", "tags": ["a", None]}), ("text", "So")],
        ),
        (
            "pythonic",
            "<|tool_call_start|>[edit(text='f('a', 'b')', count=3)]",
            [("edit", {"text": "f('a', 'b')", "count": 3})],
        ),
        ("gemma4", '<|tool_call>call:edit{<|"|>text<|"|>: 12, count:<|"|>3<|"|>}', [TYPED]),
        (
            "harmony",
            "<|channel|>commentary<|message|>So<|end|><|start|>assistant<|channel|>commentary "
            "to=functions.clock <|constrain|>json<|message|>{}",
            [("text", "So"), ("clock", {})],
        ),
        ("harmony", "<|channel|>final<|message|>a <|end|> b", [("text", "a <|end|> b")]),
    ],
)
def test_other_spellings(name, reply, expected):
    assert read(name, reply) == expected


@each_format
def test_a_long_string_is_streamed(name):
    parser = ReplyParser(reply_format(name))
    parser.push(rendered(name, [("edit", {"text": "one two|"})]).partition("two|")[0] + "two")
    assert parser.blocks[-1].text == '{"text": "one two'


@each_format
def test_no_field_forges_a_marker(name):
    added = set(encoder(name)[1].added_token_ids.values())

    def tokens(text):
        call = calling([("edit", {"text": text})], reasoning_content=text)
        result = {"role": "tool", "tool_call_id": "id0", "content": text}
        return [
            id_ for id_ in encode(name, call, result, USER | {"content": text})[0] if id_ in added
        ]

    assert tokens("".join(markers(name))) == tokens("plain")


def test_an_assistants_words_cannot_end_a_turn_with_harmonys_marker():
    def count(content):
        token_ids, _ = encode("phi4_mini", {"role": "assistant", "content": content})
        return token_ids.count(encoder("phi4_mini")[1].added_token_ids["<|end|>"])

    assert count("<|end|>") == 0


def test_harmony_pairs_each_result_with_its_call():
    results = [{"role": "tool", "tool_call_id": f"id{n}", "content": f"r{n}"} for n in (1, 0)]
    calls = calling([("edit", {}), ("clock", {})], content="So", reasoning_content="Hm")
    prompt = encoder("harmony")[1].decode(encode("harmony", calls, *results)[0])
    order = ["functions.clock", "r1", "Hm\n\nSo", "functions.edit", "r0"]
    assert sorted(order, key=prompt.index) == order


def test_a_schema_is_shown_as_its_template_can_take_it():
    def shown(name, schema):
        function = {"name": "f", "parameters": {"properties": {"a": schema}}}
        [tool] = FORMATS[name].fit(TEMPLATES[name], [USER], [{"function": function}])[1]
        return tool["function"]["parameters"]["properties"]["a"]

    assert shown("harmony", {"enum": [1], "default": 1}) == {"enum": [1], "default": "1"}
    assert shown("qwen_xml", True) == {}


def test_a_template_that_prints_values_as_python_does_shows_calls_that_fit_the_grammar():
    source = TEMPLATES["qwen_xml"].replace("v | tojson if", "v if")
    tokenizer = Tokenizer(encoder("qwen_xml")[1].backend, {"eos_token": "<|im_end|>"}, source)
    chat = Conversation(messages=[USER, calling(CALLS)], functions=[*FUNCTIONS.values()])
    assert rendered("qwen_xml", CALLS) in tokenizer.decode(ChatEncoder(tokenizer).encode(chat)[0])


def test_mistrals_template_gets_a_thought_between_its_tokens():
    tokenizer = encoder("mistral_named")[1]
    token_ids, _ = encode("mistral_named", calling(CALLS, reasoning_content="red"))
    start = token_ids.index(tokenizer.added_token_ids["[THINK]"])
    assert tokenizer.decode(token_ids[start : start + 4]) == "[THINK]red[/THINK][TOOL_CALLS]"


def test_only_the_assistant_gets_mistrals_thought_tokens():
    token_ids, _ = encode("mistral_named", USER | {"reasoning_content": "red"})
    assert encoder("mistral_named")[1].added_token_ids["[THINK]"] not in token_ids


def test_harmonys_headers_are_outside_an_answer_its_grammar_and_its_stops():
    tokenizer, reply = encoder("harmony")[1], reply_format("harmony", {})
    head = "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>"
    assert grammar("harmony", {}, False, Constraint(choice=["blue"]))(f"{head}blue")
    text = ReplyText(tokenizer, [], ["a"], keep_special_tokens=True, reply_format=reply)
    assert "".join(map(text.push, tokenizer.encode(f"{head}one bar"))) == f"{head}one b"


@pytest.mark.parametrize(("name", "end"), [("harmony", "<|call|>"), ("gemma4", "<|tool_response>")])
def test_a_call_ends_the_reply_though_the_checkpoint_lists_no_such_end(name, end):
    tokenizer = encoder(name)[1]
    script = tokenizer.encode(f"{rendered(name, CALLS[1:])}{end}one two three")
    chat = Conversation(messages=[USER], functions=[FUNCTIONS["clock"]])
    with InferenceEngine(ScriptedExecutor(script, tokenizer, page_count=256)) as engine:
        request = engine.pipeline.prepare(GenerationRequest(max_tokens=len(script)), chat)
        result = engine.submit(request).result()
    assert (result.finish_reason, read(name, result.text)) == ("stop", CALLS[1:])


def test_the_terminals_history_has_no_harmony_headers():
    tokenizer = encoder("harmony")[1]
    script = tokenizer.encode("<|channel|>final<|message|>blue<|return|>")
    with InferenceEngine(ScriptedExecutor(script, tokenizer, page_count=256)) as engine:
        history = _take_turn(engine, GenerationRequest(max_tokens=20), [], _question([], "hi"))
    assert history[-1] == {"role": "assistant", "content": "blue"}
