"""One request at a time, from NumPy arrays in ordinary memory to NumPy arrays that the caller owns."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import numpy as np

import headrace as hr
from benchmarks.agreement import Runner, arrays, rounding, verify
from benchmarks.machine import Machine
from benchmarks.ort_peers import ort_graph, ort_run
from benchmarks.results import Result, Row
from benchmarks.timing import interleave, settle
from benchmarks.workloads import Feed, Workload, encoder, ranker, resnet, upscale

SECONDS = 2.4
PEERS = ("ORT run", "ORT graph", "torch eager", "torch graph")
# Not a peer, since it is Headrace's own method written out by hand for one model and shape, but worth seeing.
PACKED = "torch graph, packed by hand"


def _gpu_peers(
    machine: Machine, workload: Workload, example: Feed, results: list[np.ndarray]
) -> dict[str, Callable[[], Runner]]:
    makers = {"ORT graph": lambda: ort_graph(workload.model, example, results)}
    if machine.torch:
        from benchmarks.torch_peers import torch_eager, torch_graph
        from benchmarks.twins import TWINS, twin

        if workload.name in TWINS:
            module = twin(workload, machine.device)
            makers["torch eager"] = lambda: torch_eager(module)
            makers["torch graph"] = lambda: torch_graph(module, example)
            if len(example) > 1:
                makers[PACKED] = lambda: torch_graph(module, example, packed=True)
    return makers


def _measure(
    load: Callable[[], Workload],
    size: tuple[int, ...],
    over_peer: float,
    of_floor: float,
    machine: Machine,
    result: Result,
) -> None:
    workload = load()
    feeds = workload.feeds(8, *size)
    example = feeds[0]
    plain = ort_run(workload.model, machine.device)
    check = partial(verify, reference=plain, feeds=feeds[1:3], tolerance=rounding(machine.device))
    results = arrays(plain(example))
    others: dict[str, Callable[[Feed], object]] = {"ORT run": plain}

    with ExitStack() as stack:
        # These capture graphs, so they come before Headrace has a thread that could be building.
        if machine.gpu:
            for name, make in _gpu_peers(machine, workload, example, results).items():
                with result.attempt(name):
                    check(name, run := make())
                    others[name] = run
            with result.attempt("floor"):
                from benchmarks.bare_cuda import Stream
                from benchmarks.floor import Floor

                floor = Floor(stack.enter_context(Stream()), workload.model, example, results)
                check("floor", floor.run)
                others["floor"] = floor.launch

        session = stack.enter_context(hr.Session(workload.model, device=machine.device))
        session.warmup(example)
        settle(session, session.run, feeds[:2])
        check("Headrace", session.run)
        samples = interleave({"Headrace": session.run, **others}, feeds, SECONDS)
        result.describe(session)

    medians = {name: result.time(name, seconds) for name, seconds in samples.items()}
    best = min((name for name in PEERS if name in medians), key=medians.__getitem__)
    result.add(f"over best peer ({best})", medians[best] / medians["Headrace"], "x", least=over_peer)
    if "floor" in medians:
        result.add("of floor", medians["Headrace"] / medians["floor"], "x", most=of_floor)


ROWS = [
    Row("ranker, B 8", partial(_measure, ranker, (8,), 8, 1.5)),
    Row("ranker, B 64", partial(_measure, ranker, (64,), 7, 1.9)),
    Row("ranker, B 512", partial(_measure, ranker, (512,), 4.5, 2.2)),
    Row("encoder, 1 x 32", partial(_measure, encoder, (1, 32), 1, 1.05)),
    Row("encoder, 16 x 32", partial(_measure, encoder, (16, 32), 1, 1.10)),
    Row("resnet, B 1", partial(_measure, resnet, (1,), 1, 1.10)),
    Row("resnet, B 32", partial(_measure, resnet, (32,), 1.8, 1.20)),
    Row("upscale, 720p", partial(_measure, upscale, (), 3, 1.30)),
]
