"""Runs workloads against a server several times over, and holds the samples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from ropeway.bench.client import connect
from ropeway.bench.workloads import WORKLOADS, Figure


@dataclass(frozen=True)
class Report:
    """Every sample taken, by workload and figure."""

    model: str
    samples: dict[str, dict[Figure, list[float]]]

    def to_json(self) -> dict[str, object]:
        workloads = {
            name: {
                figure.key: {"median": median(values), "samples": values}
                for figure, values in samples.items()
            }
            for name, samples in self.samples.items()
        }
        return {"model": self.model, "workloads": workloads}


async def measure_server(
    url: str,
    names: Sequence[str],
    repeats: int,
    model: str | None,
    api_key: str | None,
    announce: Callable[[str], None],
) -> Report:
    async with connect(url, model, api_key) as target:
        report = Report(target.model, {name: {} for name in names})
        for name in names:
            await WORKLOADS[name].warm_up(target)
        # Repeats are the outer loop, so that a slow spell spoils one sample of each figure at most.
        for repeat in range(1, repeats + 1):
            for name in names:
                announce(f"Run {repeat} of {repeats}: {name}")
                for figure, value in (await WORKLOADS[name].run(target)).items():
                    report.samples[name].setdefault(figure, []).append(value)
    return report
