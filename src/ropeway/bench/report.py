"""Runs workloads against a server several times over, and words the samples."""

import sys
from collections.abc import Sequence
from statistics import median

from rich.table import Column, Table
from rich.text import Text

from ropeway.bench.client import connect
from ropeway.bench.workloads import WORKLOADS, Figure, rounded

Samples = dict[str, dict[Figure, list[float]]]
"""Every sample taken, by workload and figure."""


async def measure_server(
    url: str, names: Sequence[str], repeats: int, model: str | None, api_key: str | None
) -> tuple[str, Samples]:
    """The model's name, and its samples."""
    async with connect(url, model, api_key) as target:
        samples: Samples = {name: {} for name in names}
        for name in names:
            await WORKLOADS[name].warm_up(target)
        # Repeats are the outer loop, so that a slow spell spoils one sample of each figure at most.
        for repeat in range(1, repeats + 1):
            for name in names:
                print(f"Run {repeat} of {repeats}: {name}", file=sys.stderr)
                for figure, value in (await WORKLOADS[name].run(target)).items():
                    samples[name].setdefault(figure, []).append(value)
    return target.model, samples


def to_json(model: str, samples: Samples) -> dict[str, object]:
    workloads = {
        name: {f.key: {"median": median(found), "samples": found} for f, found in figures.items()}
        for name, figures in samples.items()
    }
    return {"model": model, "workloads": workloads}


def to_table(model: str, samples: Samples) -> Table:
    columns = Column("Median", justify="right"), Column("Range", justify="right")
    table = Table("Workload", "Figure", *columns, title=Text(model))
    for name, figures in samples.items():
        for figure, values in figures.items():
            spread = f"{rounded(min(values))} to {rounded(max(values))}"
            table.add_row(name, f"{figure.label} ({figure.unit})", rounded(median(values)), spread)
        table.add_section()
    return table
