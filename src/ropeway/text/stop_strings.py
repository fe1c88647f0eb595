"""Ends a stream of text at a stop string, without ever showing the start of one."""

from collections.abc import Iterable


class StopStrings:
    """The result does not depend on how the text is cut: the stop string that ends first wins."""

    __slots__ = ("_held", "_stop_strings", "stopped")

    def __init__(self, stop_strings: Iterable[str]) -> None:
        self._stop_strings = tuple(filter(None, stop_strings))
        self._held = ""
        self.stopped = False

    def push(self, text: str) -> str:
        """Returns the text that is now safe to show."""
        if self.stopped:
            return ""
        text = self._held + text
        safe_length = len(text)
        for stop in self._stop_strings:
            if stop[0] not in text:
                continue
            if stop in text:
                return self._stop_in(text)
            safe_length = min(safe_length, start_of_partial_match(text, stop))
        self._held = text[safe_length:]
        return text[:safe_length]

    def finish(self) -> str:
        """Returns what was held back for a stop string that never came."""
        held, self._held = self._held, ""
        return held

    def _stop_in(self, text: str) -> str:
        _, start = min(
            (start + len(stop), start)
            for stop in self._stop_strings
            if (start := text.find(stop)) >= 0
        )
        self.stopped = True
        self._held = ""
        return text[:start]


def start_of_partial_match(text: str, stop: str) -> int:
    """Where the longest tail of `text` that begins `stop` starts; `len(text)` if there is none."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0:
        if stop.startswith(text[start:]):
            return start
        start = text.find(stop[0], start + 1)
    return len(text)
