"""Tells a reply's reasoning from its answer, while it is being written."""

from ropeway.core.reply_format import THINK_END, THINK_START, Thinking


class Thought:
    """It agrees with `ReplyParser`: the answer starts after the space that follows `</think>`."""

    __slots__ = ("_held", "_is_closed", "_tail", "_thinking")

    def __init__(self, thinking: Thinking) -> None:
        self._thinking = thinking
        self._held = ""
        self._tail = ""
        self._is_closed = False

    def split(self, text: str) -> tuple[str, str]:
        """What comes before the answer, and what is of it. It holds back what may be `<think>`."""
        if self._thinking is Thinking.MAYBE:
            text, self._held = self._held + text, ""
            opening = text.lstrip()
            if opening.startswith(THINK_START):
                self._thinking = Thinking.BEGUN
            elif THINK_START.startswith(opening):
                self._held = text
                return "", ""
            else:
                self._thinking = Thinking.NO
        if self._thinking is Thinking.NO:
            return "", text
        rest = text
        if not self._is_closed:
            recent = self._tail + text
            _, marker, rest = recent.partition(THINK_END)
            self._tail, self._is_closed = recent[-len(THINK_END) :], bool(marker)
        if answer := rest.lstrip():
            self._thinking = Thinking.NO
        return text[: len(text) - len(answer)], answer

    def finish(self) -> str:
        """Returns what was held back for a thought that never began."""
        held, self._held = self._held, ""
        return held
