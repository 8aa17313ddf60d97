"""The README's chart: `python -m benchmarks.chart FIGURES.json PICTURE.png`, from the rows of real traffic."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

BARS = {("fused",): ("with PyTorch installed", "tab:blue"), ("traffic", "state"): ("without", "lightsteelblue")}


def draw(run: dict) -> Figure:
    """Every row that was measured, with the least gain at the bottom."""
    gains: dict[str, dict[str, float]] = {}
    for row in run["rows"]:
        for figure in row["figures"]:
            if figure["name"] == "over the best peer" and any(row["suite"] in suites for suites in BARS):
                gains.setdefault(row["name"], {})[row["suite"]] = figure["value"]
    names = sorted(gains, key=lambda name: max(gains[name].values()))
    chart = Figure(figsize=(9, 0.45 * len(names) + 1), layout="constrained")
    axes = chart.add_subplot(xscale="log", yticks=range(len(names)), yticklabels=names)
    for offset, (suites, (label, colour)) in zip((0.2, -0.2), BARS.items(), strict=True):
        bars = {y + offset: gains[name][s] for y, name in enumerate(names) for s in suites if s in gains[name]}
        drawn = axes.barh(list(bars), [gain - 1 for gain in bars.values()], 0.38, 1, color=colour, label=label)
        axes.bar_label(drawn, [f"{gain:.1f}x" for gain in bars.values()], padding=3)
    axes.set_xticks([], minor=True)
    axes.set_xticks([1], ["the best peer"])
    axes.margins(x=0.1, y=0.01)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    chart.suptitle(f"Real traffic on {run['machine']['description']}: times quicker than the best peer (log scale)")
    return chart


if __name__ == "__main__":
    figures, picture = map(Path, sys.argv[1:])
    draw(json.loads(figures.read_text())).savefig(picture, dpi=100)
