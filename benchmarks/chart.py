"""The README's chart: `python -m benchmarks.chart FIGURES.json PICTURE.png`, from the fused or latency suite."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.suites.latency import CASES, PEERS

COLOURS = {"Headrace": "tab:blue", "floor": "dimgrey"}
COLUMNS = 4


def draw(figures: Path, picture: Path) -> None:
    run = json.loads(figures.read_text())
    # A fused row takes the place of the same row on ONNX Runtime's kernels, which comes before it.
    latest = {row["name"]: row for row in run["rows"] if row["suite"] in ("latency", "fused")}
    rows = [latest[name] for name in CASES if name in latest]
    chart = Figure(figsize=(11, 1.9 * -(-len(rows) // COLUMNS) + 0.4), layout="constrained")
    chart.suptitle(f"Microseconds per request, NumPy in and out, on {run['machine']['description']} (lower is better)")
    for number, row in enumerate(rows):
        medians = {figure["name"]: figure["value"] for figure in row["figures"]}
        names = [name for name in (*PEERS, *COLOURS) if name in medians]
        axes = chart.add_subplot(-(-len(rows) // COLUMNS), COLUMNS, number + 1, title=row["name"], xticks=[])
        bars = axes.barh(names, [medians[name] for name in names], color=[COLOURS.get(n, "silver") for n in names])
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.invert_yaxis()
        axes.margins(x=0.4)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    chart.savefig(picture, dpi=100)


if __name__ == "__main__":
    draw(*map(Path, sys.argv[1:]))
