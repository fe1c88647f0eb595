"""Options that are declared once, as a dataclass's fields.

Their validation, a function's keywords and the command line's flags all follow from that.
"""

import inspect
import math
import os
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cache
from numbers import Integral, Real
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar, get_args

P = ParamSpec("P")
ResultT = TypeVar("ResultT")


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

    def require_valid(self, value: Any) -> None:
        if value is None and type(None) in self.types:
            return
        kind, choices = self.types[0], self.option.choices
        if choices:
            is_valid, expected = value in choices, f"one of {', '.join(choices)}"
        elif kind is bool:
            is_valid, expected = value in (True, False), "True or False"
        elif kind is str:
            takes_path = os.PathLike[str] in self.types
            is_valid = isinstance(value, (str, os.PathLike) if takes_path else str) and value != ""
            expected = self.option.metavar or ("a path" if takes_path else "a string")
        else:
            is_valid, expected = self._check_number(value, is_integer=kind is int)
        if not is_valid:
            raise ValueError(f"{self.name} must be {expected}, not {value!r}.")

    def _check_number(self, value: Any, *, is_integer: bool) -> tuple[bool, str]:
        least, most = self.option.least, self.option.most
        expected = "an integer" if is_integer else "a number"
        if least is not None:
            expected += f", {least} or more" if most is None else f" from {least} to {most}"
        kind = Integral if is_integer else Real
        is_number = not isinstance(value, bool) and isinstance(value, kind)
        low, high = -math.inf if least is None else least, math.inf if most is None else most
        return is_number and bool(low <= value <= high), expected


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
