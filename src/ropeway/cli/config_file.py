"""`ropeway serve --config FILE`: a TOML file that has the flags' names as its keys."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, CallbackParam, Context, Option

from ropeway.cli.options import parse_named_paths

_MODELS = "models"
_PATHS = (
    "api_key_file",
    "model_repository",
    "ssl_ca_certs",
    "ssl_certfile",
    "ssl_keyfile",
    "state_dir",
)
_NAMES_OF_MODELS = ("model", "speculate")


def _read(context: Context, parameter: CallbackParam, path: Path | None) -> Path | None:
    """Makes the file's values the flags' defaults, so that a flag or a variable overrides them."""
    if path is not None:
        import tomllib

        try:
            table = tomllib.loads(path.read_text("utf-8-sig"))
        except (OSError, ValueError) as error:
            raise BadParameter(f"Cannot read {path}: {error}") from None
        models = table.pop(_MODELS, [])
        if not (isinstance(models, list) and all(isinstance(model, dict) for model in models)):
            raise BadParameter(f"In {path}, each model must be a [[{_MODELS}]] table.")
        keys = {flag.name for flag in context.command.params} - {parameter.name}
        context.default_map = _as_flags(context, path, table, keys) | dict(
            context.default_map or {}
        )
        context.meta[_MODELS] = path, models
    return path


ConfigFile = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        callback=_read,
        is_eager=True,
        help="A TOML file with these flags as its keys, and a [[models]] table for each model.",
    ),
]


def model_tables(context: Context, keys: Collection[str]) -> list[dict[str, Any]]:
    """The `[[models]]` tables, which may have these `keys`, with values parsed as flags are."""
    path, tables = context.meta.get(_MODELS, (None, []))
    flags = {flag.name: flag for flag in context.command.params}
    parsed = []
    for number, table in enumerate(tables, start=1):
        where = f"{path}, model {number}"
        if not (isinstance(model := table.get("model"), str) and model):
            raise BadParameter(f'In {where}, `model` must be given, as in model = "org/name".')
        values = {"served_model_name": [model]} | _as_flags(context, path, table, keys, where)
        for name, value in values.items():
            try:
                value = flags[name].process_value(context, value)
                values[name] = parse_named_paths(value) if name == "lora" else value
            except BadParameter as error:
                key = name.replace("_", "-")
                raise BadParameter(f"In {where}, `{key}`: {error.message}") from None
        parsed.append(values)
    return parsed


def _as_flags(
    context: Context,
    path: Path,
    table: dict[str, Any],
    keys: Collection[str | None],
    where: str | None = None,
) -> dict[str, Any]:
    """Each value as it would be typed, by the name of its parameter."""
    flags = {flag.name: flag for flag in context.command.params}
    values: dict[str, Any] = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in keys:
            is_misplaced = name in flags and where
            problem = (
                "is for the whole server: move it to the top" if is_misplaced else "is unknown"
            )
            raise BadParameter(f"In {where or path}, the key `{key}` {problem}.")
        flag, items = flags[name], value if isinstance(value, list) else [value]
        takes_several = flag.multiple or flag.nargs == -1
        if name in values or (isinstance(value, list) and not takes_several):
            raise BadParameter(f"In {where or path}, `{key}` takes one value.")
        texts = [item if isinstance(item, str) else json.dumps(item, default=str) for item in items]
        if name in _PATHS:
            texts = [str(_beside(path, text)) if text else text for text in texts]
        elif name in _NAMES_OF_MODELS:
            texts = [str(_beside(path, t)) if t and _beside(path, t).exists() else t for t in texts]
        elif name == "lora":
            parts = (text.partition("=") for text in texts)
            texts = [
                f"{a}{sign}{_beside(path, place) if place else ''}" for a, sign, place in parts
            ]
        values[name] = texts if takes_several else texts[0]
    return values


def _beside(config: Path, name: str) -> Path:
    """A path in the file starts from the file's folder, wherever the server is started."""
    return config.parent / Path(name).expanduser()
