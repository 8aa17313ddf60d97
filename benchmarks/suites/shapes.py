"""Traffic whose shape changes on every request. Requests differ in size, so ratios are of means, not medians."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import product
from time import perf_counter

import numpy as np

import headrace as hr
from benchmarks.agreement import TF32, Outputs, Runner, arrays, compare, verify
from benchmarks.machine import Machine
from benchmarks.ort_peers import ort_run
from benchmarks.results import Result, Row
from benchmarks.settling import settle
from benchmarks.workloads import Feed, encoder, ocr, ranker
from headrace.tune.timing import interleave

RANKER_REQUESTS = 20_000
ENCODER_BUCKETS = {"batch_size": list(range(4, 33, 4)), "sequence_length": list(range(32, 129, 16))}
OCR_BATCH = 6
OCR_ROTATION = (320, 400, 480, 560, 640)
OCR_WIDTHS = range(244, 644, 4)
OCR_BUCKETS = (336, 432, 536, 640)
OCR_TOLERANCE = 5 * TF32  # its final softmax magnifies the rounding of a deep network


def _time_each(run: Runner, feeds: Sequence[Feed], keep_every: int) -> tuple[np.ndarray, list[Outputs]]:
    seconds, kept = [], []
    for index, feed in enumerate(feeds):
        start = perf_counter()
        outputs = run(feed)
        seconds.append(perf_counter() - start)
        if index % keep_every == 0:
            kept.append(outputs)
    return np.array(seconds), kept


def _from_cold(
    result: Result,
    open_session: Callable[[], hr.Session],
    open_plain: Callable[[], Runner],
    feeds: Sequence[Feed],
    *,
    keep_every: int,
    tolerance: float,
    target: float,
) -> None:
    """Total time, with creation. One after the other, since taking turns would give Headrace free time to build."""
    start = perf_counter()
    with open_session() as session:
        ours, answers = _time_each(session.run, feeds, keep_every)
        our_total = perf_counter() - start
        result.describe(session)
    start = perf_counter()
    plain = open_plain()
    theirs, expected = _time_each(plain, feeds, keep_every)
    their_total = perf_counter() - start

    for answer, want in zip(answers, expected, strict=True):  # a check beforehand would have warmed them
        compare("Headrace", answer, want, tolerance)
    result.time("Headrace", ours)
    result.time("ORT run", theirs)
    result.add("Headrace in all", our_total, "s")
    result.add("ORT run in all", their_total, "s")
    result.add("over ORT run", their_total / our_total, "x", least=target)


def _warm(result: Result, session: hr.Session, plain: Runner, feeds: Sequence[Feed], calls: int, target: float) -> None:
    samples = interleave({"Headrace": session.run, "ORT run": plain}, feeds, 2.4, rounds=3, calls=calls)
    result.describe(session)
    for name, seconds in samples.items():
        result.time(name, seconds)
    result.add("over ORT run", samples["ORT run"].mean() / samples["Headrace"].mean(), "x", least=target)


def _ranker_cold(machine: Machine, result: Result) -> None:
    workload = ranker()
    full = workload.feeds(8, 512)
    by_batch = {b: {name: array[:b] for name, array in full[b % 8].items()} for b in range(1, 513)}
    feeds = [by_batch[b] for b in np.random.default_rng(0).integers(1, 513, RANKER_REQUESTS).tolist()]
    ort_run(workload.model, machine.device)(full[0])  # so that neither side pays for loading CUDA's libraries
    _from_cold(
        result,
        lambda: hr.Session(workload.model, device=machine.device),
        lambda: ort_run(workload.model, machine.device),
        feeds,
        keep_every=1,
        tolerance=TF32,
        target=4,
    )
    result.add("builds", result.details["stats"]["builds"], most=24)


def _encoder_bucketed(machine: Machine, result: Result) -> None:
    workload = encoder()
    sizes = np.random.default_rng(0).integers((1, 8), (33, 129), (200, 2)).tolist()
    feeds = [workload.feed(*size, seed=seed) for seed, size in enumerate(sizes)]
    plain = ort_run(workload.model, machine.device)
    with hr.Session(workload.model, device=machine.device, buckets=ENCODER_BUCKETS) as session:
        session.warmup(*(workload.feed(*size) for size in product(*ENCODER_BUCKETS.values())))
        settle(session, session.run, feeds)
        for feed in feeds:  # which also shows ONNX Runtime every shape
            compare("Headrace", session.run(feed), plain(feed), TF32)
        _warm(result, session, plain, feeds, calls=len(feeds), target=1.8)


@cache
def _best_search(device: str) -> str:
    """The `cudnn_conv_algo_search` that is quickest over two changes of shape: to a new one, and back."""
    first, second = ocr().feed(OCR_BATCH, 330), ocr().feed(OCR_BATCH, 410)  # widths that no row uses
    spent: dict[str, float] = {}
    for search in ("DEFAULT", "HEURISTIC", "EXHAUSTIVE"):
        run = ort_run(ocr().model, device, cudnn_conv_algo_search=search)
        run(first)
        start = perf_counter()
        for feed in (second, first):
            run(feed)
            if spent and perf_counter() - start > min(spent.values()):
                break  # it has lost already
        spent[search] = perf_counter() - start
    return min(spent, key=spent.__getitem__)


def _ocr_peer(machine: Machine, result: Result) -> Callable[[], Runner]:
    search = _best_search(machine.device)
    result.notes.append(f"ORT run has cudnn_conv_algo_search={search}, its best in a short trial")
    return lambda: ort_run(ocr().model, machine.device, cudnn_conv_algo_search=search)


def _ocr_widths() -> list[Feed]:
    return [ocr().feed(OCR_BATCH, width, seed=width) for width in np.random.default_rng(0).permutation(OCR_WIDTHS)]


def _ocr_rotation(machine: Machine, result: Result) -> None:
    workload = ocr()
    plain = _ocr_peer(machine, result)()
    feeds = [workload.feed(OCR_BATCH, width, seed=seed) for seed in (1, 2) for width in OCR_ROTATION]
    with hr.Session(workload.model, device=machine.device) as session:
        session.warmup(*(workload.feed(OCR_BATCH, width) for width in OCR_ROTATION))
        settle(session, session.run, feeds)
        verify("Headrace", session.run, plain, feeds[: len(OCR_ROTATION)], OCR_TOLERANCE)
        _warm(result, session, plain, feeds, calls=len(OCR_ROTATION), target=20)


def _ocr_exact(machine: Machine, result: Result) -> None:
    _from_cold(
        result,
        lambda: hr.Session(ocr().model, device=machine.device),
        _ocr_peer(machine, result),
        _ocr_widths(),
        keep_every=10,  # all of them would take gigabytes
        tolerance=OCR_TOLERANCE,
        target=2,
    )


def _ocr_lossy(machine: Machine, result: Result) -> None:
    workload, feeds = ocr(), _ocr_widths()
    plain, on_cpu = _ocr_peer(machine, result)(), ort_run(workload.model, "cpu")

    def padded(feed: Feed) -> Outputs:
        """Padding changes this model's answer, so the reference is padded with zeros too, and cut back."""
        width = feed["x"].shape[3]
        extra = min(bucket for bucket in OCR_BUCKETS if bucket >= width) - width
        steps = arrays(on_cpu(feed))[0].shape[1]
        return [arrays(plain({"x": np.pad(feed["x"], [(0, 0)] * 3 + [(0, extra)])}))[0][:, :steps]]

    with hr.Session(workload.model, device=machine.device, buckets={"x:3": list(OCR_BUCKETS)}, lossy=True) as session:
        session.warmup(*(workload.feed(OCR_BATCH, width) for width in OCR_BUCKETS))
        settle(session, session.run, feeds)
        verify("Headrace", session.run, padded, feeds[-6:], OCR_TOLERANCE)
        _warm(result, session, plain, feeds, calls=5, target=20)


ROWS = [
    Row("ranker, B 1 to 512, cold start", _ranker_cold, needs_gpu=True),
    Row("encoder, B 1 to 32, length 8 to 128, bucketed", _encoder_bucketed, needs_gpu=True),
    Row("ocr, five shapes in rotation", _ocr_rotation, needs_gpu=True),
    Row("ocr, 100 widths, exact", _ocr_exact, needs_gpu=True),
    Row("ocr, 100 widths, lossy buckets", _ocr_lossy, needs_gpu=True),
]
