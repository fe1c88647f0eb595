"""Chats through the library: tools, typed answers, `await`, and arrays of ids."""

import asyncio
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pydantic import BaseModel

from ropeway import (
    Constraint,
    GenerationRequest,
    InferenceEngine,
    InvalidRequestError,
    RequestAbortedError,
    ToolCall,
)
from tests.support.chat_models import CALLS, TOOLS, TWO_CALLS, ChatExecutor
from tests.support.fake_executor import FakeExecutor

HELLO = [{"role": "user", "content": "hello"}]


class Album(BaseModel):
    folder: Path
    tags: set[str]
    cover: bytes


ALBUM = '{"folder": "/a", "tags": ["red"], "cover": "x"}'


@pytest.mark.parametrize("name", ["no tools", "hermes", "llama", "mistral", "mistral named"])
def test_a_tool_loop(name):
    model = ChatExecutor(name)
    model.say(TWO_CALLS[name])
    request = GenerationRequest(
        messages=HELLO, tools=TOOLS, tool_choice="required", parallel_tool_calls=True
    )
    with InferenceEngine(model) as engine:
        reply = engine.submit(request).result().message
        assert reply.tool_calls == [ToolCall(*call) for call in CALLS]
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": f"{call.name} says pink"}
            for call in reply.tool_calls
        ]
        for choice in ("auto", None):
            turn = replace(
                request, messages=[*HELLO, reply.to_dict(), *results], tool_choice=choice
            )
            prompt = model.model.tokenizer.decode(engine.prepare(turn).prompt_token_ids)
            assert prompt.index('"Å}\\"s"') < prompt.index("weather says") < prompt.index("clock s")


@pytest.mark.parametrize("choice", ["clock", {"type": "function", "function": {"name": "clock"}}])
def test_a_named_tool_is_called_whatever_the_model_would_say(choice):
    model = ChatExecutor("llama")
    model.say("hello")
    request = GenerationRequest(messages=HELLO, tools=TOOLS, tool_choice=choice)
    with InferenceEngine(model) as engine:
        assert engine.submit(request).result().message.tool_calls == [ToolCall("clock", "{}")]
        for bad in ("kettle", 3, {"type": "function"}):
            with pytest.raises(InvalidRequestError) as caught:
                engine.submit(replace(request, tool_choice=bad))
            assert caught.value.field == "tool_choice"


def test_a_pydantic_class_shapes_the_answer():
    model = ChatExecutor("always thinks")
    album = Album.model_validate_json(ALBUM)
    with InferenceEngine(model) as engine:
        model.say(f"red</think>{ALBUM}")
        request = GenerationRequest(messages=HELLO, constraint=Constraint(json_schema=Album))
        message = engine.submit(replace(engine.prepare(request), seed=1)).result().message
        assert (message.reasoning, message.parsed) == ("red", album)
        with pytest.raises(ValueError, match="Invalid JSON"):
            _ = engine.submit(replace(request, max_tokens=12)).result().message.parsed
        model.say(ALBUM)
        plain = GenerationRequest("hello", constraint=request.constraint)
        assert engine.submit(plain).result().message.parsed == album
        # A schema alone leaves no room for a thought, so that `text` is the JSON.
        by_schema = replace(request, constraint=Constraint(json_schema=Album.model_json_schema()))
        result = engine.submit(by_schema).result()
        assert (result.text, result.message.parsed["tags"]) == (ALBUM, ["red"])
        for schema, strict in ((Album, True), (Path, False), (BaseModel, False)):
            with pytest.raises(InvalidRequestError):
                engine.submit(
                    replace(plain, constraint=Constraint(json_schema=schema, strict=strict))
                )


def test_awaiting_a_handle_gives_its_outcome_and_cancelling_aborts():
    model, gate = FakeExecutor(vocab_size=1000), threading.Event()
    model.before_step = lambda batch: gate.wait(30)

    async def main(engine):
        handles = [engine.submit(GenerationRequest("a", max_tokens=3)) for _ in range(4)]
        tasks = list(map(asyncio.ensure_future, handles))
        await asyncio.sleep(0)
        tasks[0].cancel()
        handles[1].abort()
        handles[2].future.cancel()
        outcomes = await asyncio.gather(*tasks[:3], return_exceptions=True)
        assert list(map(type, outcomes)) == [asyncio.CancelledError, *[RequestAbortedError] * 2]
        assert engine.stats.requests_by_outcome["aborted"] == 3
        gate.set()
        assert await tasks[3] is await handles[3] is handles[3].result()

    with InferenceEngine(model) as engine:
        try:
            asyncio.run(main(engine))
        finally:
            gate.set()


def test_ids_may_be_arrays():
    def request(ids):
        return GenerationRequest(prompt_token_ids=ids, stop_token_ids=ids, max_tokens=5, seed=1)

    ids = np.array([7, 8, 9], np.int32)
    with InferenceEngine(FakeExecutor()) as engine:
        expected = engine.submit(request([7, 8, 9])).result().choices
        assert engine.submit(request(ids)).result().choices == expected
        with engine.open_sequence(ids) as sequence:
            sequence.submit(request(ids)).result()
            assert sequence.token_ids[:6] == (7, 8, 9) * 2
        for bad in (ids / 2, ids[None], ids[:0], ids[0]):
            with pytest.raises(InvalidRequestError, match="prompt_token_ids"):
                engine.submit(request(bad))
