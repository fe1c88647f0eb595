"""Fits any conversation to a template's rules of order and form, and drops none of it.

What the template takes stays as it is. How a message is fitted depends only on those before it, so
a conversation that grows keeps its earlier tokens, and with them its place in the prefix cache.
"""

import json
from collections import deque
from collections.abc import Mapping
from contextlib import suppress

from ropeway.chat.conversation import Json, joined_messages
from ropeway.chat.stamp import STAMP
from ropeway.chat.template_probe import TemplateProbe, Turn, Turns
from ropeway.core.reply_format import Thinking

_PLACEHOLDER = "(empty)"


def fit_messages(
    messages: list[Json], probe: TemplateProbe, thinking: Thinking | None, *, is_continued: bool
) -> list[Json]:
    """Messages that the template takes. Each one's content must be a string."""
    if not probe.takes(("user",)):
        return messages  # No fitting can help, and the template's own error says why.
    fitter = _Fitter(probe, thinking)
    for message in messages:
        fitter.add(message)
    return fitter.finish(is_continued=is_continued)


class _Fitter:
    """One conversation, fitted as far as it has been added."""

    def __init__(self, probe: TemplateProbe, thinking: Thinking | None) -> None:
        self._probe = probe
        self._thinking = thinking
        self._runs: list[tuple[Turns, list[Json]]] = []
        """For each message to render: the path to its turn, and the messages that it joins."""
        self._paths: dict[Turn, Turns] = {}
        """How the conversation first got to each kind of turn. This stands in for all that came
        before a turn, so that probes are short and few."""
        self._path: Turns = ()
        self._has_begun = False
        """Whether anything but system messages has come."""
        self._call_ids: set[str] = set()
        """Those of the latest calls."""
        self._unanswered_ids = deque[object]()

    def add(self, message: Json) -> None:
        self._has_begun |= message["role"] not in ("system", "developer")
        match message["role"]:
            case "developer":
                is_known = self._probe.takes(("developer",))
                if not (is_known and self._try_append("developer", message)):
                    self._add_system({**message, "role": "system"})
            case "system":
                self._add_system(message)
            case "user":
                self._add_user(message)
            case "assistant":
                self._add_assistant(message)
            case "tool":
                self._add_result(message)
            case _:  # A role of this template's own.
                self._runs.append(((), [message]))

    def finish(self, *, is_continued: bool) -> list[Json]:
        if self._last == "opening" and self._probe.needs_user:
            self._add_user({"role": "user", "content": ""})
        messages = []
        for count, (path, run) in enumerate(self._runs, start=1):
            message = run[0] if len(run) == 1 else joined_messages(run)
            is_open = is_continued and count == len(self._runs)
            is_blank = not (message["content"].strip() or message.get("tool_calls") or is_open)
            if is_blank and path and not self._probe.takes_blank(path):
                message = {**message, "content": _PLACEHOLDER}
            messages.append(message)
        return messages

    def _add_system(self, message: Json) -> None:
        if self._try_append("opening" if self._last in (None, "opening") else "system", message):
            return
        text = message["content"]
        if self._has_begun:
            text = f"<system>\n{text}\n</system>"
        if self._last in ("opening", "system", "developer", "user", "tool"):
            # After a result, a user's turn would end the tool loop, whose reasoning then goes.
            self._join({"content": text})
        else:
            self._add_user({"role": "user", "content": text})

    def _add_user(self, message: Json) -> None:
        if self._try_append("user", message):
            return
        if self._answer_open_calls() and self._try_append("user", message):
            return
        if self._last in ("system", "developer", "user", "tool"):
            self._join(message)
        else:
            self._append("user", message)

    def _add_result(self, message: Json) -> None:
        call_id = self._unanswered_ids.popleft() if self._unanswered_ids else None
        if not message.get("tool_call_id") and self._probe.needs_call_ids:
            message = {**message, "tool_call_id": call_id}
        has_call = str(message.get("tool_call_id")) in self._call_ids
        may_stay = has_call or self._probe.takes_stray_results
        if not (may_stay and self._try_append("tool", message)):
            text = f"<tool_result>\n{message['content']}\n</tool_result>"
            self._add_user({"role": "user", "content": text})

    def _add_assistant(self, message: Json) -> None:
        message = self._with_reasoning_shown(message)
        calls = message.pop("tool_calls", None)  # Templates take even an empty list for a call.
        if not calls:
            self._add_reply("assistant", message)
            return
        if message["content"].strip() and not self._probe.shows_text_beside_calls:
            self._add_reply("assistant", {"role": "assistant", "content": message["content"]})
            message["content"] = ""
        calls = [self._fitted_call(call, index) for index, call in enumerate(calls)]
        if self._last != "call":
            self._call_ids.clear()
            self._unanswered_ids.clear()
        self._add_reply("call", {**message, "tool_calls": calls})
        self._call_ids.update(str(call.get("id")) for call in calls)
        self._unanswered_ids += (call.get("id") for call in calls)

    def _add_reply(self, turn: Turn, message: Json) -> None:
        if self._try_append(turn, message):
            return
        if message["content"]:  # Joined to the calls before it, it would be shown ahead of them.
            self._answer_open_calls()
        if self._last in ("assistant", "call"):
            self._join(message)
            if turn == "call" != self._last:
                self._path = self._paths.setdefault(turn, (*self._path[:-1], turn))
            return
        if self._last not in ("user", "tool"):
            self._add_user({"role": "user", "content": ""})
        self._append(turn, message)

    def _answer_open_calls(self) -> bool:
        """Gives empty results to the last message's calls, if it has any."""
        if not (self._last == "call" and self._takes("tool")):
            return False
        while self._unanswered_ids:
            call_id = self._unanswered_ids.popleft()
            self._append("tool", {"role": "tool", "tool_call_id": call_id, "content": ""})
        return True

    def _with_reasoning_shown(self, message: Json) -> Json:
        """A copy with its reasoning where the template reads it. That may leave out old ones."""
        reasoning = message.get("reasoning_content")
        if not (reasoning and isinstance(reasoning, str)):
            return dict(message)
        if key := self._probe.reasoning_key:
            return {key: reasoning, **message}
        marks = self._thinking
        if not (marks and message.get("tool_calls")) or marks.end in message["content"]:
            return dict(message)
        thought = f"{STAMP}{marks.start}\n{reasoning}\n{STAMP}{marks.end}\n\n"
        return {**message, "content": thought + message["content"]}

    def _fitted_call(self, call: Json, index: int) -> Json:
        """The call with an id, and an object of arguments, where the template needs those."""
        if not call.get("id") and self._probe.needs_call_ids:
            call = {**call, "id": f"call_{len(self._runs)}_{index}"}
        function = call.get("function")
        if not isinstance(function, Mapping):
            return call
        arguments = function.get("arguments", {})
        if isinstance(arguments, Mapping) or self._probe.takes_text_as_arguments:
            return call
        with suppress(TypeError, ValueError, RecursionError):
            arguments = json.loads(arguments)
        if not isinstance(arguments, dict):
            arguments = {"arguments": arguments} if arguments else {}
        return {**call, "function": {**function, "arguments": arguments}}

    @property
    def _last(self) -> Turn | None:
        return self._path[-1] if self._path else None

    def _takes(self, turn: Turn) -> bool:
        return self._probe.takes((*self._path, turn))

    def _try_append(self, turn: Turn, message: Json) -> bool:
        if is_taken := self._takes(turn):
            self._append(turn, message)
        return is_taken

    def _append(self, turn: Turn, message: Json) -> None:
        self._path = self._paths.setdefault(turn, (*self._path, turn))
        self._runs.append((self._path, [message]))

    def _join(self, message: Json) -> None:
        self._runs[-1][1].append(message)
