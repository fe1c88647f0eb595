"""`store`, `previous_response_id`, and the fields that keep a conversation's pages."""

import openai
import pytest

from ropeway.storage.directory import StateDirectory
from tests.support.chat_models import TOOLS, TWO_CALLS, ChatExecutor
from tests.support.fake_executor import TOKENIZER, ScriptedExecutor

FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]


def respond(server, input="red", *, stream=False, **fields):
    answer = server.client.responses.create(model="fake", input=input, stream=stream, **fields)
    return list(answer)[-1].response if stream else answer


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_retrieve_and_delete(server, stream):
    responses = server.client.responses
    made = respond(server, stream=stream, metadata={"雨": "<b>"})
    assert responses.retrieve(made.id).to_dict() == made.to_dict()
    deleted = server.http.delete(f"/v1/responses/{made.id}").json()
    assert deleted == {"id": made.id, "object": "response", "deleted": True}
    for gone in (made, respond(server, stream=stream, store=False)):
        for action in (responses.retrieve, responses.delete):
            with pytest.raises(openai.NotFoundError, match=gone.id):
                action(gone.id)
        with pytest.raises(openai.BadRequestError) as caught:
            respond(server, previous_response_id=gone.id, stream=stream)
        assert caught.value.code == "previous_response_not_found"


def test_a_continued_conversation_is_the_one_that_a_client_would_have_sent(start_server):
    executor = ChatExecutor("hermes")
    executor.say(TWO_CALLS["hermes"])
    server = start_server(executor)
    first = respond(server, instructions="pink", tools=FLAT_TOOLS)
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "green"}
        for call in first.output[1:]
    ]
    executor.say("hello")
    second = respond(server, results, previous_response_id=first.id)
    question, last = ({"role": "user", "content": text} for text in ("red", "blue"))
    spelt = [question, *first.output, *results, *second.output, last]
    referred = [
        item if type(item) is dict else {"type": "item_reference", "id": item.id} for item in spelt
    ]
    with server.submissions() as submitted:
        respond(server, spelt)
        respond(server, referred)
        server.client.responses.delete(first.id)
        third = respond(server, "blue", previous_response_id=second.id)
    [prompt] = {executor.model.tokenizer.decode(r.prompt_token_ids) for r in submitted}
    assert prompt.count("green") == 2
    assert "pink" not in prompt  # Instructions are not carried over.
    assert third.previous_response_id == second.id


def test_responses_outlast_a_restart_and_damage_spares_other_conversations(
    start_server, tmp_path, caplog
):
    with StateDirectory.open(tmp_path) as directory:
        server = start_server("one two", state_directory=directory)
        damaged = respond(server)
        [file] = (tmp_path / "records/response-turns").iterdir()
        after_damaged = respond(server, previous_response_id=damaged.id)
        kept, deleted = respond(server, stream=True), respond(server)
        server.client.responses.delete(deleted.id)
    file.write_bytes(file.read_bytes().replace(b"one", b"two"))
    with StateDirectory.open(tmp_path) as directory:
        server = start_server("three", state_directory=directory)
        assert server.client.responses.retrieve(kept.id).output_text == "one two"
        assert respond(server, previous_response_id=kept.id).output_text == "three"
        for gone in (damaged, deleted):
            assert server.http.get(f"/v1/responses/{gone.id}").status_code == 404
        assert server.client.responses.retrieve(after_damaged.id).output_text == "one two"
        with pytest.raises(openai.BadRequestError, match="earlier turn's record is damaged"):
            respond(server, previous_response_id=after_damaged.id)
    assert file.name in caplog.text


@pytest.mark.parametrize(
    ("fields", "seconds"),
    [
        ({"prompt_cache_key": "a"}, 600),
        ({"prompt_cache_key": "a", "prompt_cache_retention": "24h"}, 86_400),
        ({"prompt_cache_retention": "in_memory", "prompt_cache_options": {"ttl": "30m"}}, 1800),
        ({"prompt_cache_key": ""}, None),
    ],
)
def test_how_long_pages_are_retained(server, fields, seconds):
    with server.submissions() as submitted:
        server.chat(**fields)
    [request] = submitted
    assert (request.prompt_cache_key and request.prompt_cache_retention_s) == seconds


@pytest.mark.parametrize(
    ("fields", "deletes", "is_retained"),
    [
        ({"store": False}, False, False),
        ({"store": False, "prompt_cache_key": "a"}, False, True),
        ({}, False, True),
        ({}, True, False),
    ],
)
def test_a_conversations_pages_outlast_other_traffic(start_server, fields, deletes, is_retained):
    server = start_server(ScriptedExecutor(TOKENIZER.encode("one"), page_count=16))
    text = "red" + " green" * 40
    response = respond(server, text, **fields)
    if deletes:
        server.client.responses.delete(response.id)
    for token in range(5, 11):  # In turn: two at once would need even the retained pages.
        server.complete([token] * 100)
    cached_tokens = respond(server, text).usage.input_tokens_details.cached_tokens
    assert cached_tokens == ((response.usage.input_tokens - 1) // 16 * 16 if is_retained else 0)


def test_prewarming_reads_the_prompt_and_says_nothing(server):
    text = "pink" + " blue" * 30
    assert respond(server, text, prompt_cache_options={"prewarm": True}).output == []
    assert respond(server, text).usage.input_tokens_details.cached_tokens >= 32
