"""How a model marks its reasoning and its tool calls, as its chat template shows."""

from dataclasses import dataclass
from enum import Enum, auto

THINK_START, THINK_END = "<think>", "</think>"
ARGUMENTS_MARK, CALL_ID_MARK = "[ARGS]", "[CALL_ID]"


class CallFormat(Enum):
    """Each value is the marker that opens a call, and the one that closes it."""

    HERMES = ("<tool_call>", "</tool_call>")
    """`<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, for each call."""
    LLAMA3 = ("<|python_tag|>", "")
    """`{"name": ..., "parameters": {...}}` as the whole reply. The marker is optional."""
    MISTRAL = ("[TOOL_CALLS]", "]")
    """`[TOOL_CALLS][{"name": ..., "arguments": {...}}, ...]`."""
    MISTRAL_NAMED = ("[TOOL_CALLS]", "")
    """`[TOOL_CALLS]name[ARGS]{...}`, for each call."""

    def __init__(self, start: str, end: str) -> None:
        self.start = start
        self.end = end


class Thinking(Enum):
    """Whether a reply begins with reasoning."""

    NO = auto()
    MAYBE = auto()
    BEGUN = auto()
    """The prompt has written the opening marker already."""


@dataclass(frozen=True, slots=True)
class ReplyFormat:
    """What one reply may hold besides text."""

    thinking: Thinking = Thinking.NO
    calls: CallFormat | None = None
    tool_names: frozenset[str] = frozenset()
    parallel_calls: bool = True

    @property
    def markers(self) -> list[str]:
        thinking = [] if self.thinking is Thinking.NO else [THINK_START, THINK_END]
        return thinking + (list(self.calls.value) if self.calls else [])


def call_format_of(template: str) -> CallFormat | None:
    """None if the template knows no tools, or writes calls in a way that we can't read."""
    if "tools" not in template:
        return None
    if "[TOOL_CALLS]" in template:
        return CallFormat.MISTRAL_NAMED if ARGUMENTS_MARK in template else CallFormat.MISTRAL
    if "<tool_call>" in template:
        holds_xml = "<function=" in template or "<arg_key>" in template
        return None if holds_xml else CallFormat.HERMES
    return CallFormat.LLAMA3 if "ipython" in template and '"parameters"' in template else None


def thinking_after(template: str, prompt_end: str, *, is_continued: bool) -> Thinking:
    """`prompt_end` is the assistant's turn, as far as the prompt has written it."""
    if THINK_END not in template and THINK_START not in template:
        return Thinking.NO
    if prompt_end.rstrip().endswith(THINK_START):
        return Thinking.BEGUN
    if is_continued:
        is_open = prompt_end.rfind(THINK_START) > prompt_end.rfind(THINK_END)
        return Thinking.BEGUN if is_open else Thinking.NO
    return Thinking.NO if prompt_end.rstrip().endswith(THINK_END) else Thinking.MAYBE
