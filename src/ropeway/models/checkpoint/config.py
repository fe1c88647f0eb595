"""A checkpoint's JSON files, with errors that name the file and the field."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

from ropeway.core.errors import ModelLoadError

ChoiceT = TypeVar("ChoiceT")

_WHOLE_MODEL_FIELDS = ("tie_word_embeddings", "eos_token_id")


class Config:
    """Typed access to a file's fields. A missing or null one takes the default, or is refused."""

    def __init__(self, path: Path, fields: dict[str, Any]) -> None:
        self.path = path
        self.fields = fields

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            fields = json.loads(path.read_bytes())
        except OSError as error:
            raise ModelLoadError(f"Could not read {path}: {error.strerror}.") from None
        except ValueError as error:
            raise ModelLoadError(f"{path} is not valid JSON: {error}.") from None
        if not isinstance(fields, dict):
            raise ModelLoadError(f"{path} must hold a JSON object.")
        return cls(path, fields)

    def __contains__(self, name: str) -> bool:
        return self.fields.get(name) is not None

    def size(self, name: str, default: int | None = None, minimum: int = 1) -> int:
        value = self._get(name, default)
        if type(value) is not int or value < minimum:
            raise self.refusal(name, f"must be a whole number of at least {minimum}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self._get(name, default)
        if type(value) not in (int, float) or not 0 <= value < float("inf"):
            raise self.refusal(name, "must be a number that is not negative")
        return float(value)

    def positive(self, name: str, default: float | None = None) -> float:
        value = self.number(name, default)
        if value == 0:
            raise self.refusal(name, "must be above zero")
        return value

    def share(self, name: str, default: float) -> float:
        value = self.number(name, default)
        if value > 1:
            raise self.refusal(name, "must be from 0 to 1")
        return value

    def flag(self, name: str, default: bool) -> bool:
        value = self._get(name, default)
        if value not in (False, True):
            raise self.refusal(name, "must be true or false")
        return bool(value)

    def numbers(
        self, name: str, count: int | None = None, default: list[int] | None = None
    ) -> list[float]:
        values = self._get(name, default)
        if not isinstance(values, list) or count not in (None, len(values)):
            raise self.refusal(name, f"must be a list of {count or 'some'} numbers")
        return [Config(self.path, {name: value}).number(name) for value in values]

    def choices(self, name: str, options: dict[str, ChoiceT], default: list[str]) -> list[ChoiceT]:
        """A list of options, as long as `default`."""
        values = self._get(name, default)
        if not isinstance(values, list) or len(values) != len(default):
            raise self.refusal(name, f"must be a list of {len(default)} names")
        return [Config(self.path, {name: value}).choice(name, options) for value in values]

    def with_defaults(self, defaults: dict[str, Any]) -> "Config":
        """A copy with its missing fields filled. One that is null stays so."""
        return Config(self.path, defaults | self.fields)

    def text_half(self) -> "Config":
        """The language model's fields, where the checkpoint also has a vision model."""
        if "text_config" not in self:
            return self
        shared = {name: self.fields[name] for name in _WHOLE_MODEL_FIELDS if name in self}
        return Config(self.path, self.section("text_config").fields | shared)

    def section(self, name: str) -> "Config":
        value = self._get(name, {})
        if not isinstance(value, dict):
            raise self.refusal(name, "must be an object")
        return Config(self.path, value)

    def choice(self, name: str, options: dict[str, ChoiceT], default: str | None = None) -> ChoiceT:
        value = self._get(name, default)
        if not isinstance(value, str) or value not in options:
            raise self.refusal(name, f"must be one that Ropeway supports: {', '.join(options)}")
        return options[value]

    def refuse_unless_neutral(self, neutral_values: Mapping[str, object]) -> None:
        """Refuse fields that Ropeway cannot apply, unless each has the value that does nothing."""
        for name, neutral in neutral_values.items():
            if name in self and self.fields[name] != neutral:
                raise self.refusal(name, f"Ropeway supports only {json.dumps(neutral)}")

    def refusal(self, name: str, rule: str) -> ModelLoadError:
        found = json.dumps(self.fields[name]) if name in self else "missing"
        return ModelLoadError(f'{self.path}: "{name}" is {found}, but {rule}.')

    def _get(self, name: str, default: object) -> Any:
        return self.fields[name] if name in self else default
