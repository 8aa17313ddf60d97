"""The traffic and latency rows with PyTorch installed, at default settings and from a warm cache."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import headrace as hr
from benchmarks import episodes, workloads
from benchmarks.machine import Machine
from benchmarks.race import exchanges
from benchmarks.results import Result, Row
from benchmarks.suites import latency, state, traffic

ENOUGH_FUSED = 0.9
LONGEST_SECONDS = 300
_WINDOW_SECONDS = 2
_YOLO = "yolo, with NonMaxSuppression"


def until_fused(session: hr.Session, requests: Iterator[object]) -> tuple[float, float]:
    """Take requests until most run on fused kernels. Returns the seconds that took, and their share by then."""
    start, share = perf_counter(), 0.0
    while share < ENOUGH_FUSED and perf_counter() - start < LONGEST_SECONDS:
        before, end = session.stats(), perf_counter() + _WINDOW_SECONDS
        while perf_counter() < end:
            next(requests)
        fused, total = (session.stats()[name] - before[name] for name in ("fused_replays", "requests"))
        share = fused / total
    return perf_counter() - start, share


@contextmanager
def warm_cache(
    model: bytes | Path, requests: Callable[[hr.Session], Iterator[object]], machine: Machine, result: Result
) -> Iterator[tuple[Path, Path]]:
    """Yields the model as a file, since only a file's code is cached, and a cache that its traffic has filled."""
    with TemporaryDirectory() as scratch:
        cache = (machine.fused_cache or Path(scratch)) / re.sub(r"\W+", "-", result.name)
        if isinstance(model, bytes):
            (path := Path(scratch, "model.onnx")).write_bytes(model)
            model = path
        if not cache.exists():
            with hr.Session(model, machine.device, cache_dir=cache) as session:
                seconds, share = until_fused(session, requests(session))
            result.add("time until fused, with no cache", seconds, "s")
            result.add("fused by then", 100 * share, "%", least=100 * ENOUGH_FUSED)
        yield model, cache


def _traffic(row: traffic.Traffic, machine: Machine, result: Result) -> None:
    episode = row.episode()
    with warm_cache(row.model(), lambda session: exchanges(session.run, episode, 10**6), machine, result) as warm:
        row = replace(row, model=lambda: warm[0], most_gib=1, most_of_ort=2)
        traffic.measure(row, machine, result, cache_dir=warm[1])


def _with_state(machine: Machine, result: Result) -> None:
    episode = episodes.generation(passes_cache=False)
    model = workloads.distilgpt2()
    with warm_cache(model, lambda session: exchanges(state.stepping(session), episode, 10**6), machine, result) as warm:
        state.one_decoder(0.55, machine, result, cache_dir=warm[1])


def _latency(load: Any, size: tuple[int, ...], of_floor: float, machine: Machine, result: Result) -> None:
    workload = load()
    feeds = workload.feeds(2, *size)
    with warm_cache(workload.model, lambda session: map(session.run, cycle(feeds)), machine, result) as (model, cache):

        class ByDefault(latency.OnOnnxRuntime):
            def session(self) -> hr.Session:
                return hr.Session(model, machine.device, cache_dir=cache)

        latency.measure(ByDefault, load, size, of_floor, machine, result, over_peer=1)


def _needing_pytorch(measure: Callable[[Machine, Result], None], machine: Machine, result: Result) -> None:
    if machine.torch:
        measure(machine, result)
    else:
        result.notes.append("skipped: needs PyTorch's build for this GPU")


MOST_MS = {
    "encoder, one sentence": 0.50,
    "encoder, 32 sentences": 1.6,
    "ocr, six lines": 4,
    "text detector": 6,
    "silero, 64 streams": 0.25,
    "distilgpt2, cache passed back": 1.3,
    "piper": 15,
}
TRAFFIC = {name: replace(traffic.TRAFFIC[name], most_ms=most_ms) for name, most_ms in MOST_MS.items()}
TRAFFIC[_YOLO] = replace(traffic.TRAFFIC[_YOLO], over_best_peer=4)
OF_FLOOR = {"encoder, 1 x 32": 0.8, "encoder, 16 x 32": 0.85, "resnet, B 1": 0.65, "resnet, B 32": 0.75}
"""The floor is ONNX Runtime's. The other rows keep the targets that they have on its kernels."""
_MEASURES = {name: partial(_traffic, row) for name, row in TRAFFIC.items()} | {
    name: partial(_latency, load, size, OF_FLOOR.get(name, of_floor))
    for name, (load, size, of_floor) in latency.CASES.items()
}
_MEASURES["distilgpt2, with state="] = _with_state
ROWS = [Row(name, partial(_needing_pytorch, measure), needs_gpu=True) for name, measure in _MEASURES.items()]
