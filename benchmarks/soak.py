"""Many threads on several sessions for a long time, with every result checked and memory watched.

The sessions have masked buckets, pieces, states that are merged and not, and a swap to fused kernels.
"""

import argparse
import random
import sys
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack
from importlib.util import find_spec
from itertools import pairwise
from math import inf
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import headrace as hr
from benchmarks.agreement import WrongResultError, compare, rounding
from benchmarks.footprint import footprint
from benchmarks.machine import Machine, detect
from benchmarks.report import Report
from benchmarks.results import Result
from benchmarks.soak_loads import Load, loads

SAMPLES = 400
FLAT = 16  # MiB
FLAT_ON_HOST = 32
"""Resident memory includes the pinned, and the part-used pages of some seventy threads' heaps."""
_MOST_MESSAGES = 5


class Traffic:
    """The threads' requests, and the count of right and wrong results."""

    def __init__(self, served: Sequence[tuple[Load, hr.Session]], device: str, threads: int) -> None:
        self.stop, self.tallies = threading.Event(), [Counter[str](right=0, wrong=0) for _ in range(threads)]
        self.progress, self.messages = 0.0, list[str]()
        self.only_first = False
        """Whether all threads call the first session."""
        self._served, self._tolerance = served, rounding(device)

    def count(self, *outcomes: str) -> int:
        return sum(tally[outcome] for tally in self.tallies for outcome in outcomes or tally)

    def serve(self, number: int) -> None:
        pick, tally = random.Random(number), self.tallies[number]
        turns = [(load.name, load.traffic.caller(session, pick)) for load, session in self._served]
        while not self.stop.is_set():
            name, turn = turns[0] if self.only_first else pick.choice(turns)
            for outputs, expected in turn(self.progress):
                try:
                    compare(f"The session for {name!r}", outputs, expected, self._tolerance)
                    tally["right"] += 1
                except WrongResultError as error:
                    tally["wrong"] += 1
                    self.messages += [str(error)] * (len(self.messages) < _MOST_MESSAGES)


class Sample(NamedTuple):
    """The state of the process at one moment."""

    progress: float
    memory: Mapping[str, float]
    built: object
    """It changes when a session builds, swaps or evicts a program."""
    is_building: bool
    fused_replays: int


def take_sample(sessions: Sequence[hr.Session], progress: float) -> Sample:
    """The memory is read first, so that a build that had a part in it is seen."""
    memory, stats = Counter(footprint(sessions[0])), [session.stats() for session in sessions]
    memory.update(pinned=sum(each["pinned_bytes"] for each in stats[1:]) / 2**20)
    pooled = [session.router.pools.device.held for session in sessions]
    built = [(each["builds"], each["device_bytes"] - held) for each, held in zip(stats, pooled, strict=True)]
    return Sample(progress, memory, built, any(each["building"] for each in stats), stats[0]["fused_replays"])


def judge_memory(result: Result, samples: Sequence[Sample]) -> None:
    """From the end of the first quarter or from the swap, whichever is later.

    Growth is how far the peak rises after the first third of that time. A bucket may be built at any time and takes
    memory by right, so a rise beside a build is reported apart. Most of the time must be free of builds.
    """
    for kind in samples[0].memory:
        quarters = [[s.memory[kind] for s in samples if min(3, int(4 * s.progress)) == q] for q in range(4)]
        peaks = " ".join(f"{max(quarter):,.0f}" for quarter in quarters if quarter)
        result.notes.append(f"{kind} MiB, the peak of each quarter: {peaks}")
    swapped = next((sample.progress for sample in samples if sample.fused_replays), 0)
    judged = [sample for sample in samples if sample.progress > max(0.25, swapped)]
    if swapped > 0.75 or len(judged) < 6:
        result.errors.append("too little of the run was left to judge its memory; make it longer")
        return
    first = len(judged) // 3
    is_quiet = [a.built == b.built and not (a.is_building or b.is_building) for a, b in pairwise(judged[first - 1 :])]
    result.add("share of the run judged", 100 * (1 - judged[0].progress), "%")
    result.add("of its end, free of builds", 100 * sum(is_quiet) / len(is_quiet), "%", least=50)
    for kind in samples[0].memory:
        peak, rises = max(sample.memory[kind] for sample in judged[:first]), {True: 0.0, False: 0.0}
        for sample, quiet in zip(judged[first:], is_quiet, strict=True):
            rises[quiet] += max(0, sample.memory[kind] - peak)
            peak = max(peak, sample.memory[kind])
        result.add(f"{kind} growth", rises[True], "MiB", most=FLAT_ON_HOST if kind == "host" else FLAT)
        result.add(f"{kind} taken by late builds", rises[False], "MiB")


def open_session(load: Load, machine: Machine) -> hr.Session:
    keywords = {"options": {"compile": False}, **load.keywords}
    if not machine.gpu:  # `graphs` gives the same routes as on a GPU, and one thread keeps the instances small.
        keywords |= {"graphs": True, "options": {**keywords["options"], "intra_op_num_threads": 1}}
    return hr.Session(load.traffic.model, machine.device, cache_dir=False, **keywords)


def report_counts(result: Result, served: Sequence[tuple[Load, hr.Session]]) -> None:
    stats = {load.name: session.stats() for load, session in served}
    result.details = {load.name: {"stats": stats[load.name], "explain": session.explain()} for load, session in served}
    for count in ("requests", "replays", "cold_runs", "builds"):
        result.add(count.replace("_", " "), sum(each[count] for each in stats.values()))
    for load, _ in served:
        own = stats[load.name]
        if load.count == "fused_replays":
            result.add("replays before the swap", own["replays"] - own["fused_replays"], least=1)
        result.add(load.name, own[load.count], least=1)
        if not own[load.count]:
            result.notes.append(f"No {load.name}: {result.details[load.name]['explain']}")


def soak(machine: Machine, threads: int, requests: float = inf, seconds: float = inf, fuses: bool = False) -> Result:
    with ExitStack() as stack:
        served = [(load, stack.enter_context(open_session(load, machine))) for load in loads(fuses)]
        result, sessions = Result("soak", f"{threads} threads on {len(served)} sessions"), [s for _, s in served]
        traffic, samples, start = Traffic(served, machine.device, threads), list[Sample](), perf_counter()
        traffic.only_first = fuses
        pool = stack.enter_context(ThreadPoolExecutor(threads))
        stack.callback(traffic.stop.set)
        callers = [pool.submit(traffic.serve, number) for number in range(threads)]
        while traffic.progress < 1 and not wait(callers, 0.02, FIRST_EXCEPTION).done:
            traffic.progress = max(traffic.count() / requests, (perf_counter() - start) / seconds)
            # The compile starts once its bucket is built, which must not wait behind the other sessions' builds.
            if traffic.only_first and (sessions[0].stats()["replays"] or traffic.progress > 0.1):
                traffic.only_first = False
            if traffic.progress >= len(samples) / SAMPLES:
                samples.append(take_sample(sessions, traffic.progress))
        traffic.stop.set()
        for caller in callers:
            caller.result()
        result.seconds = perf_counter() - start
        report_counts(result, served)
    result.add("results checked", traffic.count())
    result.add("wrong answers", traffic.count("wrong"), most=0)
    result.notes += traffic.messages
    if not fuses:
        result.notes.append("The swap to fused kernels was left out.")
    elif swapped := next((sample.progress for sample in samples if sample.fused_replays), None):
        result.add("share of the run before the swap", 100 * swapped, "%")
    judge_memory(result, samples)
    return result


def main(arguments: list[str] | None = None) -> int:
    epilog = "The exit code is 1 if an answer was wrong, a feature never ran, or memory kept growing."
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=__doc__, epilog=epilog)
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--seconds", type=float, default=180, help="default: %(default)s")
    length.add_argument("--requests", type=int)
    parser.add_argument("--threads", type=int, default=8, help="default: %(default)s")
    parser.add_argument("--json", type=Path, metavar="PATH")
    parser.add_argument("--device", choices=["cuda:0", "cpu"], help="default: the GPU if there is one")
    parser.add_argument("--no-fused", action="store_true", help="leave out the swap to fused kernels, and its compile")
    args = parser.parse_args(arguments)
    if min(args.seconds, args.threads, 1 if args.requests is None else args.requests) <= 0:
        parser.error("the seconds, requests and threads must be above zero")

    machine = detect(args.device)
    report = Report(machine, args.json)
    fuses = not args.no_fused and (machine.torch if machine.gpu else find_spec("torch") is not None)
    result = soak(machine, args.threads, args.requests or inf, inf if args.requests else args.seconds, fuses)
    report.add(result)
    return int(bool(result.errors) or any(figure.met is False for figure in result.figures))


if __name__ == "__main__":
    sys.exit(main())
