"""What a call format defines: detection, prompting, parsing, a grammar and its markers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from ropeway.chat.formats.grammar import Grammar
from ropeway.chat.formats.reader import Reader, Reading
from ropeway.chat.formats.tool_prompt import Messages, Tools, with_calls_as_text


class CallFormat(ABC):
    """One way to write tool calls. It has no state: that is in the `Reader` or the `Grammar`.

    The defaults suit calls that follow a marker in free text. A format that frames its text too
    overrides `read_answer`, `answer_rule` and `free_answer_rule`.
    """

    name: ClassVar[str]
    markers: ClassVar[tuple[str, ...]]
    """Those of calls, the opening one first. In a client's text, no marker becomes a token."""
    result_markers: ClassVar[tuple[str, ...]] = ()
    end_markers: ClassVar[tuple[str, ...]] = ()
    """Tokens that end a reply, even if the checkpoint does not list them."""
    thought: ClassVar[tuple[str, str]] = ("<think>", "</think>")
    """The markers around reasoning. Unless it `frames_text`, any template may use them."""

    frames_text: ClassVar[bool] = False
    """Plain answers have markers too, so it reads the replies to a chat without tools as well."""

    @property
    def openings(self) -> tuple[str, ...]:
        """What a call may begin with."""
        return self.markers[:1]

    @abstractmethod
    def detect(self, template: str) -> bool:
        """Whether a chat template that knows tools has this format."""

    def fit(self, template: str, messages: Messages, tools: Tools) -> tuple[Messages, Tools]:
        """The messages and tools to render. What the template can't show is written into them."""
        return messages if "tool_calls" in template else with_calls_as_text(messages), tools

    def read_answer(self, reader: Reader) -> Reading[None]:
        """Reads all that follows the thought."""
        while (opening := (yield from reader.emit_until("text", *self.openings))) is not None:
            yield from self.read_calls(reader, opening)

    @abstractmethod
    def read_calls(self, reader: Reader, opening: str) -> Reading[None]:
        """Reads what follows one opening marker. If that is no call, it emits `opening` as text."""

    def answer_rule(self, grammar: Grammar, calls: str | None, text: str | None) -> str:
        """The Lark for all that follows the thought: `calls` or `text`, of those that are given."""
        return " | ".join(
            filter(None, [calls and f"{grammar.marker(self.markers[0])} {calls}", text])
        )

    def free_answer_rule(self, grammar: Grammar, calls: str) -> str:
        """The same, for `calls` or any text."""
        start = self.markers[0]
        return f"{grammar.text_through(start)} {calls} | {grammar.text_without(start)}"

    @abstractmethod
    def calls_rule(self, grammar: Grammar, call: str, *, parallel: bool) -> str:
        """The Lark for all that follows the first opening marker, given that for any one call."""

    @abstractmethod
    def call_rule(self, grammar: Grammar, function: Mapping[str, Any]) -> str:
        """The Lark for one call of this function."""
