"""`ropeway bench`: this machine's limits, and the speed of any OpenAI-compatible server."""

import json
import sys
from dataclasses import asdict
from statistics import median
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from ropeway.bench.report import Report


def bench(
    url: Annotated[
        str | None,
        typer.Argument(help="An OpenAI-compatible server. Without one, measure only this machine."),
    ] = None,
    workload: Annotated[
        list[str] | None,
        typer.Option(
            "--workload",
            "-w",
            help="serving, decode, prefill-512, prefill-2048 (these four by default), serving-64, "
            "long-context or join. May be repeated.",
        ),
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Report the median of this many.")] = 3,
    model: Annotated[
        str | None, typer.Option(help="The model's name. By default, the server's first.")
    ] = None,
    api_key: Annotated[str | None, typer.Option(help="Sent as a bearer token.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Measure a server's speed, and this machine's memory bandwidth and arithmetic peak."""
    import uvloop

    from ropeway.bench.report import measure_server
    from ropeway.bench.workloads import DEFAULT_WORKLOADS, WORKLOADS
    from ropeway.compute.cpu.limits import measure_limits

    names = list(dict.fromkeys(workload or DEFAULT_WORKLOADS))
    for name in names:
        if name not in WORKLOADS:
            message = f"{name!r} is not one of {', '.join(WORKLOADS)}."
            raise typer.BadParameter(message, param_hint="--workload")

    report = None
    if url is not None:
        report = uvloop.run(measure_server(url, names, repeats, model, api_key, _announce))
    limits = measure_limits()
    if as_json:
        measured = report.to_json() if report else {}
        print(json.dumps(measured | {"machine": asdict(limits)}, indent=2))
        return
    if report:
        _print_table(report)
    print(
        f"This machine, on {limits.threads} threads: {limits.read_gb_per_s:.1f} GB/s read, "
        f"{limits.float_gflop_per_s:,.0f} GFLOP/s, {limits.bits16_gop_per_s:,.0f} GOP/s at 16 "
        f"bits, {limits.int8_gop_per_s:,.0f} GOP/s in int8"
    )


def _announce(step: str) -> None:
    print(step, file=sys.stderr)


def _print_table(report: "Report") -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    from ropeway.bench.workloads import rounded

    figures = Column("Median", justify="right"), Column("Range", justify="right")
    table = Table("Workload", "Figure", *figures, title=Text(report.model))
    for name, samples in report.samples.items():
        for figure, values in samples.items():
            spread = f"{rounded(min(values))} to {rounded(max(values))}"
            table.add_row(name, f"{figure.label} ({figure.unit})", rounded(median(values)), spread)
        table.add_section()
    Console().print(table)
