"""What all commands share: plain help in groups, and a look at the environment."""

from collections import defaultdict
from typing import Any

from typer.core import TyperCommand, TyperOption

from ropeway.cli import environment

_METAVAR_OF_LAST_WORD = {
    "ms": "MILLISECONDS",
    "secs": "SECONDS",
    "port": "PORT",
    "repository": "FOLDER",
    **dict.fromkeys(("tokens", "budget", "len"), "TOKENS"),
    **dict.fromkeys(("flight", "batch", "size", "concurrency"), "REQUESTS"),
    **dict.fromkeys(("models", "replicas", "threads", "repeats"), "COUNT"),
    **dict.fromkeys(("model", "name", "workload"), "NAME"),
    **dict.fromkeys(("address", "host"), "ADDRESS"),
}


class Command(TyperCommand):
    """Typer groups flags only in its boxed help, which cuts long ones short in 80 columns."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups = defaultdict[str, list[tuple[str, str]]](list)
        for parameter in self.get_params(ctx):
            title = "Arguments"
            if isinstance(parameter, TyperOption):
                title = parameter.rich_help_panel or "Options"
                _show_unit_and_default(parameter)
            elif parameter.param_type_name == "option":  # Click's own, for --help.
                title = "Options"
            if record := parameter.get_help_record(ctx):
                groups[title].append(record)
        if ctx.auto_envvar_prefix:
            groups["Other variables"] += environment.WITHOUT_A_FLAG.items()
        for title, records in groups.items():
            with formatter.section(title):
                formatter.write_dl(records, col_max=24)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        environment.drop_service_links()
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        # Any command's are known, since one shell's variables serve them all.
        commands = ctx.parent.command.commands.values() if ctx.parent else [self]
        environment.warn_of_unknown(
            parameter.name
            for command in commands
            if command.context_settings.get("auto_envvar_prefix")
            for parameter in command.params
            if isinstance(parameter, TyperOption) and parameter.name
        )
        return super().invoke(ctx)


def _show_unit_and_default(flag: TyperOption) -> None:
    flag.metavar = flag.metavar or _METAVAR_OF_LAST_WORD.get((flag.name or "").rpartition("_")[2])
    if flag.show_default is True and flag.default is None:
        flag.show_default = "none"
    elif flag.show_default is True and flag.default is False and not flag.secondary_opts:
        flag.show_default = "off"
