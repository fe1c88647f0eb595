"""`ropeway pull`, `list`, `show`, `rm` and `ps`: the models on this machine and in a server."""

import json
import sys
from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Any

from typer import Argument, Option, confirm, echo

from ropeway.cli import options
from ropeway.core.errors import RopewayError


@options.expand_flags
def pull(model: options.Model, *, flags: options.QuantizeFlag) -> None:
    """Download a model, and with --quantize make its quantized copy."""
    from rich.console import Console

    from ropeway.models.loading.loader import load_executor
    from ropeway.models.loading.opening import open_checkpoint
    from ropeway.models.loading.quantized_copy import copies_of, split_copy_name
    from ropeway.models.loading.summary import summarize

    source, quantize = split_copy_name(model, flags["quantize"])
    open_checkpoint(source, quantize, may_be_copy=False)  # The Hub's client shows its progress.
    if quantize:
        with Console(stderr=True).status(f"Quantizing to {quantize}"):
            load_executor(source, quantize=quantize, device="cpu", kv_cache_tokens=2).close()
        if not (copies := copies_of(source, quantize)):
            raise RopewayError("The quantized copy could not be saved. Set ROPEWAY_CACHE_DIR.")
        model = copies[0].name
    echo(f"{model} is ready ({_size(summarize(model).size_bytes)}).")


def list_models() -> None:
    """List the models that have been downloaded, and their quantized and packed copies."""
    from ropeway.models.loading.library import pulled_models

    if not (models := pulled_models()):
        echo("No model has been pulled. Get one with: ropeway pull MODEL", err=True)
        return
    rows = [
        (m.name, m.format, _size(m.size_bytes), _time(m.modified_s), m.problem or "")
        for m in models
    ]
    _print_table([("NAME", "FORMAT", "SIZE", "MODIFIED", ""), *rows])


@options.expand_flags
def show(model: options.Model, *, flags: options.QuantizeFlag) -> None:
    """Describe a model that is on this machine."""
    from ropeway.chat.capabilities import capabilities
    from ropeway.models.loading.library import packed_name, pulled_models
    from ropeway.models.loading.quantized_copy import source_name
    from ropeway.models.loading.summary import summarize

    summary = summarize(model, flags["quantize"])
    tokenizer = summary.checkpoint.read_tokenizer()
    processor = summary.image_processor(tokenizer)
    rows = {
        "family": summary.family,
        "parameters": summary.parameter_size,
        "context": f"{summary.context_tokens} tokens",
        "hidden size": str(summary.hidden_size),
        "quantization": summary.quantization or "none",
        "capabilities": ", ".join(capabilities(tokenizer, summary.task, processor)),
        "size": _size(summary.size_bytes),
        "weights": str(summary.weight_files[0]),
    }
    for packed in pulled_models():
        if packed.name == packed_name(source_name(model)):
            rows["packed copy"] = f"{packed.paths[0]} ({_size(packed.size_bytes)})"
    _print_table(rows.items())


def rm(
    names: Annotated[list[str], Argument(metavar="NAME...", help="As `ropeway list` shows it.")],
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask about the Hub's cache.")] = False,
) -> None:
    """Remove downloads or copies. Each has a name of its own. A packed copy goes with its model."""
    from ropeway.models.loading.hub import hub_cache
    from ropeway.models.loading.library import dependent_copies, packed_name, pulled_models, remove

    by_name = {model.name: model for model in pulled_models()}
    if unknown := [name for name in names if name not in by_name]:
        raise RopewayError(f"`ropeway list` has no {', '.join(unknown)}. Nothing was removed.")
    packed = filter(by_name.__contains__, map(packed_name, names))
    models = [by_name[name] for name in dict.fromkeys([*names, *packed])]
    for copy in (copy for model in models for copy in dependent_copies(model)):
        if copy.name not in names:
            until = " after an upgrade of Ropeway or a change of CPU" if copy.runs_alone else ""
            echo(f"{copy.name} will need {copy.model} again{until}.", err=True)
    if not yes and (shared := [f"{m.name} ({_size(m.size_bytes)})" for m in models if m.hub_id]):
        question = f"Remove {', '.join(shared)} from {hub_cache()}, which other programs share?"
        confirm(question, abort=True, err=True)
    for model in models:
        size = _size(model.size_bytes)
        remove(model)
        echo(f"Removed {model.name} ({size}).")


def ps(
    url: Annotated[str, Argument(help="The server.")] = "http://127.0.0.1:8000",
    api_key: Annotated[str | None, Option(help="A key, sent as a bearer token.")] = None,
) -> None:
    """List the models that a server has loaded."""
    import uvloop

    from ropeway.bench.client import get

    answer = uvloop.run(get(f"{url.rstrip('/').removesuffix('/v1')}/api/ps", api_key))
    try:
        rows = list(map(_loaded_row, json.loads(answer)["models"]))
    except (LookupError, TypeError, ValueError):
        raise RopewayError(f"{url} did not answer with a list of loaded models.") from None
    _print_table([("NAME", "FORMAT", "MEMORY", "CONTEXT", "UNTIL"), *rows])


def _loaded_row(model: dict[str, Any]) -> tuple[str, ...]:
    expiry = datetime.fromisoformat(model["expires_at"])
    until = "forever" if expiry.year > datetime.now().year + 50 else _time(expiry.timestamp())
    level, context = model["details"]["quantization_level"], model["context_length"]
    return model["name"], level, _size(model["size"]), str(context), until


def _size(byte_count: int) -> str:
    from rich.filesize import decimal

    return decimal(byte_count)


def _time(epoch_s: float) -> str:
    return f"{datetime.fromtimestamp(epoch_s):%Y-%m-%d %H:%M}"


def _print_table(rows: Iterable[Iterable[str]]) -> None:
    """At its full width, since a name that is cut short cannot be typed."""
    from rich.console import Console
    from rich.table import Table

    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*row)
    Console(width=sys.maxsize, markup=False, emoji=False).print(table)
