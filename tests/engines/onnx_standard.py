"""Runs the ONNX standard's node tests through sessions and through plain ONNX Runtime, and counts them by route.

python -m tests.engines.onnx_standard DEVICE [--engine torch] [--jobs N] [--only REGEX] [--seconds S]
"""

import argparse
import multiprocessing
import os
import re
import sys
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import onnxruntime as ort

import headrace as hr
from tests.engines.node_cases import Outcome, collect, judge, run_plain
from tests.models import add_one, open_session
from tests.watched import open_device

DIFFERENT, NOT_RUN, FATAL = "different", "not run", "fatal to plain ONNX Runtime"
_CASE_SECONDS = 20
_START_SECONDS = 60


def _serve(pipe, device_name, engine):
    """Ends without an answer if a case leaves the device unusable."""
    ort.set_default_logger_severity(4)
    device = open_device("late") if device_name == "cpu" else hr.Device(device_name)
    open_session(add_one(), device, engine=engine).close()  # loads the provider's libraries, or says why it cannot
    stream = device.stream()
    stream.synchronize()
    pipe.send(True)
    while True:
        case, plain_only = pipe.recv()
        runs = run_plain(case, device)
        _end_if_unusable(stream)
        try:
            outcome = plain_only or judge(case, device, runs, engine)
        except Exception as error:
            outcome = Outcome(DIFFERENT, f"{type(error).__name__}: {' '.join(str(error).split()):.600}")
        _end_if_unusable(stream)
        pipe.send(outcome)


def _end_if_unusable(stream):
    try:
        stream.synchronize()  # a fatal error reaches every stream
    except hr.DeviceError:
        os._exit(1)


class Worker:
    """A process for one case after another, replaced when a case ends it or hangs."""

    def __init__(self, device_name, engine):
        self._device_name, self._engine = device_name, engine
        self._start()

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._device_name, self._engine), daemon=True)
        self._process.start()
        theirs.close()
        self._ready = False

    def _receive(self, seconds):
        with suppress(EOFError, ConnectionError):
            return self._pipe.recv() if self._pipe.poll(seconds) else None

    def _ask(self, case, plain_only):
        if not self._ready and not self._receive(_START_SECONDS):
            raise RuntimeError(f"no session could be opened on {self._device_name}")
        self._ready = True
        with suppress(ConnectionError):
            self._pipe.send((case, plain_only))
        if (answer := self._receive(_CASE_SECONDS)) is None:
            self.stop()
            self.ending = f"hung or ended its process (exit code {self._process.exitcode})"
            self._start()
        return answer

    def outcome(self, case):
        if outcome := self._ask(case, plain_only=False):
            return outcome
        if self._ask(case, plain_only=True):
            return Outcome(DIFFERENT, f"it {self.ending}, and plain ONNX Runtime alone did not")
        return Outcome(FATAL, f"it {self.ending}")

    def stop(self):
        self._process.kill()
        self._process.join()
        self._pipe.close()


def run(device_name, jobs, cases=collect, seconds=float("inf"), engine="auto"):
    """Each case's outcome by its name. `cases` is called while the workers start; none starts after `seconds`."""
    deadline = time.monotonic() + seconds
    workers = [Worker(device_name, engine) for _ in range(jobs)]

    def work(worker):
        while time.monotonic() < deadline:
            try:
                case = waiting.popleft()
            except IndexError:
                return
            outcomes[case.name] = worker.outcome(case)

    try:
        waiting = deque(cases())
        outcomes = {case.name: Outcome(NOT_RUN) for case in waiting}
        with ThreadPoolExecutor(jobs) as threads:
            list(threads.map(work, workers))
    finally:
        for worker in workers:
            worker.stop()
    return outcomes


def count_routes(outcomes):
    return Counter(outcome.route for outcome in outcomes.values())


def report(outcomes):
    details = [f"{name}: {route}: {detail}" for name, (route, detail) in outcomes.items() if detail]
    counts = [f"{count:6,} {route}" for route, count in count_routes(outcomes).most_common()]
    return "\n".join([*details, *counts, f"{len(outcomes):6,} in all, with ONNX Runtime {ort.__version__}"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("device", help="cpu or cuda:N")
    parser.add_argument("--engine", default="auto", choices=["auto", "torch"])
    parser.add_argument("--jobs", type=int, default=2, help="processes at once")
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases whose names match")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no case after this long")
    given = parser.parse_args()
    os.environ["HEADRACE_CACHE_DIR"] = "off"
    outcomes = run(
        given.device,
        given.jobs,
        lambda: [case for case in collect() if re.search(given.only, case.name)],
        given.seconds,
        given.engine,
    )
    print(report(outcomes))
    return not {DIFFERENT, NOT_RUN}.isdisjoint(count_routes(outcomes))


if __name__ == "__main__":
    sys.exit(main())
