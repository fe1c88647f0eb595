"""The `ropeway` command. A command's module imports its heavy parts only when it runs."""

import logging
import sys

import typer

from ropeway.cli import environment
from ropeway.cli.batch import batch
from ropeway.cli.bench import bench
from ropeway.cli.command import Command
from ropeway.cli.library import list_models, ps, pull, rm, show
from ropeway.cli.repository import ServeCommand
from ropeway.cli.serve import serve
from ropeway.cli.terminal import chat, generate
from ropeway.cli.verify import verify
from ropeway.core.errors import RopewayError

app = typer.Typer(
    help="Serve models that keep state between steps.",
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    rich_markup_mode=None,  # In 80 columns, the boxed help cuts long flags short.
    pretty_exceptions_enable=False,
)
_FROM_ENVIRONMENT = {"auto_envvar_prefix": environment.PREFIX}
app.command(cls=ServeCommand, context_settings=_FROM_ENVIRONMENT)(serve)
app.command(cls=Command, context_settings=_FROM_ENVIRONMENT)(generate)
app.command(cls=Command, context_settings=_FROM_ENVIRONMENT)(chat)
app.command(cls=Command, context_settings=_FROM_ENVIRONMENT)(batch)
app.command(cls=Command, context_settings=_FROM_ENVIRONMENT)(verify)
app.command(cls=Command)(bench)  # It would send the server's own ROPEWAY_API_KEY to any URL.
app.command(cls=Command)(pull)
app.command("list", cls=Command)(list_models)
app.command(cls=Command)(show)
app.command(cls=Command)(rm)
app.command(cls=Command)(ps)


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


def main() -> None:
    try:
        app(prog_name="ropeway")
    except RopewayError as error:
        sys.exit(f"error: {error}")
