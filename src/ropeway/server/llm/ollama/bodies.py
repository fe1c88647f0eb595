"""`/api/chat` and `/api/generate`: the requests."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from ropeway.chat.conversation import Conversation, Json
from ropeway.chat.images import image_text
from ropeway.core.constraint import Constraint
from ropeway.core.errors import refusal
from ropeway.core.request import MAX_TOP_LOGPROBS, GenerationRequest
from ropeway.server.access import Caller
from ropeway.server.errors import fields_named
from ropeway.server.llm.answer import Exchange
from ropeway.server.llm.bodies import Items, SamplingBody, StopStrings, Strict
from ropeway.server.llm.message_parts import function_definition, tool_call
from ropeway.server.llm.ollama.writers import ChatWriter, GenerateWriter
from ropeway.serving.served_model import ServedModel

_SAME_OPTIONS = {
    *("temperature", "top_k", "top_p", "min_p", "seed", "stop"),
    *("presence_penalty", "frequency_penalty"),
}
_WIRE_NAMES = {name: f"options.{name}" for name in _SAME_OPTIONS} | {
    "repetition_penalty": "options.repeat_penalty"
}
_EFFORT_OF_THINK = {False: "none", True: "medium", "max": "high"}


class _Options(BaseModel):
    """Not strict, since Ollama takes 40.0 for 40. The others concern loading, or are obsolete."""

    model_config = ConfigDict(extra="ignore")

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    """With the same seed, a request gives the same tokens under any load."""
    stop: StopStrings | None = None
    """Text that ends the answer, and is left out of it."""
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = None
    """Above 1, discourages tokens that are anywhere in the context."""
    repeat_last_n: int | None = None
    """0 turns `repeat_penalty` off. Other values have no effect."""
    num_predict: int | None = None
    """Most tokens in the answer. Negative is no limit."""
    typical_p: float | None = None
    """Refused, unless it is 1."""

    def engine_fields(self) -> Json:
        if self.typical_p not in (None, 1):
            raise refusal("options.typical_p", "is not supported, and would change the answer")
        fields = self.model_dump(include=_SAME_OPTIONS, exclude_none=True)
        if self.repeat_penalty is not None or self.repeat_last_n == 0:
            fields["repetition_penalty"] = 1.0 if self.repeat_last_n == 0 else self.repeat_penalty
        if self.num_predict and self.num_predict > 0:  # -1 and -2 both fill the context.
            fields["max_tokens"] = self.num_predict
        return fields


class _Body(SamplingBody):
    stream: bool = True
    options: _Options = _Options()
    """Sampling. What is left out takes the model's own default."""
    format: Any = ""
    """json, or a JSON schema that the answer is held to."""
    think: Literal[True, False, "low", "medium", "high", "max"] | None = None
    """Whether, or how much, the model reasons."""
    logprobs: bool = False
    """Gives each token's log probability, from before any sampling setting."""
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    """With `logprobs`, how many alternatives to list for each token."""
    keep_alive: Any = None
    """How long the model stays loaded when idle: seconds, or such as 1h30m. Negative is for
    ever."""
    truncate: bool = False
    """Has no effect: a prompt that is too long is refused, and never cut."""
    shift: bool = False
    """Has no effect: a prompt that is too long is refused, and never cut."""

    def request(self, caller: Caller) -> GenerationRequest:
        logprobs = self.top_logprobs if self.logprobs else None
        fields = self.options.engine_fields()
        return self.sampling(caller, constraint=self._constraint(), logprobs=logprobs, **fields)

    def conversation(self, messages: list[Json], **fields: Any) -> Conversation:
        effort = None if self.think is None else _EFFORT_OF_THINK.get(self.think, str(self.think))
        return Conversation(messages=messages, reasoning_effort=effort, **fields)

    def names_for_errors(self) -> dict[str, str]:
        return _WIRE_NAMES | {"constraint": "format" if self.format else "tools"}

    def _constraint(self) -> Constraint | None:
        if self.format == "":
            return None
        if self.format != "json" and not isinstance(self.format, dict):
            raise refusal("format", 'must be "json" or a JSON schema')
        return Constraint(json_schema={"type": "object"} if self.format == "json" else self.format)


class _CalledFunction(Strict):
    name: str
    """The function's name."""
    arguments: Json | None = None
    """Its arguments."""


class _ToolCall(Strict):
    id: str | None = None
    """What its result gives as `tool_call_id`."""
    function: _CalledFunction
    """What was called."""


class _Message(Strict):
    role: Annotated[
        Literal["system", "user", "assistant", "tool"],
        BeforeValidator(lambda role: role.lower() if isinstance(role, str) else role),
    ]
    """Whose message it is."""
    content: str | None = None
    """Its text."""
    thinking: str | None = None
    """The assistant's reasoning."""
    images: Items[str] | None = None
    """Images, in base64."""
    tool_calls: Items[_ToolCall] | None = None
    """The calls that the assistant made."""
    tool_name: str | None = None
    """The tool whose result this is."""
    tool_call_id: str | None = None
    """The call whose result this is."""


class _Tool(Strict):
    function: Json
    """Its `name`, `description` and the JSON schema of its `parameters`."""


class ChatBody(_Body):
    messages: Items[_Message]
    """The conversation so far. With none, the model is only loaded."""
    tools: Items[_Tool] = Field(default_factory=list)
    """The tools that the model may call."""


class GenerateBody(_Body):
    prompt: str = ""
    """A user's message. With none, the model is only loaded."""
    images: Items[str] | None = None
    """Images, in base64."""
    system: str = ""
    """A system message."""
    raw: bool = False
    """Continues the prompt as it is, without the chat template."""
    context: Items[int] = Field(default_factory=list)
    """The `context` of an earlier answer, which this one continues."""


class ShowBody(Strict):
    model: str
    """A served name."""


def chat(model: ServedModel, fields: Json, caller: Caller) -> Exchange:
    body = ChatBody.read(fields)
    messages = list(_template_messages(body.messages))
    functions = [
        function_definition(tool.function, f"tools[{index}].function", "parameters")
        for index, tool in enumerate(body.tools)
    ]
    last = body.messages[-1] if messages else None
    is_prefilled = bool(last and last.role == "assistant" and last.content and not last.tool_calls)
    conversation = body.conversation(
        messages, functions=functions, continue_final_message=is_prefilled
    )
    with fields_named(**body.names_for_errors()):
        request = model.prepare_chat(conversation, body.request(caller))
    return ChatWriter(model, body.model, request).exchange(body.stream)


def generate(model: ServedModel, fields: Json, caller: Caller) -> Exchange:
    body = GenerateBody.read(fields, template=("",))
    if body.raw and (body.system or body.context or body.images):
        raise refusal("raw", "cannot be combined with `system`, `context` or `images`")
    if (
        model.pipeline.model.image_processor
        and model.pipeline.model.require_images()[1] in body.context
    ):
        raise refusal("context", "has an image's tokens, but not the image. Use /api/chat")
    sampling = body.request(caller)
    with fields_named(**body.names_for_errors(), messages="prompt", prompt_token_ids="context"):
        if body.raw or not (model.tokenizer.chat_template or body.system or body.images):
            model.backend.require_room(sampling)
            request = model.pipeline.prepare(replace(sampling, prompt=body.prompt))
        else:
            turns = {"system": body.system, "user": _content(body.images, body.prompt, "images")}
            messages = [{"role": role, "content": text} for role, text in turns.items() if text]
            request = model.prepare_chat(body.conversation(messages), sampling)
        if body.context:
            token_ids = [*body.context, *(request.prompt_token_ids or ())]
            request = model.pipeline.prepare(replace(request, prompt_token_ids=token_ids))
    writer = GenerateWriter(model, body.model, request, is_raw=body.raw)
    return writer.exchange(body.stream)


def _content(images: list[str] | None, text: str, field: str) -> str:
    """As in Ollama, images come before the text."""
    return "".join(image_text(each, f"{field}[{i}]") for i, each in enumerate(images or ())) + text


def _template_messages(messages: list[_Message]) -> Iterator[Json]:
    """Ollama's calls need no ids, but templates do. A result answers the first call that fits."""
    unanswered: dict[str, str] = {}
    for index, message in enumerate(messages):
        field = f"messages[{index}]"
        content = _content(message.images, message.content or "", f"{field}.images")
        turn: Json = {"role": message.role, "content": content}
        if message.thinking:
            turn["reasoning_content"] = message.thinking
        if message.tool_calls:
            unanswered, turn["tool_calls"] = {}, []
            for number, call in enumerate(message.tool_calls):
                call_id, function = call.id or f"call_{index}_{number}", call.function
                unanswered[call_id] = function.name
                arguments = function.arguments or {}
                turn["tool_calls"].append(tool_call(call_id, function.name, arguments, field))
        if message.role == "tool":
            fits = (id_ for id_, name in unanswered.items() if message.tool_name in (None, name))
            turn["tool_call_id"] = message.tool_call_id or next(fits, f"call_{index}")
            if name := unanswered.pop(turn["tool_call_id"], message.tool_name):
                turn["name"] = name
        yield turn
