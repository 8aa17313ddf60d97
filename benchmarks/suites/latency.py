"""One request at a time, from NumPy arrays in ordinary memory to NumPy arrays that the caller owns."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

import headrace as hr
from benchmarks.agreement import Runner, arrays, rounding, verify
from benchmarks.machine import Machine
from benchmarks.ort_peers import ort_graph, ort_run
from benchmarks.results import Result, Row
from benchmarks.settling import settle
from benchmarks.workloads import Feed, Workload, encoder, ranker, resnet, upscale
from headrace.tune.timing import interleave

SECONDS = 2.4
COMPILED = "torch reduce-overhead"
PEERS = ("ORT run", "ORT graph", "torch eager", "torch graph", COMPILED)
# Not a peer, since it is Headrace's own method written out by hand for one model and shape, but worth seeing.
PACKED = "torch graph, packed by hand"


class OnOnnxRuntime:
    """What a row needs that depends on Headrace's engine."""

    def __init__(self, machine: Machine, workload: Workload, example: Feed, results: list[np.ndarray]) -> None:
        self._machine, self._workload, self._example, self._results = machine, workload, example, results

    def peers(self) -> dict[str, Callable[[], Runner]]:
        workload, example = self._workload, self._example
        makers = {"ORT graph": lambda: ort_graph(workload.model, example, self._results)}
        if self._machine.torch:
            from benchmarks.torch_peers import torch_eager, torch_graph
            from benchmarks.twins import TWINS, twin

            if workload.name in TWINS:
                module = twin(workload, self._machine.device)
                makers["torch eager"] = lambda: torch_eager(module)
                makers["torch graph"] = lambda: torch_graph(module, example)
                if len(example) > 1:
                    makers[PACKED] = lambda: torch_graph(module, example, packed=True)
        return makers

    def floor(self, stack: ExitStack) -> Any:
        from benchmarks.bare_cuda import Stream
        from benchmarks.floor import Floor

        return Floor(stack.enter_context(Stream()), self._workload.model, self._example, self._results)

    def session(self) -> hr.Session:
        return hr.Session(self._workload.model, device=self._machine.device, engine="onnxruntime")

    def variants(self) -> dict[str, Callable[[], hr.Session]]:
        """Other settings, which are shown but not judged."""
        return {}


def measure(
    engine: type[OnOnnxRuntime],
    load: Callable[[], Workload],
    size: tuple[int, ...],
    of_floor: float,
    machine: Machine,
    result: Result,
    over_peer: float | None = None,
) -> None:
    workload = load()
    feeds = workload.feeds(8, *size)
    example = feeds[0]
    plain = ort_run(workload.model, machine.device)
    check = partial(verify, reference=plain, feeds=feeds[1:3], tolerance=rounding(machine.device))
    ours = engine(machine, workload, example, arrays(plain(example)))
    others: dict[str, Callable[[Feed], object]] = {"ORT run": plain}

    with ExitStack() as stack:
        # These capture graphs, so they come before Headrace has a thread that could be building.
        if machine.gpu:
            for name, make in ours.peers().items():
                with result.attempt(name):
                    check(name, run := make())
                    others[name] = run
            with result.attempt("floor"):
                floor = ours.floor(stack)
                check("floor", floor.run)
                others["floor"] = floor.launch

        def ready(name: str, session: hr.Session) -> hr.Session:
            stack.enter_context(session).warmup(example)
            settle(session, session.run, feeds[:2])
            check(name, session.run)
            return session

        session = ready("Headrace", ours.session())
        for name, open_variant in ours.variants().items():
            with result.attempt(name):
                others[name] = ready(name, open_variant()).run
        samples = interleave({"Headrace": session.run, **others}, feeds, SECONDS)
        result.describe(session)

    medians = {name: result.time(name, seconds) for name, seconds in samples.items()}
    best = min((name for name in PEERS if name in medians), key=medians.__getitem__)
    result.add(f"over best peer ({best})", medians[best] / medians["Headrace"], "x", least=over_peer)
    if "floor" in medians:
        result.add("of floor", medians["Headrace"] / medians["floor"], "x", most=of_floor)


CASES = {
    "ranker, B 8": (ranker, (8,), 1.25),
    "ranker, B 64": (ranker, (64,), 1.5),
    "ranker, B 512": (ranker, (512,), 1.5),
    "encoder, 1 x 32": (encoder, (1, 32), 1.05),
    "encoder, 16 x 32": (encoder, (16, 32), 1.05),
    "resnet, B 1": (resnet, (1,), 1.06),
    "resnet, B 32": (resnet, (32,), 1.10),
    "upscale, 720p": (upscale, (), 1.12),
}
ROWS = [Row(name, partial(measure, OnOnnxRuntime, *case)) for name, case in CASES.items()]
