"""Trace requests that overlap in `map`, and draw each stream's work.

From the repository's root: python -m examples.timeline cuda:0 timeline.png
The trace is left beside the picture, for ui.perfetto.dev. Needs the `plot` extra.
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

import headrace as hr
from benchmarks import workloads

REQUESTS = 8
SIZES = {"upscale": (1, 720, 1280), "resnet": (32,)}
COLOURS = {
    "gathering of inputs": "#999999",
    "upload": "#0072b2",
    "replay": "#009e73",
    "engine run": "#cc79a7",
    "download": "#e69f00",
    "host wait": "#dddddd",
}


def record(device, workload, size, path):
    feeds = workload.feeds(REQUESTS, *size)
    with hr.Session(workload.model, device, graphs=True, lanes=3) as session:
        session.warmup(feeds[0])
        for _ in session.map(feeds * 3):  # until the pools have grown
            pass
        with hr.trace(path):
            for _ in session.map(feeds):
                pass
        return session.device.description


def draw(trace, title, path):
    events = json.loads(trace.read_text())["traceEvents"]
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    slices = [event for event in events if event["ph"] == "X" and event["name"] in COLOURS]
    rows = sorted({(event["cat"] == "device", event["tid"]) for event in slices})
    figure = Figure(figsize=(8, 1.4 + 0.35 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for event in slices:
        row, start = rows.index((event["cat"] == "device", event["tid"])), event["ts"] - slices[0]["ts"]
        axes.barh(row, event["dur"] / 1e3, 0.7, start / 1e3, color=COLOURS[event["name"]], edgecolor="white", lw=0.3)
    axes.set_yticks(range(len(rows)), [names[tid] if is_stream else "host" for is_stream, tid in rows])
    axes.invert_yaxis()
    axes.set_xlabel("Milliseconds")
    axes.set_title(title, fontsize="medium")
    axes.spines[["top", "right"]].set_visible(False)
    shown = {event["name"] for event in slices}
    legend = [Patch(color=colour, label=name) for name, colour in COLOURS.items() if name in shown]
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False)
    figure.savefig(path, dpi=120)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", help="auto, cpu, cuda:N or hip:N")
    parser.add_argument("picture", type=Path, help="the .png to write")
    parser.add_argument("--model", choices=SIZES, default="upscale")
    parser.add_argument("--size", type=int, nargs="+", help="the batch, and for upscale the height and width")
    given = parser.parse_args()
    size, trace = given.size or SIZES[given.model], given.picture.with_suffix(".json")
    where = record(given.device, getattr(workloads, given.model)(), size, trace)
    draw(trace, f"{REQUESTS} requests to {given.model} ({' x '.join(map(str, size))}) on {where}", given.picture)
