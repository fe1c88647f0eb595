"""`ropeway bench`: this machine's limits, and the speed of any OpenAI-compatible server."""

import json
from dataclasses import asdict
from typing import Annotated

import typer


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
            help="What to run: serving, decode, prefill-512, prefill-2048, serving-64, "
            "long-context or join. May be repeated.",
            show_default="the first four",
        ),
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Report the median of this many runs.")] = 3,
    model: Annotated[
        str | None, typer.Option(help="The model's name.", show_default="the server's first")
    ] = None,
    api_key: Annotated[str | None, typer.Option(help="A key, sent as a bearer token.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Measure a server's speed, and this machine's memory bandwidth and arithmetic peak."""
    import rich
    import uvloop

    from ropeway.bench.report import measure_server, to_json, to_table
    from ropeway.bench.workloads import DEFAULT_WORKLOADS, WORKLOADS
    from ropeway.compute.cpu.limits import measure_limits

    names = list(dict.fromkeys(workload or DEFAULT_WORKLOADS))
    for name in names:
        if name not in WORKLOADS:
            message = f"{name!r} is not one of {', '.join(WORKLOADS)}."
            raise typer.BadParameter(message, param_hint="--workload")

    report = url is not None and uvloop.run(measure_server(url, names, repeats, model, api_key))
    limits = measure_limits()
    if as_json:
        measured = to_json(*report) if report else {}
        print(json.dumps(measured | {"machine": asdict(limits)}, indent=2))
        return
    if report:
        rich.print(to_table(*report))
    print(
        f"This machine, on {limits.threads} threads: {limits.read_gb_per_s:.1f} GB/s read, "
        f"{limits.float_gflop_per_s:,.0f} GFLOP/s, {limits.bits16_gop_per_s:,.0f} GOP/s at 16 "
        f"bits, {limits.int8_gop_per_s:,.0f} GOP/s in int8"
    )
