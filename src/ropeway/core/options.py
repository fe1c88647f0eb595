"""Options that are declared once, as a dataclass's fields.

Their validation, a function's keywords and the command line's flags all follow from that.
"""

import inspect
import os
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache
from math import inf
from numbers import Integral, Real
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar, get_args, get_origin

P = ParamSpec("P")
ResultT = TypeVar("ResultT")


class Range(NamedTuple):
    """The numbers that a field takes."""

    kind: type[int] | type[float]
    least: float
    greatest: float
    words: str
    """The same, for an error message."""

    def holds(self, value: Any) -> bool:
        is_number = isinstance(value, Integral if self.kind is int else Real)
        return is_number and not isinstance(value, bool) and self.least <= value <= self.greatest


@dataclass(frozen=True)
class Option:
    """What a field's type and default do not say: `Annotated[int, Option("Help.", least=1)]`."""

    help: str
    least: float | None = None
    most: float | None = None
    choices: Sequence[str] = ()
    unset: str | None = None
    """What None means, for the help."""
    metavar: str | None = None
    is_size: bool = False
    """A count of bytes, which a flag takes with a unit."""


class Declaration(NamedTuple):
    """One field of an `Options` class."""

    name: str
    annotation: Any
    default: Any
    option: Option

    @property
    def types(self) -> tuple[Any, ...]:
        """The members of its union."""
        return get_args(self.annotation) or (self.annotation,)

    @property
    def names_paths(self) -> bool:
        """Whether it maps names to paths, which a flag takes as NAME=PATH."""
        return get_origin(self.types[0]) is Mapping

    def require_valid(self, value: Any) -> None:
        if value is None and type(None) in self.types:
            return
        kind, choices = self.types[0], self.option.choices
        if choices:
            is_valid, expected = value in choices, f"one of {', '.join(choices)}"
        elif self.names_paths:
            expected = "a dict of names to paths, none of them empty"
            is_valid = isinstance(value, Mapping) and all(
                name and path and isinstance(name, str) and isinstance(path, str | os.PathLike)
                for name, path in value.items()
            )
        elif kind is bool:
            is_valid, expected = value in (True, False), "True or False"
        elif kind is str:
            takes_path = os.PathLike[str] in self.types
            is_valid = isinstance(value, (str, os.PathLike) if takes_path else str) and value != ""
            expected = self.option.metavar or ("a path" if takes_path else "a string")
        else:
            numbers = self._range(kind)
            is_valid, expected = numbers.holds(value), numbers.words
        if not is_valid:
            raise ValueError(f"{self.name} must be {expected}, not {value!r}.")

    def _range(self, kind: type[int] | type[float]) -> Range:
        least, most = self.option.least, self.option.most
        words = "an integer" if kind is int else "a number"
        if least is not None:
            words += f", {least} or more" if most is None else f" from {least} to {most}"
        return Range(kind, -inf if least is None else least, inf if most is None else most, words)


@dataclass(frozen=True)
class Options:
    """A frozen dataclass that validates each field that is annotated with an `Option`."""

    def __post_init__(self) -> None:
        for declared in self.declarations():
            declared.require_valid(getattr(self, declared.name))

    @classmethod
    @cache
    def declarations(cls) -> tuple[Declaration, ...]:
        return tuple(
            Declaration(field.name, parts[0], field.default, parts[-1])
            for field in fields(cls)
            if (parts := get_args(field.type)) and isinstance(parts[-1], Option)
        )

    @classmethod
    def keywords_from(cls, options: "Options") -> dict[str, Any]:
        """The values of this class's options, out of an instance of a subclass."""
        return {declared.name: getattr(options, declared.name) for declared in cls.declarations()}


def documents_keywords(
    options: type[Options],
) -> Callable[[Callable[P, ResultT]], Callable[P, ResultT]]:
    """Decorates a function whose `**keywords` are these options, so that `help` shows them."""

    def decorate(function: Callable[P, ResultT]) -> Callable[P, ResultT]:
        signature = inspect.signature(function)
        *parameters, _ = signature.parameters.values()
        lines = [inspect.getdoc(function) or "", "", "Args:"]
        for name, annotation, default, option in options.declarations():
            unset = f" By default, {option.unset}." if option.unset else ""
            text = f"{name}: {option.help}{unset}"
            lines += textwrap.wrap(text, 88, initial_indent=" " * 4, subsequent_indent=" " * 8)
            if name not in signature.parameters:
                kind = inspect.Parameter.KEYWORD_ONLY
                parameters.append(
                    inspect.Parameter(name, kind, default=default, annotation=annotation)
                )
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        function.__doc__ = "\n".join(lines)
        return function

    return decorate


def typed_as(
    options: Callable[P, Options],
) -> Callable[[Callable[..., ResultT]], Callable[Concatenate[Any, P], ResultT]]:
    """Gives a method the parameters of an `Options` class, for type checkers alone.

    Mypy loses a result of `Self` on the way, so the method should name its class.
    """
    return lambda method: method
