"""The one form that a chat takes, whichever dialect it came in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from ropeway.core.errors import InvalidRequestError
from ropeway.core.request import GenerationRequest

Json = dict[str, Any]

_THINKING_SWITCHES = ("enable_thinking", "thinking")  # Templates spell it in both ways.


@dataclass(frozen=True, slots=True)
class ToolChoice:
    """Whether a reply may or must call tools, and which."""

    mode: Literal["none", "auto", "required"] = "auto"
    names: Sequence[str] | None = None
    """The tools that may be called. None is all."""
    parallel: bool | None = None
    """Whether a reply may make several calls. None leaves that to the server."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Conversation:
    """Messages, the tools on offer, and how the template is to show them."""

    messages: Sequence[Mapping[str, Any]]
    """As chat templates take them."""
    functions: list[Json] = field(default_factory=list)
    """Each has a `name`, and may have `description`, `parameters` and `strict`."""
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    reasoning_effort: str | None = None
    """`none` switches reasoning off, and any other value on."""
    reasons_unasked: bool = True
    """False switches reasoning off where neither the request nor the server speaks of it."""
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    default_arguments: Mapping[str, Any] = field(default_factory=dict)
    """The server's, which `reasoning_effort` and `template_arguments` override."""
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    verbatim_tools: Sequence[Mapping[str, Any]] | None = None
    """The library's tools, even if there are none. They go to the template as they are, and nothing
    is added to the prompt, the constraint or the text for the sake of thoughts and calls."""

    @classmethod
    def of_request(cls, request: GenerationRequest) -> Self:
        """The library's dialect."""
        tools = request.tools or ()
        defined = (tool.get("function", tool) for tool in tools)
        functions = {
            name: dict(function)
            for function in defined
            if isinstance(function, Mapping) and isinstance(name := function.get("name"), str)
        }
        return cls(
            messages=request.messages or (),
            functions=list(functions.values()),
            template_arguments=request.chat_template_kwargs or {},
            continue_final_message=request.continue_final_message,
            add_generation_prompt=request.add_generation_prompt is not False,
            verbatim_tools=tools,
        )

    @property
    def is_verbatim(self) -> bool:
        return self.verbatim_tools is not None

    def arguments(self) -> Json:
        """The template's variables, besides messages and tools."""
        arguments: Json = {} if self.reasons_unasked else dict.fromkeys(_THINKING_SWITCHES, False)
        arguments |= self.default_arguments
        if (effort := self.reasoning_effort) is not None:
            arguments |= dict.fromkeys(_THINKING_SWITCHES, effort != "none")
            arguments["reasoning_effort"] = effort
        return {**arguments, **self.template_arguments}

    def offered_functions(self) -> list[Json]:
        """Those that the model is told of, and may call."""
        choice = self.tool_choice
        if choice.mode == "none":
            return []
        by_name = {function["name"]: function for function in self.functions}
        if len(by_name) < len(self.functions):
            raise InvalidRequestError("`tools` has two tools of the same name.", "tools")
        for name in choice.names or ():
            if name not in by_name:
                problem = f"names {name[:80]!r}, which is no function in `tools`"
                raise InvalidRequestError(f"`tool_choice` {problem}.", "tool_choice")
        names = set(by_name if choice.names is None else choice.names)
        offered = [function for function in self.functions if function["name"] in names]
        if choice.mode == "required" and not offered:
            problem = "demands a call, but `tools` has no function to call"
            raise InvalidRequestError(f"`tool_choice` {problem}.", "tool_choice")
        return offered


def plain_messages(messages: Sequence[Mapping[str, Any]]) -> list[Json]:
    """Copies of the messages, each with its content as one string."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InvalidRequestError("`messages` must be a list of at least one message.", "messages")
    return [_plain_message(message, f"messages[{i}]") for i, message in enumerate(messages)]


def _plain_message(message: object, field: str) -> Json:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidRequestError(f"`{field}` must be an object with a `role`.", field)
    content = message.get("content")
    field += ".content"
    if isinstance(content, list | tuple):
        content = "\n".join(_part_text(part, f"{field}[{i}]") for i, part in enumerate(content))
    elif content is None and message["role"] == "assistant":
        content = ""
    elif not isinstance(content, str):
        raise InvalidRequestError(f"`{field}` must be a string or a list of text parts.", field)
    return {**message, "content": content}


def _part_text(part: object, field: str) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            problem = f"has the type {kind!r}, but this model reads only text"
        case _:
            problem = 'must have the form {"type": "text", "text": "..."}'
    raise InvalidRequestError(f"`{field}` {problem}.", field)
