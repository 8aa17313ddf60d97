"""The command line."""

import argparse
import gc
import sys
from dataclasses import replace
from pathlib import Path
from time import perf_counter

from benchmarks.machine import Machine, detect
from benchmarks.report import Report
from benchmarks.results import Result, Row
from benchmarks.suites import SUITES


def measure(suite: str, row: Row, machine: Machine) -> Result:
    result = Result(suite, row.name, judged=machine.gpu or row.judged_on_cpu)
    if row.needs_gpu and not machine.gpu:
        result.notes.append("skipped: needs an NVIDIA GPU")
        return result
    start = perf_counter()
    with result.attempt("the row"):
        row.measure(machine, result)
    gc.collect()  # an engine that is destroyed later could break the next row's graph capture
    result.seconds = perf_counter() - start
    return result


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description="Measure Headrace beside its peers and the hardware's floor.",
        epilog="The exit code is 1 if a row failed or gave a wrong result. A missed target is only reported.",
    )
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--only", action="append", metavar="SUBSTRING", help="rows whose name has this; repeatable")
    parser.add_argument("--json", type=Path, metavar="PATH", help="rewritten after each row")
    parser.add_argument("--device", choices=["cuda:0", "cpu"], help="default: the GPU if there is one")
    parser.add_argument(
        "--seconds", type=float, default=Machine.traffic_seconds, help="of real traffic in a row (default: %(default)s)"
    )
    parser.add_argument("--cache", type=Path, metavar="FOLDER", help="keeps the fused rows' code for the next run")
    args = parser.parse_args(arguments)

    if not 0 < args.seconds < float("inf"):
        parser.error(f"--seconds must be a positive number, not {args.seconds}")
    if unknown := [suite for suite in args.suites if suite not in SUITES]:
        parser.error(f"no suite is named {unknown[0]!r}; choose from {', '.join(SUITES)}")
    rows = [(suite, row) for suite in args.suites or SUITES for row in SUITES[suite]]
    for part in args.only or ():
        if not any(part in row.name for _, row in rows):
            parser.error(f"no row has {part!r} in its name; the rows are: {'; '.join(row.name for _, row in rows)}")

    machine = replace(detect(args.device), traffic_seconds=args.seconds, fused_cache=args.cache)
    report = Report(machine, args.json)
    gc.freeze()  # a collection that walks PyTorch's modules would land on whichever contender was running
    for suite, row in rows:
        if not args.only or any(part in row.name for part in args.only):
            report.add(measure(suite, row, machine))
    report.summarize()
    return int(any(result.errors for result in report.results))


if __name__ == "__main__":
    sys.exit(main())
