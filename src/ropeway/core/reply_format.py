"""What a chat's reply may hold besides text. It is plain data, so it travels with a request."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Thinking:
    """The markers of the thought that a reply may begin with."""

    start: str
    end: str
    is_begun: bool = False
    """The prompt has written `start` already."""


@dataclass(frozen=True, slots=True)
class ReplyFormat:
    """How to read one reply."""

    thinking: Thinking | None = None
    call_format: str | None = None
    """The name of one of `chat.formats`, if the reply may hold calls."""
    functions: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Those that it may call, by name."""
    parallel_calls: bool = True

    @property
    def is_plain_text(self) -> bool:
        return not (self.thinking or self.call_format)
