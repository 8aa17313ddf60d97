"""Many threads on one session for a long time, with changing shapes, every result checked, and memory watched."""

import argparse
import random
import sys
import threading
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from math import inf
from pathlib import Path
from time import perf_counter

import numpy as np
import onnx.parser

import headrace as hr
from benchmarks.agreement import WrongResultError, compare, rounding
from benchmarks.footprint import footprint
from benchmarks.machine import Machine, detect
from benchmarks.ort_peers import ort_run
from benchmarks.report import Report
from benchmarks.results import Result

GRAPH = """<ir_version: 9, opset_import: ["" : 18]>
soak (float[batch, length, 16] x) => (float[batch, length, 16] y, float[batch, 16] pooled) {
    mixed = MatMul(x, weights)  y = Softmax<axis = 1>(mixed)  pooled = ReduceMax<keepdims = 0>(mixed, one)
}"""
"""Both axes are padded, and the length needs masks."""
BATCHES = range(1, 33)
LENGTHS = (1, 2, 3, 5, 8, 13, 21, 34, 55, 200)
"""The longest results are leased."""
PHASE = 5000
"""Requests until the busy lengths change, so that the lanes move from bucket to bucket."""
SAMPLES = 200
FLAT = 16  # MiB


def _model() -> bytes:
    model = onnx.parser.parse_model(GRAPH)
    weights = np.random.default_rng(0).standard_normal((16, 16), np.float32) / 4
    for name, array in (("weights", weights), ("one", np.array([1]))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model.SerializeToString()


class Traffic:
    def __init__(self, session: hr.Session, device: str, threads: int) -> None:
        self.stop, self.tallies = threading.Event(), [Counter[str](right=0, wrong=0) for _ in range(threads)]
        self._session, self._tolerance = session, rounding(device)
        plain, draw = ort_run(_model(), "cpu"), np.random.default_rng(1).standard_normal
        feeds = {n: [{"x": draw((batch, n, 16), np.float32)} for batch in [*BATCHES] * 2] for n in LENGTHS}
        self._cases = {length: [(feed, plain(feed)) for feed in feeds[length]] for length in LENGTHS}

    def count(self, *outcomes: str) -> int:
        return sum(tally[outcome] for tally in self.tallies for outcome in outcomes or tally)

    def serve(self, number: int) -> None:
        pick, session, tally = random.Random(number), self._session, self.tallies[number]
        ways = [
            lambda feeds: [session.run(feed) for feed in feeds],
            lambda feeds: [future.result() for future in [session.submit(feed) for feed in feeds]],
            lambda feeds: list(session.map(feeds)),
            lambda feeds: [{n: t.numpy() for n, t in session.run(feed, to="device").items()} for feed in feeds],
        ]
        while not self.stop.is_set():
            first = self.count() // PHASE
            busy = [LENGTHS[(first + step) % len(LENGTHS)] for step in range(4)]
            cases = [pick.choice(self._cases[pick.choice(busy if pick.random() < 0.97 else LENGTHS)]) for _ in range(8)]
            results = pick.choices(ways, (4, 2, 4, 1))[0]([feed for feed, _ in cases])
            for outputs, (_, expected) in zip(results, cases, strict=True):
                try:
                    compare("Headrace", outputs, expected, self._tolerance)
                    tally["right"] += 1
                except WrongResultError:
                    tally["wrong"] += 1


def soak(machine: Machine, threads: int, requests: float = inf, seconds: float = inf) -> Result:
    """Growth is from the peak of the run's second quarter to the peak of its last."""
    result, quarters = Result("soak", f"{threads} threads on one session"), [[], [], [], []]
    # On the CPU, `graphs` makes requests take the same routes as on a GPU, and one thread keeps its instances small.
    on_cpu = {} if machine.gpu else {"graphs": True, "options": {"intra_op_num_threads": 1}}
    with (
        hr.Session(_model(), machine.device, cache_dir=False, **on_cpu) as session,
        ThreadPoolExecutor(threads) as pool,
    ):
        traffic, start = Traffic(session, machine.device, threads), perf_counter()
        callers = [pool.submit(traffic.serve, number) for number in range(threads)]
        try:
            while not wait(callers, 0.02, FIRST_EXCEPTION).done:
                progress = max(traffic.count() / requests, (perf_counter() - start) / seconds)
                if progress >= sum(map(len, quarters)) / SAMPLES:
                    quarters[min(3, int(4 * progress))].append(footprint(session))
                if progress >= 1:
                    break
        finally:
            traffic.stop.set()
        for caller in callers:
            caller.result()
        result.seconds = perf_counter() - start
        result.describe(session)
    result.add("requests", traffic.count())
    for count in ("replays", "cold_runs", "builds"):
        result.add(count.replace("_", " "), result.details["stats"][count])
    result.add("wrong answers", traffic.count("wrong"), most=0)
    if not all(quarters):
        result.errors.append("the run was too short to sample its memory")
    for kind in quarters[0][0] if all(quarters) else ():
        peaks = [max(sample[kind] for sample in quarter) for quarter in quarters]
        result.notes.append(f"{kind} MiB, the peak of each quarter: " + " ".join(f"{peak:,.0f}" for peak in peaks))
        result.add(f"{kind} growth", peaks[3] - peaks[1], "MiB", most=FLAT)
    return result


def main(arguments: list[str] | None = None) -> int:
    epilog = f"The exit code is 1 if an answer was wrong or some memory grew by more than {FLAT} MiB."
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=__doc__, epilog=epilog)
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--seconds", type=float, default=180, help="default: %(default)s")
    length.add_argument("--requests", type=int)
    parser.add_argument("--threads", type=int, default=8, help="default: %(default)s")
    parser.add_argument("--json", type=Path, metavar="PATH")
    parser.add_argument("--device", choices=["cuda:0", "cpu"], help="default: the GPU if there is one")
    args = parser.parse_args(arguments)
    if min(args.seconds, args.threads, 1 if args.requests is None else args.requests) <= 0:
        parser.error("the seconds, requests and threads must be above zero")

    machine = detect(args.device)
    report = Report(machine, args.json)
    result = soak(machine, args.threads, args.requests or inf, inf if args.requests else args.seconds)
    report.add(result)
    return int(bool(result.errors) or any(figure.met is False for figure in result.figures))


if __name__ == "__main__":
    sys.exit(main())
