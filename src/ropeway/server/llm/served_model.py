"""Fits requests of any dialect to the model being served."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from ropeway.chat.conversation import Conversation
from ropeway.chat.reply_format import (
    THINK_END,
    CallFormat,
    ReplyFormat,
    Thinking,
    call_format_of,
)
from ropeway.chat.reply_grammar import reply_constraint
from ropeway.core.errors import InvalidRequestError
from ropeway.core.request import GenerationRequest
from ropeway.engine.engine import InferenceEngine
from ropeway.server.errors import ModelNotFoundError
from ropeway.serving.response_store import ResponseStore
from ropeway.text.tokenizer import Tokenizer

_THINKING_SWITCHES = ("enable_thinking", "thinking")  # Templates spell it in both ways.


@dataclass(frozen=True, slots=True)
class Turn:
    """A prepared request for the assistant's next message, and how to read that message."""

    request: GenerationRequest
    reply_format: ReplyFormat


class ServedModel:
    """One engine under each of `names`. The first is for requests that name none.

    The methods that take a prompt are slow for a long one, so keep that off the event loop.
    """

    def __init__(
        self,
        engine: InferenceEngine,
        names: Sequence[str],
        template_arguments: Mapping[str, Any] | None = None,
        responses: ResponseStore | None = None,
    ) -> None:
        self.engine = engine
        self.responses = responses
        """None where nothing is stored, as in a batch."""
        self.on_continued: Callable[[str, str], None] = lambda response_id, previous_id: None
        """With this, a router keeps a chain of responses on one replica."""
        self.require_room: Callable[[GenerationRequest], None] = lambda sampling: None
        """With this, a full queue turns a request away before its prompt is tokenized."""
        self.names = names
        self.tokenizer: Tokenizer = engine.model.tokenizer
        self.max_model_len: int = engine.model.max_model_len
        self._template = self.tokenizer.chat_template or ""
        self._template_arguments = dict(template_arguments or {})

    def resolve(self, name: str | None) -> str:
        if name and name not in self.names:
            served = ", ".join(map(repr, self.names))
            raise ModelNotFoundError(
                f"The model {name[:200]!r} does not exist. This server has {served}.", "model"
            )
        return name or self.names[0]

    def prepare_turn(self, conversation: Conversation, sampling: GenerationRequest) -> Turn:
        self.require_room(sampling)
        token_ids, thinking = self.encode(conversation, self.max_model_len)
        functions, choice = conversation.offered_functions(), conversation.tool_choice
        call_format = call_format_of(self._template)
        # Made to call in a format that it never learned, a model may not know when to stop.
        can_stop = call_format is not None or choice.mode != "required"
        reply_format = ReplyFormat(
            thinking,
            (call_format or CallFormat.HERMES) if functions else None,
            frozenset(function["name"] for function in functions),
            can_stop if choice.parallel is None else choice.parallel,
        )
        added_token_ids = self.tokenizer.added_token_ids
        request = replace(sampling, prompt_token_ids=token_ids, thinking=thinking.name)
        if request.constraint and reply_format.markers:
            self.engine.prepare(request)  # It must compile alone before it is built into another.
        constraint = reply_constraint(
            reply_format,
            added_token_ids,
            functions,
            must_call=choice.mode == "required",
            answer=request.constraint,
        )
        request = replace(request, constraint=constraint)
        marker_ids = [added_token_ids[m] for m in reply_format.markers if m in added_token_ids]
        if not all(map(self.tokenizer.visible_bytes, marker_ids)):
            request = replace(request, skip_special_tokens=False)
        return Turn(self.engine.prepare(request), reply_format)

    def encode(
        self, conversation: Conversation, max_model_len: int | None = None
    ) -> tuple[list[int], Thinking]:
        """The prompt, and whether the reply to it begins with reasoning."""
        messages, functions = conversation.messages, conversation.offered_functions()
        arguments = self._arguments_for(conversation)
        is_continued = conversation.continue_final_message
        token_ids = self.tokenizer.encode_chat(
            messages,
            max_model_len,
            tools=[{"type": "function", "function": function} for function in functions],
            template_arguments=arguments,
            continue_final_message=is_continued,
            add_generation_prompt=conversation.add_generation_prompt,
            fits_tools=True,
        )
        thinking = self.tokenizer.thinking_after(token_ids, messages, is_continued=is_continued)
        is_unwanted = arguments.get("enable_thinking") is False and not is_continued
        if thinking is Thinking.BEGUN and is_unwanted:
            # The template has no switch, so the model is shown a thought that is over.
            closing = self.tokenizer.encode(f"\n{THINK_END}\n\n", add_special_tokens=False)
            return token_ids + closing, Thinking.NO
        return token_ids, thinking

    def _arguments_for(self, conversation: Conversation) -> dict[str, Any]:
        arguments = {} if conversation.reasons_unasked else dict.fromkeys(_THINKING_SWITCHES, False)
        arguments |= self._template_arguments
        if (effort := conversation.reasoning_effort) is not None:
            arguments |= dict.fromkeys(_THINKING_SWITCHES, effort != "none")
            return {**arguments, "reasoning_effort": effort, **conversation.template_arguments}
        return {**arguments, **conversation.template_arguments}


@contextmanager
def fields_named(**wire_names: str) -> Iterator[None]:
    """Makes errors name a field as the client spelled it, and not as the engine does."""
    try:
        yield
    except InvalidRequestError as error:
        if error.field in wire_names:
            error.args = (str(error).replace(error.field, wire_names[error.field], 1),)
            error.field = wire_names[error.field]
        raise
