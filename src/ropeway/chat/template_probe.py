"""Finds out which conversations a chat template takes, by rendering tiny ones."""

from collections.abc import Callable
from functools import cache, cached_property
from itertools import takewhile
from typing import Literal

from ropeway.chat.conversation import Json
from ropeway.core.errors import InvalidRequestError

Turn = Literal["opening", "system", "developer", "user", "assistant", "call", "tool"]
"""A kind of message. `opening` is a system message before all others, and `call` the assistant's
with tool calls."""
Turns = tuple[Turn, ...]

PROBE_TOOL: Json = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {"key": {"type": "string"}}},
    },
}
_ROLE_OF_TURN = {"opening": "system", "call": "assistant"}
_SEQUEL: dict[Turn, Turns] = {"opening": ("user",), "developer": ("user",), "call": ("tool",)}
"""Templates rightly refuse a conversation that ends on one of these."""
_TOOL_LOOP: Turns = ("user", "call", "tool")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MARK = "7305918264"  # No filter alters digits.


class TemplateProbe:
    """What one template takes, with tools or without. Each answer is found once.

    Templates state their rules only as code: one raises, another skips a message or moves it.
    """

    def __init__(self, render: Callable[[list[Json]], str], *, has_tools: bool) -> None:
        self._render = render
        self._has_tools = has_tools
        self.takes = cache(self._takes)
        self.takes_blank = cache(self._takes_blank)

    @cached_property
    def needs_user(self) -> bool:
        """Whether it refuses a conversation that has only a system message."""
        return _mark(0) not in self._text(_sample(("opening",)))

    @cached_property
    def shows_text_beside_calls(self) -> bool:
        return self._shows_in_call(content=_MARK)

    @cached_property
    def takes_text_as_arguments(self) -> bool:
        return self._shows_in_call(tool_calls=[_call(2, arguments=_MARK)])

    @cached_property
    def needs_call_ids(self) -> bool:
        messages = _sample(_TOOL_LOOP)
        del messages[1]["tool_calls"][0]["id"], messages[2]["tool_call_id"]
        return self._try(messages) is None

    @cached_property
    def takes_stray_results(self) -> bool:
        """Whether it shows a result whose id is that of no call."""
        messages = _sample(_TOOL_LOOP)
        messages[2]["tool_call_id"] = _call_id(0)
        return _mark(2) in self._text(messages)

    @cached_property
    def reasoning_key(self) -> str | None:
        """Where it looks for the reasoning that led to a call."""
        return next((key for key in _REASONING_KEYS if self._shows_in_call(**{key: _MARK})), None)

    def _takes(self, turns: Turns) -> bool:
        """Whether it shows each of these turns where it came, and the last in its own role."""
        messages = _sample(turns + _SEQUEL.get(turns[-1], ()))
        text = self._text(messages)
        places = [text.find(_mark(index)) for index in range(len(messages))]
        in_order = places[turns.count("opening") :]  # Some put that in the last user's turn.
        if -1 in places or in_order != sorted(in_order):
            return False
        if turns[-1] == "system":
            # Some write a default system message at the top, unless there is one anywhere.
            head = self._text(messages[:-1]).partition(_mark(0))[0]
            return text.startswith(head)
        if self._has_tools and turns != ("opening",) and "user" not in turns:
            # Llama 3 puts tools in the first user's message, and takes any message for that.
            messages[len(turns) - 1]["role"] = "user"
            return self._text(messages) != text
        return True

    def _takes_blank(self, turns: Turns) -> bool:
        """Whether the last of these turns may have no content."""
        messages = _sample(turns + _SEQUEL.get(turns[-1], ()))
        messages[len(turns) - 1]["content"] = ""
        return self._try(messages) is not None

    def _shows_in_call(self, **fields: object) -> bool:
        messages = _sample(_TOOL_LOOP)
        messages[1] |= fields
        return _MARK in self._text(messages)

    def _text(self, messages: list[Json]) -> str:
        return self._try(messages) or ""

    def _try(self, messages: list[Json]) -> str | None:
        try:
            return self._render(messages)
        except InvalidRequestError:
            return None


def _sample(turns: Turns) -> list[Json]:
    """A message for each turn, with a mark in it. A call has as many parts as results follow it."""
    messages: list[Json] = []
    for index, turn in enumerate(turns):
        message: Json = {"role": _ROLE_OF_TURN.get(turn, turn), "content": _mark(index)}
        if turn == "call":
            count = len(list(takewhile("tool".__eq__, turns[index + 1 :]))) or 1
            calls = [_call(index + 1 + n, {"key": _mark(index)}) for n in range(count)]
            message |= {"content": "", "tool_calls": calls}
        elif turn == "tool":
            message["tool_call_id"] = _call_id(index)
        messages.append(message)
    return messages


def _call(result_index: int, arguments: object) -> Json:
    function = {"name": "probe", "arguments": arguments}
    return {"id": _call_id(result_index), "type": "function", "function": function}


def _call_id(result_index: int) -> str:
    return f"call_of_result_{result_index}"


def _mark(index: int) -> str:
    return f"4816{index:02}2739"
