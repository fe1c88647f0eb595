"""The form that an answer must take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pydantic import BaseModel


@dataclass(frozen=True, slots=True, kw_only=True)
class Constraint:
    """The form of an answer, in one of four fields. It fits unless a limit or stop cuts it."""

    json_schema: "Mapping[str, Any] | str | type[BaseModel] | None" = None
    """A schema, its JSON, or a Pydantic class. `{"type": "object"}` allows any object."""
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    """In llguidance's dialect of Lark, or in GBNF."""
    strict: bool = False
    """Refuse a schema with a part that can't be enforced, which is otherwise passed over."""

    @property
    def output_type(self) -> "type[BaseModel] | None":
        """The schema, if it is a Pydantic class."""
        schema = self.json_schema
        return schema if isinstance(schema, type) and hasattr(schema, "model_json_schema") else None
