"""The formats in which models write thoughts and tool calls: a file for each, and their list."""

import functools

from ropeway.chat.formats import (
    gemma4,
    harmony,
    hermes,
    llama3,
    mistral,
    phi4_mini,
    pythonic,
    qwen_xml,
)
from ropeway.chat.formats.base import CallFormat
from ropeway.chat.formats.tool_prompt import Messages, Tools, with_tools_as_text
from ropeway.core.reply_format import Thinking

# A template gets the first that detects it.
_REGISTERED = (
    mistral.MistralNamed(),
    mistral.Mistral(),
    harmony.Harmony(),
    gemma4.Gemma4(),
    phi4_mini.Phi4Mini(),
    pythonic.Pythonic(),
    qwen_xml.QwenXml(),
    hermes.Hermes(),
    llama3.Llama3(),
)
FORMATS: dict[str, CallFormat] = {call_format.name: call_format for call_format in _REGISTERED}
FALLBACK = FORMATS["hermes"]
"""What a model is told to write if its template has no format that we read."""
THOUGHT_MARKERS = tuple(dict.fromkeys(f.thought for f in _REGISTERED if not f.frames_text))
"""Those that any template may use. Harmony's `<|end|>` means something else to others."""


@functools.lru_cache(64)
def call_format_of(template: str) -> CallFormat | None:
    """The template's own format. None if it knows no tools, or has a format that we can't read."""
    if "tools" not in template:
        return None
    return next((f for f in FORMATS.values() if f.detect(template)), None)


def thinking_after(template: str, prompt_end: str, *, is_continued: bool) -> Thinking | None:
    """The thought that may follow `prompt_end`: the assistant's turn, as far as it is written."""
    own = call_format_of(template)
    for start, end in [own.thought] if own and own.frames_text else THOUGHT_MARKERS:
        if start not in template and end not in template:
            continue
        is_open = is_continued and prompt_end.rfind(start) > prompt_end.rfind(end)
        if is_open or prompt_end.rstrip().endswith(start):
            return Thinking(start, end, is_begun=True)
        return None if is_continued or prompt_end.rstrip().endswith(end) else Thinking(start, end)
    return None


def fit_tools(template: str, messages: Messages, tools: Tools) -> tuple[Messages, Tools]:
    """The messages and tools to render. Each message's content must be a string."""
    if call_format := call_format_of(template):
        return call_format.fit(template, messages, tools)
    return with_tools_as_text(messages, tools), ()
