"""Flags that several commands share."""

import inspect
import json
import logging
import os
from collections.abc import Callable, Sequence
from enum import Enum, StrEnum
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Argument, BadParameter, Option

from ropeway.cli import groups
from ropeway.core.options import Declaration
from ropeway.engine.settings import ModelSettings
from ropeway.models.loading.options import LoadOptions

_LEAST_SIZE_BYTES = 1_000_000  # Less is a forgotten unit.

MODEL_HELP = "A Hugging Face model id, a folder, a GGUF file, or REPO:QUANT for one on the Hub."
Model = Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)]

# For `expand_flags`: each stands for a flag for every option that it lists.
LoadFlags = Annotated[dict[str, Any], LoadOptions.declarations()]
ModelFlags = Annotated[dict[str, Any], ModelSettings.declarations()]
QuantizeFlag = Annotated[
    dict[str, Any], tuple(d for d in LoadOptions.declarations() if d.name == "quantize")
]
BatchFlags = Annotated[
    dict[str, Any],
    (
        *LoadOptions.declarations(),
        *(d for d in ModelSettings.declarations() if d.name == "max_in_flight"),
    ),
]

TemplateArguments = Annotated[
    str | None,
    groups.serving(
        metavar="JSON", help='Chat template variables, such as {"enable_thinking": false}.'
    ),
]

System = Annotated[str | None, groups.sampling(help="A system message.")]
MaxTokens = Annotated[
    int | None,
    groups.sampling(
        min=1, help="Most tokens in an answer.", show_default="the model's own, or all the room"
    ),
]
Temperature = Annotated[
    float | None,
    groups.sampling(
        min=0,
        help="How random sampling is. 0 always takes the likeliest token.",
        show_default="the model's own",
    ),
]
TopP = Annotated[
    float | None,
    groups.sampling(
        min=0,
        max=1,
        help="Sample among the likeliest tokens that add up to this probability.",
        show_default="the model's own",
    ),
]
Seed = Annotated[
    int | None, groups.sampling(help="Makes sampling repeatable.", show_default="random")
]


class Level(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


def _set_level(level: Level) -> Level:
    logging.getLogger("ropeway").setLevel(level.upper())
    return level


LogLevel = Annotated[
    Level,
    Option(
        case_sensitive=False,
        callback=_set_level,
        help="The least severe lines that are logged. A request's line is info.",
    ),
]


def expand_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Decorates a command, putting flags in the place of its keyword `flags`, which gets them."""
    parameters = list(inspect.signature(command).parameters.values())
    index = [parameter.name for parameter in parameters].index("flags")
    declarations: tuple[Declaration, ...] = get_args(parameters[index].annotation)[1]
    parameters[index : index + 1] = map(_flag, declarations)

    @wraps(command)
    def expanded(**values: Any) -> None:
        flags = {declared.name: values.pop(declared.name) for declared in declarations}
        chosen = {name: value.value for name, value in flags.items() if isinstance(value, Enum)}
        paths = {d.name: parse_named_paths(flags[d.name]) for d in declarations if d.names_paths}
        command(**values, flags=flags | chosen | paths)

    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded


def _flag(declared: Declaration) -> inspect.Parameter:
    """The parameter from which Typer makes an option's flag."""
    option, kind = declared.option, declared.types[0]
    if option.choices:
        kind = _enumeration(declared.name, option.choices)
    elif declared.names_paths:
        kind = list[str]
    elif os.PathLike[str] in declared.types and not option.metavar:
        kind = Path
    group = groups.state if declared.name.startswith("state_") else groups.scheduling
    if declared.name in LoadOptions.__dataclass_fields__:
        group = groups.loading
    flag = group(
        help=option.help,
        min=option.least,
        max=option.most,
        show_default=option.unset or True,
        metavar="SIZE" if option.is_size else option.metavar,
        parser=parse_size if option.is_size else None,
    )
    return inspect.Parameter(
        declared.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=declared.default,
        annotation=Annotated[kind, flag],
    )


def _enumeration(name: str, choices: Sequence[str]) -> Any:
    """Typer takes choices as an enumeration."""
    return Enum(name, {choice: choice for choice in choices})


def parse_named_paths(texts: Sequence[str] | None) -> dict[str, str] | None:
    """From NAME=PATH. The paths are absolute, since a replica starts in another folder."""
    paths: dict[str, str] = {}
    for text in texts or ():
        name, _, path = text.partition("=")
        if not (name and path):
            raise BadParameter(f"--lora takes NAME=PATH, not {text!r}.")
        if name in paths:
            raise BadParameter(f"Two adapters are named {name!r}.")
        paths[name] = str(Path(path).expanduser().absolute())
    return paths or None


def parse_size(text: str) -> int:
    """Bytes, from such as 500MB or 10GiB."""
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        size_bytes = int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        size_bytes = 0
    if size_bytes < _LEAST_SIZE_BYTES:
        raise BadParameter(f"{text!r} must be a size of at least 1MB, such as 500MB or 10GiB.")
    return size_bytes


def parse_template_arguments(text: str | None) -> dict[str, Any]:
    try:
        arguments = json.loads(text or "{}")
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        raise BadParameter("--default-chat-template-kwargs must be a JSON object.")
    return arguments
