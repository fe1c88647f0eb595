"""The form that an answer must take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True, kw_only=True)
class Constraint:
    """The form of an answer, in exactly one field. It fits unless a limit or stop cuts it short."""

    json_schema: Mapping[str, Any] | str | None = None
    """A schema, or its JSON. `{"type": "object"}` allows any object."""
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    """In llguidance's dialect of Lark, or in GBNF."""
