"""Maps a request's reasoning effort to the nearest one that a chat template knows."""

import re
from collections.abc import Callable, Sequence

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_USUAL = ("low", "medium", "high")
_QUOTED = re.compile(rf"""["']({"|".join(_EFFORTS)})["']""")
_NO_EFFORT = "unheard-of"


def known_efforts(source: str, render: Callable[[str], str | None]) -> list[str]:
    """A template's efforts, least first. `render` gives a prompt at an effort, or None if refused.

    They are those that it names and takes. A template that prints any word it is given, as
    gpt-oss's does, was trained on the usual three. One with a branch for all the words that it does
    not name has `medium` there.
    """
    if "reasoning_effort" not in source:
        return []
    prompts = {effort: render(effort) for effort in set(_QUOTED.findall(source))}
    known = {effort for effort, prompt in prompts.items() if prompt is not None}
    if (other := render(_NO_EFFORT)) is not None:
        if _NO_EFFORT in other.lower():
            known.update(_USUAL)
        elif other not in [prompts[effort] for effort in known - {"none"}]:
            known.add("medium")
    return [effort for effort in _EFFORTS if effort in known]


def nearest_effort(effort: str, known: Sequence[str]) -> str:
    """Only `none` becomes `none`, and a tie goes up. An unknown word counts as `medium`."""
    place = _EFFORTS.index(effort if effort in _EFFORTS else "medium")
    choices = [each for each in reversed(known) if each != "none" or effort == "none"]
    return min(choices, key=lambda each: abs(_EFFORTS.index(each) - place), default=effort)
