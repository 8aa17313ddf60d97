"""A benchmark as a bar chart."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from headrace.errors import HeadraceError
from headrace.tune.timing import Timing
from headrace.writing import check_target, whole_file


def check_plot(path: Path, *sources: Path | None) -> None:
    check_target(path, [".png", ".svg", ".pdf"], *sources)
    if find_spec("matplotlib") is None:
        raise HeadraceError("--plot needs matplotlib; install Headrace with its `plot` extra")


def write_plot(path: Path, title: str, timings: Mapping[str, Timing]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.6 + 0.5 * len(timings)), layout="constrained")
    axes = figure.subplots()
    medians = [timing.median_us for timing in timings.values()]
    tails = [timing.p99_us - timing.median_us for timing in timings.values()]
    colours = ["tab:blue" if name == "Headrace" else "silver" for name in timings]
    bars = axes.barh(list(timings), medians, xerr=[[0] * len(tails), tails], color=colours, capsize=4)
    axes.bar_label(bars, [f"median {median:,.1f}" for median in medians], padding=6)
    axes.invert_yaxis()
    axes.margins(x=0.25)
    axes.set_xlabel("Microseconds per request: the median, with a whisker to p99")
    axes.set_title(title.replace("$", r"\$"), fontsize="medium", wrap=True)  # a pair of them would start a formula
    with whole_file(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=150)
