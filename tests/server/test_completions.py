"""What a well-formed request gets, through the `openai` client."""

import orjson
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from prometheus_client.parser import text_string_to_metric_families

from ropeway.core.priority import Priority
from ropeway.server.access import ANYONE
from ropeway.server.llm.openai.completions import CompletionBody
from ropeway.text.grammar import matcher as grammar
from tests.support.fake_executor import TOKENIZER, FakeExecutor, ScriptedExecutor
from tests.support.tokenizers import encode_chat, sentencepiece_tokenizer

HELLO = [{"role": "user", "content": "hello"}]


def in_all_four_ways(server, **fields):
    """The set of (text, finish reason) over both routes, streamed and whole."""
    text = server.complete(**fields).choices[0]
    chat = server.chat(**fields).choices[0]
    texts = [chunk.choices[0] for chunk in server.complete(stream=True, **fields)]
    chats = [chunk.choices[0] for chunk in server.chat(stream=True, **fields)]
    assert not any(choice.finish_reason for choice in texts[:-1] + chats[:-1])
    return {
        (text.text, text.finish_reason),
        (chat.message.content, chat.finish_reason),
        ("".join(choice.text for choice in texts), texts[-1].finish_reason),
        ("".join(choice.delta.content or "" for choice in chats), chats[-1].finish_reason),
    }


@pytest.mark.parametrize(
    ("fields", "text", "finish_reason"),
    [
        ({}, "one two three four", "stop"),
        ({"max_tokens": 0}, "", "length"),
        ({"max_tokens": 2}, "one two", "length"),
        ({"max_tokens": 4}, "one two three four", "length"),
        ({"max_tokens": 10**9}, "one two three four", "stop"),
        ({"max_tokens": 3, "extra_body": {"max_completion_tokens": 1}}, "one", "length"),
        ({"stop": "wo thr"}, "one t", "stop"),
        ({"stop": ["four five"]}, "one two three four", "stop"),
        ({"stop": ["two three"], "max_tokens": 2}, "one two", "length"),
        ({"stop": None, "seed": None, "n": 1, "user": "me"}, "one two three four", "stop"),
        ({"extra_body": {"stop_token_ids": TOKENIZER.encode(" three")}}, "one two", "stop"),
        ({"max_tokens": 9, "extra_body": {"ignore_eos": True}}, "one two three four", "length"),
    ],
)
def test_how_an_answer_ends(server, fields, text, finish_reason):
    assert in_all_four_ways(server, **fields) == {(text, finish_reason)}


def test_characters_split_over_tokens(start_server):
    server = start_server("a🦩뷁b")
    assert in_all_four_ways(server) == {("a🦩뷁b", "stop")}
    assert in_all_four_ways(server, max_tokens=3) == {("a\ufffd", "length")}
    entries = server.chat(logprobs=True).choices[0].logprobs.content[:-1]
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "a🦩뷁b"
    logprobs = server.complete(logprobs=0).choices[0].logprobs
    assert logprobs.tokens[:2] == ["a", "bytes:\\xf0"]
    assert logprobs.text_offset == [0, 1, 1, 1, 1, 2, 2, 2, 3, 4]
    texts = [chunk.choices[0].text for chunk in server.complete(stream=True)]
    assert texts == ["a", "", "", "", "🦩", "", "", "뷁", "b", ""]


def test_text_that_looks_like_the_protocol_stays_text(start_server):
    text = '"\\\0\n\ndata: [DONE]\r\n\r\n'
    assert in_all_four_ways(start_server(text), max_tokens=99) == {(text, "stop")}


def test_a_sentencepiece_answer_keeps_its_first_space(start_server):
    tokenizer = sentencepiece_tokenizer()
    server = start_server(ScriptedExecutor(tokenizer.encode("blue pink")[1:], tokenizer))
    assert server.complete("red green").choices[0].text == " blue pink"
    echoed = server.complete("red green", echo=True, logprobs=0, max_tokens=2).choices[0]
    assert echoed.text == "red green blue pink"
    assert echoed.logprobs.tokens == ["<s>", " red", " green", " blue", " pink"]
    assert echoed.logprobs.text_offset == [0, 0, 3, 9, 14]


def test_answers_validate_against_the_clients_own_types(server):
    chat = {"messages": HELLO, "logprobs": True, "top_logprobs": 2}
    ChatCompletion.model_validate(server.http.post("/v1/chat/completions", json=chat).json())
    text = {"prompt": "red", "logprobs": 2}
    Completion.model_validate(server.http.post("/v1/completions", json=text).json())
    response = server.http.post("/v1/chat/completions", json=chat | {"stream": True})
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, nothing = response.text.split("\n\n")
    assert (done, nothing) == ("data: [DONE]", "")
    chunks = [ChatCompletionChunk.model_validate_json(e.removeprefix("data: ")) for e in events]
    assert chunks[0].choices[0].delta.role == "assistant"
    assert len({chunk.id for chunk in chunks}) == 1


def test_usage_counts_cached_tokens(server):
    prompt = TOKENIZER.encode(" pink" * 40)
    cold = server.complete(prompt).usage
    assert (cold.prompt_tokens, cold.completion_tokens, cold.total_tokens) == (40, 5, 45)
    assert cold.prompt_tokens_details.cached_tokens == 0
    *chunks, last = server.complete(prompt, stream=True, stream_options={"include_usage": True})
    assert not any(chunk.usage for chunk in chunks)
    assert (last.choices, last.usage.total_tokens) == ([], 45)
    assert last.usage.prompt_tokens_details.cached_tokens == 32
    salted = server.complete(prompt, extra_body={"cache_salt": "other"}).usage
    assert salted.prompt_tokens_details.cached_tokens == 0


@pytest.mark.parametrize("wrap", [lambda prompt: prompt, lambda prompt: [prompt]])
@pytest.mark.parametrize("prompt", ["red green", TOKENIZER.encode("red green")])
def test_every_form_of_prompt_echoes_alike(server, prompt, wrap):
    assert server.complete(wrap(prompt), echo=True, max_tokens=1).choices[0].text == "red greenone"


def test_scoring_a_prompt_cold_and_cached(server):
    prompt = "blue" + " red" * 39
    cold, cached = (
        server.complete(prompt, echo=True, logprobs=1, max_tokens=0).choices[0] for _ in range(2)
    )
    assert cold == cached
    assert cold.text == "".join(cold.logprobs.tokens) == prompt
    assert [value is None for value in cold.logprobs.token_logprobs] == [True] + [False] * 39
    assert cold.logprobs.top_logprobs[0] is None
    assert cold.logprobs.top_logprobs[1][" red"] == cold.logprobs.token_logprobs[1]
    assert cold.logprobs.text_offset == list(range(0, 160, 4))


@pytest.mark.parametrize("max_tokens", [0, 9])
def test_streamed_logprobs_join_into_the_whole_ones(server, max_tokens):
    fields = {"echo": True, "logprobs": 2, "stop": "three five", "max_tokens": max_tokens}
    whole = server.complete(**fields).choices[0]
    choices = [chunk.choices[0] for chunk in server.complete(stream=True, **fields)]
    assert "".join(choice.text for choice in choices) == whole.text
    for name, values in whole.logprobs:
        assert [v for choice in choices for v in getattr(choice.logprobs, name)] == values


def test_chat_logprobs(server):
    fields = {"logprobs": True, "top_logprobs": 3, "max_tokens": 4}
    whole = server.chat(**fields).choices[0].logprobs.content
    assert [entry.token for entry in whole] == ["one", " two", " three", " four"]
    assert {len(entry.top_logprobs) for entry in whole} == {3}
    streamed = [chunk.choices[0].logprobs for chunk in server.chat(stream=True, **fields)]
    assert [entry for part in streamed if part for entry in part.content] == whole


def test_prompt_logprobs_as_vllm_gives_them(server):
    extra = {"prompt_logprobs": 1}
    first, second = server.complete(extra_body=extra).choices[0].prompt_logprobs
    [green] = TOKENIZER.encode(" green")
    assert first is None
    assert second[str(green)]["decoded_token"] == " green"
    assert second["0"]["rank"] == 1
    chat = server.chat(extra_body=extra)
    assert len(chat.prompt_logprobs) == chat.usage.prompt_tokens


def test_sampling_fields_reach_the_model(start_server):
    executor, batches = FakeExecutor(vocab_size=1000), []
    executor.before_step = batches.append
    fields = {"temperature": 0.5, "top_p": 0.25, "top_k": 7, "min_p": 0.125, "seed": 0}
    fields["repetition_penalty"] = 1.5
    start_server(executor).chat(max_tokens=1, extra_body=fields)
    sampling = batches[0].segments[0].sampling
    assert {name: getattr(sampling, name) for name in fields} == fields


def test_the_template_gets_parts_and_the_developer_role_as_plain_messages(start_server):
    executor, batches = ScriptedExecutor([]), []
    executor.before_step = batches.append
    developer = {"role": "developer", "content": [{"type": "text", "text": "red"}]}
    start_server(executor).chat(messages=[developer, *HELLO])
    expected = encode_chat(TOKENIZER, [{"role": "system", "content": "red"}, *HELLO])
    assert list(batches[0].segments[0].token_ids) == expected


@pytest.mark.parametrize(
    ("given", "priority"),
    [
        *((priority.name.lower(), priority) for priority in Priority),
        (-5, Priority.HIGH),
        (0, Priority.NORMAL),
        (5, Priority.BACKGROUND),
    ],
)
def test_priority_spellings(given, priority):
    assert CompletionBody(prompt="red", priority=given).sampling(ANYONE).priority is priority


def test_a_body_saved_on_windows_and_sent_by_curl(server):
    body = orjson.dumps({"prompt": "red"}, option=orjson.OPT_INDENT_2).replace(b"\n", b"\r\n")
    headers = {"content-type": "application/x-www-form-urlencoded"}
    response = server.http.post("/v1/completions", content=b"\xef\xbb\xbf" + body, headers=headers)
    assert response.json()["choices"][0]["text"] == "one two three four"


def test_an_unknown_field_is_logged_once(server, caplog):
    for _ in range(2):
        server.complete(extra_body={"temprature\n": 0})
    assert caplog.messages == ["Ignoring unknown request fields: ['temprature\\n']"]


def test_models(server):
    assert [model.id for model in server.client.models.list()] == ["fake", "org/alias"]
    assert server.client.models.retrieve("org/alias").max_model_len == 128
    assert server.client.completions.create(model="org/alias", prompt="red").model == "org/alias"


def test_metrics(start_server):
    server = start_server("one two")
    server.complete("red green blue")
    values = {
        (sample.name, sample.labels.get("outcome")): sample.value
        for family in text_string_to_metric_families(server.http.get("/metrics").text)
        for sample in family.samples
    }
    assert values["ropeway_requests_total", "stop"] == 1
    assert values["ropeway_prompt_tokens_total", None] == 3
    assert values["ropeway_generated_tokens_total", None] == 3
    assert values["ropeway_kv_pages", None] == 64
    assert values["ropeway_kv_pages_used", None] == 0


@pytest.mark.parametrize(
    ("tier", "priority"), [("flex", Priority.BACKGROUND), ("priority", Priority.HIGH)]
)
def test_service_tiers(server, tier, priority):
    assert CompletionBody(prompt="red", service_tier=tier).sampling(ANYONE).priority is priority
    assert server.chat(service_tier=tier).service_tier == tier


def test_prompts_share_one_compiled_grammar(server, monkeypatch):
    compiled, compile_once = [], grammar._compile
    monkeypatch.setattr(grammar, "_compile", lambda *a: compiled.append(a) or compile_once(*a))
    form = {"structured_outputs": {"regex": "[a-z ]+"}}
    answer = server.complete(["red"] * 5, max_tokens=1, extra_body=form)
    assert (len(answer.choices), len(compiled)) == (5, 1)


def test_choices_are_numbered_prompt_by_prompt(server):
    fields = {"prompt": ["red", "blue pink"], "n": 2, "echo": True, "max_tokens": 2}
    expected = ["redone two"] * 2 + ["blue pinkone two"] * 2
    whole = server.complete(**fields)
    assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(expected))
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (3, 8)
    texts, endings = [""] * 4, []
    for chunk in server.complete(stream=True, **fields):
        [choice] = chunk.choices
        texts[choice.index] += choice.text
        endings += [choice.index] * (choice.finish_reason == "length")
    assert (texts, sorted(endings)) == (expected, [0, 1, 2, 3])
