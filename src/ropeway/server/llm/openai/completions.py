"""`/v1/completions`."""

from dataclasses import replace
from typing import Annotated

from pydantic import PlainValidator

from ropeway.chat.conversation import Json
from ropeway.core.errors import refusal
from ropeway.core.request import PreparedRequest
from ropeway.core.results import TokenChunk
from ropeway.server.access import Caller
from ropeway.server.errors import fields_named
from ropeway.server.llm.answer import Exchange
from ropeway.server.llm.bodies import TEXTS_SCHEMA
from ropeway.server.llm.openai.bodies import ChoicesBody, TokenLimit
from ropeway.server.llm.openai.logprobs import CompletionLogprobs, prompt_logprobs
from ropeway.server.llm.openai.writers import ChoicesWriter
from ropeway.serving.served_model import ServedModel

MAX_CHOICES_IN_ALL = 512  # Half of the default queue.

_Prompt = str | list[int]


def _is_prompt(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) <= {int})


def _parse_prompts(value: object) -> object:
    if _is_prompt(value):
        return [value]
    if isinstance(value, list) and all(map(_is_prompt, value)):
        return value
    raise ValueError("Input should be a string, a list of token ids, or a list of these")


class CompletionBody(ChoicesBody):
    prompt: Annotated[list[_Prompt], PlainValidator(_parse_prompts), TEXTS_SCHEMA]
    """A text or its token ids, or a list of these, for up to 512 choices in all."""
    max_tokens: TokenLimit | None = 16
    echo: bool = False
    """Puts the prompt, and with `logprobs` its scores, before the answer."""
    logprobs: int | None = None
    """Gives each token's log probability, with so many alternatives, up to 20."""


def prepare(model: ServedModel, fields: Json, caller: Caller) -> Exchange:
    body = CompletionBody.read(fields, add_special_tokens=(True,))
    if len(body.prompt) > 1 and len(body.prompt) * body.n > MAX_CHOICES_IN_ALL:
        raise refusal("prompt", f"asks for more than {MAX_CHOICES_IN_ALL} choices in all")
    sampling = body.sampling(caller, logprobs=body.logprobs)
    if body.echo and body.logprobs is not None:
        sampling = replace(sampling, prompt_logprobs=max(body.logprobs, body.prompt_logprobs or 0))
    if len(body.prompt) == 1 and isinstance(body.prompt[0], str):  # Several are counted one by one.
        model.backend.require_room(sampling)
    with fields_named(prompt_token_ids="prompt", constraint=body.constraint_field()):
        requests = []
        for prompt in body.prompt:
            given: Json = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
            requests.append(model.pipeline.prepare(replace(sampling, **given)))
            sampling = replace(sampling, constraint=requests[0].constraint)  # compiled once
    return Exchange(requests, TextWriter(body, model, requests), body.stream)


class TextWriter(ChoicesWriter[CompletionBody]):
    _ID_PREFIX = "cmpl-"
    _OBJECT = _CHUNK_OBJECT = "text_completion"

    def __init__(
        self, body: CompletionBody, model: ServedModel, requests: list[PreparedRequest]
    ) -> None:
        super().__init__(body, model, requests)
        self._logprobs_of_choice: dict[int, CompletionLogprobs] = {}

    def _text_fields(self, text: str) -> Json:
        return {"text": text}

    def _streamed_fields(self, chunk: TokenChunk) -> list[Json]:
        return [self._whole_fields(chunk)]

    def _whole_fields(self, chunk: TokenChunk) -> Json:
        body, prompt_index = self._body, chunk.index // self._body.n
        is_first = chunk.index not in self._logprobs_of_choice
        echoes = body.echo and is_first
        token_ids = self._requests[prompt_index].prompt_token_ids or ()
        scores = self._logprobs_of_choice.setdefault(
            chunk.index, CompletionLogprobs(self._tokenizer, body.logprobs or 0)
        )
        prompt = body.prompt[prompt_index] if echoes else ""
        prompt = prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt)
        logprobs = None
        if body.logprobs is not None:
            head = (
                scores.of_prompt(prompt, token_ids, chunk.prompt_logprobs or ()) if echoes else {}
            )
            tail = scores.of_output(chunk.logprobs or ())
            logprobs = {name: head.get(name, []) + tail[name] for name in tail}
        fields: Json = {
            "text": prompt + chunk.text,
            "logprobs": logprobs,
            "finish_reason": chunk.finish_reason,
        }
        if body.return_token_ids:
            fields["prompt_token_ids"] = token_ids if is_first else None
            fields["token_ids"] = chunk.token_ids
        if body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = prompt_logprobs(
                self._tokenizer, chunk.prompt_logprobs or (), body.prompt_logprobs
            )
        return fields
