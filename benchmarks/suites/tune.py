"""Tuned sessions against default ones, timed apart from the tuner's own measurements."""

import json
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np

import headrace as hr
from benchmarks.agreement import rounding, verify
from benchmarks.machine import Machine
from benchmarks.results import Result, Row
from benchmarks.workloads import Feed, Workload, encoder, ocr, ranker, resnet, upscale
from headrace.tune.timing import interleave

SECONDS = 1.0
NOISE = 0.03
"""What two sessions with the same settings may differ by."""
GAIN = 1.2
RESTARTED = "tuned resnet, B 1"

_speedups: dict[str, float] = {}


def _tuned(
    load: Callable[[], Workload], size: tuple[int, ...], budget: float, machine: Machine, result: Result
) -> None:
    workload, device = load(), machine.device
    feeds = workload.feeds(2, *size)
    with TemporaryDirectory() as temporary:
        folder, model = Path(temporary), workload.model
        if isinstance(model, bytes):
            (model := folder / "model.onnx").write_bytes(workload.model)
        start = perf_counter()
        plan = hr.tune(model, feeds, seconds=budget, device=device, cache_dir=folder / "cache")
        result.add(f"tuning, in a budget of {budget:g} s", perf_counter() - start, "s")
        result.details |= {"keywords": plan.keywords, "candidates": plan.candidates}
        result.notes.append(f"the plan sets {plan.keywords}" if plan.keywords else "the plan keeps the defaults")
        with hr.Session(model, device, plan=plan, cache_dir=folder / "cache") as tuned:
            tuned.warmup(feeds[0])
            first_start = perf_counter() - start
            with hr.Session(model, device, cache_dir=False) as default:
                default.warmup(feeds[0])
                verify("tuned", tuned.run, default.run, feeds, 2 * rounding(device))  # each may be off by its rounding
                samples = interleave({"tuned": tuned.run, "default": default.run}, feeds, SECONDS)
            result.describe(tuned)
        medians = {name: result.time(name, seconds) for name, seconds in samples.items()}
        speedup = medians["default"] / medians["tuned"]
        _speedups[result.name] = speedup if plan.keywords else 1  # or noise alone could count as a gain
        result.add(f"over default ({NOISE:.0%} noise)", speedup, "x", least=1 - NOISE)
        free = [row["free_bytes"] for row in plan.candidates if row["free_bytes"] is not None]
        result.add("largest change in free memory", np.abs(np.diff(free)).max(initial=0) / 2**20, "MiB", most=0)
        if result.name == RESTARTED:
            restart = _restart(model, feeds[0], device, folder, medians["tuned"], result)
            result.add("first start, with tuning", first_start, "s")
            result.add("restart from the cache", restart, "s")
            result.add("restart, sooner", first_start / restart, "x", least=5)


def _restart(model: Path, feed: Feed, device: str, folder: Path, warm_seconds: float, result: Result) -> float:
    np.savez(inputs := folder / "feed.npz", **feed)
    arguments = map(str, (model, inputs, device, folder / "cache", warm_seconds))
    command = [sys.executable, "-m", "benchmarks.restart", *arguments]
    printed = subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, check=True).stdout
    result.details["restart"] = outcome = json.loads(printed.splitlines()[-1])
    return outcome["seconds"]


def _count(machine: Machine, result: Result) -> None:
    result.add(f"rows at {GAIN}x or more, of {len(_speedups)}", sum(s >= GAIN for s in _speedups.values()), least=2)


CASES = {
    "tuned ranker, B 8": (ranker, (8,), 12),
    "tuned encoder, 1 x 32": (encoder, (1, 32), 14),
    RESTARTED: (resnet, (1,), 22),
    "tuned resnet, B 32": (resnet, (32,), 18),
    "tuned upscale, 720p": (upscale, (), 26),
    "tuned ocr, 6 x 320": (ocr, (6, 320), 40),
}
ROWS = [*(Row(name, partial(_tuned, *case)) for name, case in CASES.items()), Row("tuned, in all", _count)]
