"""What Headrace costs where it cannot help: on the CPU, at rest, over a long life, at scale and on import."""

import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import product

import numpy as np

import headrace as hr
from benchmarks.agreement import FLOAT32, arrays, rounding, verify
from benchmarks.footprint import MIB, footprint
from benchmarks.machine import Machine
from benchmarks.ort_peers import ort_run
from benchmarks.results import Result, Row
from benchmarks.settling import settle
from benchmarks.workloads import Workload, adder, encoder, ocr, ranker, resnet
from headrace.tune.timing import interleave

MEMORY_LIMIT = 256 * MIB
REQUESTS = 1_000_000
INTERVALS = 10
FLAT = 8  # MiB over the second half, which a leak of 17 bytes a request would exceed

Case = tuple[Callable[[], Workload], tuple[int, ...]]


def _on_cpu(load: Callable[[], Workload], size: tuple[int, ...], _: Machine, result: Result) -> None:
    workload = load()
    feeds = workload.feeds(8, *size)
    plain = ort_run(workload.model, "cpu")
    with hr.Session(workload.model, device="cpu") as session:
        session.warmup(feeds[0])
        verify("Headrace", session.run, plain, feeds[1:3], FLOAT32)
        samples = interleave({"Headrace": session.run, "ORT run": plain}, feeds, 3, rounds=6)
    ours, theirs = (result.time(name, seconds) for name, seconds in samples.items())
    if theirs < 1e-3:
        result.judged = False
        result.notes.append("no target: the model takes under 1 ms here")
    result.add("of ORT run", ours / theirs, "x", most=1.05)


def _idle(machine: Machine, result: Result) -> None:
    workload = adder(2)
    feeds = workload.feeds(8, 1024, 1024)  # large and through `map`, so that every kind of worker has started
    with hr.Session(workload.model, device=machine.device) as session:
        session.warmup(feeds[0])
        settle(session, lambda burst: list(session.map(burst)), [feeds])
        time.sleep(0.5)
        cpu, wall = time.process_time(), time.perf_counter()
        time.sleep(2)
        result.add("share of a core", 100 * (time.process_time() - cpu) / (time.perf_counter() - wall), "%", most=1)


def _memory(machine: Machine, result: Result) -> None:
    workload, rng = adder(2), np.random.default_rng(0)
    full = workload.feed(100, 100)
    feeds = [
        {name: array.ravel()[: rows * columns].reshape(rows, columns) for name, array in full.items()}
        for rows, columns in product(range(1, 101), repeat=2)
    ]
    plain = ort_run(workload.model, "cpu")
    history = result.details["MiB at each interval"] = []
    peak = 0
    with hr.Session(workload.model, device=machine.device, memory_limit=MEMORY_LIMIT) as session:
        for _ in range(INTERVALS):
            verify("Headrace", session.run, plain, [feeds[i] for i in rng.integers(len(feeds), size=20)], FLOAT32)
            for index in rng.integers(len(feeds), size=REQUESTS // INTERVALS):
                session.run(feeds[index])
            history.append(footprint(session))
            stats = session.stats()
            peak = max(peak, stats["pinned_bytes"] + stats["device_bytes"])
        result.details["stats"] = session.stats()

    for kind in history[0]:
        result.notes.append(f"{kind} MiB at each tenth: " + " ".join(f"{sample[kind]:.0f}" for sample in history))
        growth = history[-1][kind] - history[INTERVALS // 2 - 1][kind]
        result.add(f"{kind} growth in the second half", growth, "MiB", most=FLAT)
    result.add("most held by the session", peak / MIB, "MiB", most=MEMORY_LIMIT / MIB)


def _tenfold(small: Case, large: Case, machine: Machine, result: Result) -> None:
    """Memory is what the session holds and one result. ORT run's figure shows how the model itself scales."""
    calls, memory = {}, {}
    with ExitStack() as stack:
        for name, (load, size) in {"once": small, "ten times": large}.items():
            workload = load()
            feeds = workload.feeds(4, *size)
            plain = ort_run(workload.model, machine.device)
            session = stack.enter_context(hr.Session(workload.model, device=machine.device))
            session.warmup(feeds[0])
            settle(session, session.run, feeds)
            verify("Headrace", session.run, plain, feeds[1:3], rounding(machine.device))
            for who, run in (("Headrace", session.run), ("ORT run", plain)):
                calls[f"{who}, {name}"] = lambda index, run=run, feeds=feeds: run(feeds[index])
            stats, outputs = session.stats(), arrays(session.run(feeds[0]))
            memory[name] = stats["pinned_bytes"] + stats["device_bytes"] + sum(array.nbytes for array in outputs)
        samples = interleave(calls, range(4), 1, rounds=4)
    medians = {name: result.time(name, seconds) for name, seconds in samples.items()}
    result.add("ORT run's time", medians["ORT run, ten times"] / medians["ORT run, once"], "x")
    result.add("time", medians["Headrace, ten times"] / medians["Headrace, once"], "x", most=12)
    result.add("memory", memory["ten times"] / memory["once"], "x", most=12)
    result.details["bytes"] = memory


def _import(_: Machine, result: Result) -> None:
    program = "import time, numpy; start = time.perf_counter(); import headrace; print(time.perf_counter() - start)"
    seconds = np.array([float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(7)])
    result.add("beyond NumPy", 1e3 * result.time("import headrace", seconds), "ms", most=50)


ROWS = [
    Row(name, measure, judged_on_cpu=True)
    for name, measure in {
        "CPU device, ranker, B 512": partial(_on_cpu, ranker, (512,)),
        "CPU device, encoder, 1 x 128": partial(_on_cpu, encoder, (1, 128)),
        "CPU device, resnet, B 1": partial(_on_cpu, resnet, (1,)),
        "CPU device, ocr, 1 x 320": partial(_on_cpu, ocr, (1, 320)),
        "idle process": _idle,
        "memory, a million requests over 10,000 shapes": _memory,
        "scaling, 50 to 500 inputs": partial(_tenfold, (lambda: adder(50), (8, 16)), (lambda: adder(500), (8, 16))),
        "scaling, 200 to 2,000 rows": partial(_tenfold, (ranker, (200,)), (ranker, (2000,))),
        "scaling, 8 to 80 MiB": partial(_tenfold, (lambda: adder(2), (1024, 1024)), (lambda: adder(2), (1024, 10240))),
        "import": _import,
    }.items()
]
