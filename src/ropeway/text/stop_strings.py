"""Ends a stream of text at a stop string, without ever showing the start of one."""

from collections.abc import Collection, Iterable


class StopStrings:
    """The result does not depend on how the text is cut: the stop string that ends first wins.

    Only those that are also in `in_thought` can start in a reply's reasoning.
    """

    __slots__ = ("_held", "_held_thought_length", "_in_thought", "_stop_strings", "matched")

    def __init__(self, stop_strings: Iterable[str], in_thought: Collection[str] = ()) -> None:
        self._stop_strings = tuple(filter(None, stop_strings))
        self._in_thought = in_thought
        self._held = ""
        self._held_thought_length = 0
        self.matched: str | None = None

    def push(self, text: str, thought: str = "") -> str:
        """Returns the text that is now safe to show. `thought` comes before `text`."""
        if self.matched:
            return ""
        answer_start = len(self._held) + len(thought) if thought else self._held_thought_length
        text = self._held + thought + text
        safe_length = len(text)
        matches = []
        for stop in self._stop_strings:
            if stop[0] not in text:
                continue
            first = 0 if stop in self._in_thought else answer_start
            if (start := text.find(stop, first)) >= 0:
                matches.append((start + len(stop), start, stop))
            else:
                safe_length = min(safe_length, first + start_of_partial_match(text[first:], stop))
        if matches:
            _, start, self.matched = min(matches)
            self._held = ""
            return text[:start]
        self._held = text[safe_length:]
        self._held_thought_length = max(0, answer_start - safe_length)
        return text[:safe_length]

    def finish(self) -> str:
        """Returns what was held back for a stop string that never came."""
        held, self._held = self._held, ""
        return held


def start_of_partial_match(text: str, stop: str) -> int:
    """Where the longest tail of `text` that begins `stop` starts; `len(text)` if there is none."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0:
        if stop.startswith(text[start:]):
            return start
        start = text.find(stop[0], start + 1)
    return len(text)
