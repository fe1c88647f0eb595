"""The `ropeway` command. A command's module imports its heavy parts only when it runs."""

import logging
import os
import sys

import typer

from ropeway.cli.batch import batch
from ropeway.cli.bench import bench
from ropeway.cli.library import list_models, ps, pull, rm, show
from ropeway.cli.repository import ServeCommand
from ropeway.cli.serve import serve
from ropeway.cli.terminal import chat, generate
from ropeway.cli.verify import verify
from ropeway.core.errors import RopewayError

app = typer.Typer(
    help="Serve models that keep state between steps.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # In 80 columns, the boxed help cuts long flags short.
    pretty_exceptions_enable=False,
)
_FROM_ENVIRONMENT = {"auto_envvar_prefix": "ROPEWAY"}
app.command(cls=ServeCommand, context_settings=_FROM_ENVIRONMENT)(serve)
app.command(context_settings=_FROM_ENVIRONMENT)(generate)
app.command(context_settings=_FROM_ENVIRONMENT)(chat)
app.command(context_settings=_FROM_ENVIRONMENT)(batch)
app.command(context_settings=_FROM_ENVIRONMENT)(verify)
app.command()(bench)  # It would send the server's own ROPEWAY_API_KEY to any URL.
app.command()(pull)
app.command("list")(list_models)
app.command()(show)
app.command()(rm)
app.command()(ps)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"ropeway {version('ropeway')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: bool = typer.Option(
        False, "--version", help="Print the version.", callback=_print_version, is_eager=True
    ),
) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("ropeway").setLevel(logging.INFO)
    if os.environ.get("ROPEWAY_PORT", "").startswith("tcp://"):
        del os.environ["ROPEWAY_PORT"]  # Kubernetes sets it so, for a service named ropeway.


def main() -> None:
    try:
        app(prog_name="ropeway")
    except RopewayError as error:
        sys.exit(f"error: {error}")
