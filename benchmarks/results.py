"""A comparison's samples, and their medians and ratios. `results.py FILE` prints them again."""

import json
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

from ropeway.bench.workloads import Figure, Figures, rounded

PROCESS = "process"  # Stands where a workload's name would, for figures of the whole process.
START = Figure("start_s", "Start to first answer", "s")
PEAK_RSS = Figure("peak_rss_mb", "Peak memory", "MB")
OURS = "ropeway"


@dataclass
class Row:
    """One figure of one workload at one width, with each contender's samples."""

    width: int
    workload: str
    label: str
    unit: str
    samples: dict[str, list[float]] = field(default_factory=dict)

    @property
    def is_rate(self) -> bool:
        return self.unit.endswith("/s")

    @property
    def medians(self) -> dict[str, float]:
        return {name: median(samples) for name, samples in self.samples.items()}

    @property
    def lead(self) -> float | None:
        """How many times better Ropeway is than the best peer; under 1 is a loss."""
        ours = self.medians.get(OURS)
        peers = [value for name, value in self.medians.items() if not name.startswith(OURS)]
        if not ours or not peers:
            return None
        return ours / max(peers) if self.is_rate else min(peers) / ours


@dataclass
class Results:
    setup: dict[str, object]
    rows: list[Row] = field(default_factory=list)
    failures: list[dict[str, object]] = field(default_factory=list)

    @classmethod
    def load(cls, path: Path) -> "Results":
        saved = json.loads(path.read_bytes())
        return cls(saved["setup"], [Row(**row) for row in saved["rows"]], saved["failures"])

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    def add(self, width: int, contender: str, workload: str, figures: Figures) -> None:
        for figure, value in figures.items():
            row = self._row(Row(width, workload, figure.label, figure.unit))
            row.samples.setdefault(contender, []).append(round(value, 3))

    def add_failure(self, width: int, contender: str, workload: str, reason: str) -> None:
        failure = {"width": width, "contender": contender, "workload": workload, "reason": reason}
        if failure not in self.failures:
            self.failures.append(failure)

    def markdown(self) -> str:
        heading = "{model}, {threads} threads of {processor}, medians of {rounds}."
        parts = [heading.format_map(self.setup)]
        parts += map(self._table, dict.fromkeys(row.width for row in self.rows))
        failure = "- {contender} did not run at {width} bits ({workload}): {reason}"
        parts.append("\n".join(map(failure.format_map, self.failures)))
        return "\n\n".join(parts).strip()

    def _row(self, blank: Row) -> Row:
        for row in self.rows:
            if blank == Row(row.width, row.workload, row.label, row.unit):
                return row
        self.rows.append(blank)
        return blank

    def _table(self, width: int) -> str:
        rows = [row for row in self.rows if row.width == width]
        names = list(dict.fromkeys(name for row in rows for name in row.samples))
        lines = [
            [f"{width}-bit weights", "Figure", *names, "Lead over the best peer"],
            ["---", "---", *["---:"] * (len(names) + 1)],
        ]
        for row in sorted(rows, key=lambda row: row.workload == PROCESS):
            cells = [rounded(row.medians[name]) if name in row.samples else "" for name in names]
            lead = "" if row.lead is None else f"{row.lead:.2f}\N{MULTIPLICATION SIGN}"
            lines.append([row.workload, f"{row.label} ({row.unit})", *cells, lead])
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    print(Results.load(Path(sys.argv[1])).markdown())
