"""Draws the rates in comparisons' JSON: a row of panels per width, a panel per workload."""

import argparse
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from results import OURS, Results, Row

from ropeway.bench.workloads import rounded

INK, OUR_COLOUR, PEER_COLOUR = "#24292f", "#c2410c", "#9aa5b1"
NAMES = {OURS: "Ropeway", "ropeway-gguf": "Ropeway, GGUF", "vllm": "vLLM", "openvino": "OpenVINO"}
STYLE = {
    "font.size": 9,
    "text.color": INK,
    "axes.edgecolor": PEER_COLOUR,
    "svg.fonttype": "none",
    "svg.hashsalt": "ropeway",  # The same figures give the same file.
}


def draw_panel(axes: Axes, row: Row, names: list[str], longest: float) -> None:
    values = [row.medians.get(name, 0) for name in names]
    colours = [OUR_COLOUR if name.startswith(OURS) else PEER_COLOUR for name in names]
    bars = axes.barh([NAMES.get(name, name) for name in names], values, 0.7, color=colours)
    axes.bar_label(bars, [rounded(value) if value else "not run" for value in values], padding=3)
    label = "" if row.workload.startswith(row.label.lower()) else f" {row.label.lower()}"
    lead = "" if row.lead is None else f": {row.lead:.2f}\N{MULTIPLICATION SIGN}"
    axes.set_title(f"{row.workload.capitalize()}{label}{lead}", loc="left", size=9, weight="bold")
    axes.set(xlim=(0, 1.3 * longest), ylim=(len(names) - 0.5, -0.5), xticks=[])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(results: Results) -> Figure:
    rates = [row for row in results.rows if row.is_rate]
    widths = list(dict.fromkeys(row.width for row in rates))
    columns = list(dict.fromkeys((row.workload, row.label) for row in rates))
    names = list(dict.fromkeys(name for row in rates for name in row.samples))
    size = (1 + 2.2 * max(len(columns), 3), 0.6 + len(widths) * (0.5 + 0.25 * len(names)))
    figure = Figure(size, layout="constrained")
    panels = figure.subplots(len(widths), len(columns), squeeze=False, sharey=True)
    for column, key in enumerate(columns):
        rows = {row.width: row for row in rates if (row.workload, row.label) == key}
        longest = max(value for row in rows.values() for value in row.medians.values())
        for axes, width in zip(panels[:, column], widths, strict=True):
            draw_panel(axes, rows.get(width, Row(width, *key, "")), names, longest)
            if column == 0:
                axes.set_ylabel(f"{width}-bit", weight="bold")
    title = "Tokens per second, and Ropeway's ratio to the best peer\n"
    setup = "{model}, {threads} threads of {processor}".format_map(results.setup)
    figure.suptitle(title + setup, size=10)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, nargs="+", help="written by compare.py, for one model")
    parser.add_argument("chart", type=Path, help="an .svg or .png file")
    options = parser.parse_args()
    runs = [Results.load(path) for path in options.json]
    results = Results(runs[0].setup, [row for run in runs for row in run.rows])
    with matplotlib.rc_context(STYLE):
        draw(results).savefig(options.chart, dpi=130, metadata={"Date": None})


if __name__ == "__main__":
    main()
