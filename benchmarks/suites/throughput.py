"""Many requests in flight from one thread, and models in a chain. A burst's time includes filling and draining."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import headrace as hr
from benchmarks.agreement import Outputs, arrays, compare, rounding, verify
from benchmarks.machine import Machine
from benchmarks.ort_peers import ort_run
from benchmarks.results import Result, Row
from benchmarks.settling import settle
from benchmarks.workloads import Feed, Workload, chain, encoder, ranker, resnet, upscale
from headrace.tune.timing import interleave

THREADS = 8
WINDOW = 32
MERGED_WINDOW = 256
MERGED_REPEATS = 8
"""A merged burst goes through the feeds this often, so that it lasts about as long as the peer's."""
STAGES = ("upload", "compute", "download")
STAGE_REPEATS = 32


def _drain(results: Iterable[object]) -> None:
    deque(results, maxlen=0)


def _encoder(machine: Machine, result: Result, merge: bool = False) -> None:
    workload = encoder()
    window, repeats, target = (MERGED_WINDOW, MERGED_REPEATS, 8) if merge else (WINDOW, 1, 3)
    feeds = workload.feeds(512, 1, 32)
    plain = ort_run(workload.model, machine.device)
    expected = [plain(feed) for feed in feeds]

    with hr.Session(workload.model, device=machine.device, merge=merge) as session, ThreadPoolExecutor(THREADS) as pool:

        def submit(burst: list[Feed]) -> Iterable[Outputs]:
            """Results are taken and dropped as they come, as the peer's are."""
            futures = deque(session.submit(feed) for feed in burst[:window])
            for feed in burst[window:]:
                futures.append(session.submit(feed))
                yield futures.popleft().result()
            yield from (future.result() for future in futures)

        def threads(burst: list[Feed]) -> None:
            _drain(pool.map(lambda first: _drain(map(plain, burst[first::THREADS])), range(THREADS)))

        ours = {
            "map": lambda burst: _drain(session.map(burst * repeats)),
            "submit": lambda burst: _drain(submit(burst * repeats)),
        }
        session.warmup(feeds[0])
        for call in ours.values():
            settle(session, call, [feeds])
        for name, route in (("map", session.map), ("submit", submit)):
            for outputs, want in zip(list(route(feeds)), expected, strict=True):
                compare(name, outputs, want, rounding(machine.device))
        threads(feeds)  # each thread makes its own cuBLAS and cuDNN handles on first use
        samples = interleave({**ours, f"ORT run, {THREADS} threads": threads}, [feeds], 3)
        result.describe(session)

    work = {name: len(feeds) * (repeats if name in ours else 1) for name in samples}
    *rates, theirs = (result.rate(name, seconds, work[name], "req/s") for name, seconds in samples.items())
    for name, rate in zip(ours, rates, strict=True):
        result.add(f"{name} over ORT run", rate / theirs, "x", least=target)
    stats = result.details["stats"]
    result.add("lanes", stats["lanes"])
    if merge:
        result.add("requests a merged launch", stats["merged"] / max(1, stats["merged_launches"]))


@contextmanager
def _spinning() -> Iterator[None]:
    """A thread that gives up the GIL only when it is made to, after the interpreter's switch interval."""
    stop = threading.Event()

    def spin() -> None:
        while not stop.is_set():
            pass

    with ThreadPoolExecutor(1) as thread:
        thread.submit(spin)
        try:
            yield
        finally:
            stop.set()


def _beside_a_busy_thread(machine: Machine, result: Result) -> None:
    """The mean is given too, because a median can fall between the calls that lose the GIL."""
    for workload, size in ((ranker(), (8,)), (encoder(), (1, 32))):
        feeds, plain = workload.feeds(8, *size), ort_run(workload.model, machine.device)
        with hr.Session(workload.model, device=machine.device) as session:
            session.warmup(feeds[0])
            settle(session, session.run, feeds)
            plain(feeds[0])
            with _spinning():
                verify("Headrace", session.run, plain, feeds, rounding(machine.device))
                samples = interleave({"Headrace": session.run, "ORT run": plain}, feeds, 2.5, rounds=4)
        for name, seconds in samples.items():
            result.time(f"{workload.name}, {name}", seconds)
            result.add(f"{workload.name}, {name}, mean", seconds.mean() * 1e6, "us")


def _overlap(load: Callable[[], Workload], size: tuple[int, ...], machine: Machine, result: Result) -> None:
    from benchmarks.bare_cuda import Stream
    from benchmarks.floor import Floor

    workload, tolerance = load(), rounding(machine.device)
    feeds = workload.feeds(8, *size)
    burst = feeds * 24
    plain = ort_run(workload.model, machine.device)
    expected = [arrays(plain(feed)) for feed in feeds]
    with Stream() as stream:
        floor = Floor(stream, workload.model, feeds[0], expected[0])
        compare("floor", floor.run(feeds[1]), expected[1], tolerance)
        with hr.Session(workload.model, device=machine.device) as session:

            def through_map(burst: list[Feed]) -> None:
                _drain(session.map(burst))

            session.warmup(feeds[0])
            settle(session, through_map, [burst])
            for outputs, want in zip(session.map(feeds), expected, strict=True):
                compare("map", outputs, want, tolerance)
            stages = {stage: partial(floor.repeat, stage, STAGE_REPEATS) for stage in STAGES}
            samples = interleave({"map": through_map, **stages}, [burst], 1.2, rounds=6)
            result.describe(session)

    rate = result.rate("map", samples["map"], len(burst), "req/s")
    slowest = min(result.rate(f"{stage} alone", samples[stage], STAGE_REPEATS, "req/s") for stage in STAGES)
    result.add("of the slowest stage", 100 * rate / slowest, "%", least=90)


def _pipeline(machine: Machine, result: Result) -> None:
    links = chain()
    feeds = links[0].feeds(8, 8)
    runs = [(f"x{index}", ort_run(link.model, machine.device)) for index, link in enumerate(links)]

    def chained(feed: Feed) -> Outputs:
        x = feed["x0"]
        for name, run in runs:
            (x,) = run({name: x})
        return [x]

    with ExitStack() as stack:
        pipeline = hr.Pipeline([stack.enter_context(hr.Session(link.model, device=machine.device)) for link in links])
        pipeline.warmup(feeds[0])
        settle(pipeline, pipeline.run, feeds)
        before = pipeline.stats()["host_waits"]
        verify("Headrace", pipeline.run, chained, feeds, 4 * rounding(machine.device))  # 24 layers add up
        waits = (pipeline.stats()["host_waits"] - before) / len(feeds)
        samples = interleave({"Headrace": pipeline.run, "ORT run, chained": chained}, feeds, 1.5)
        result.details["stats"] = pipeline.stats()

    ours, theirs = (result.time(name, seconds) for name, seconds in samples.items())
    result.add("over ORT run", theirs / ours, "x", least=3)
    result.add("host waits a request", waits, most=1)


ROWS = [
    Row("encoder, 1 x 32, map and submit", _encoder, needs_gpu=True),
    Row("encoder, 1 x 32, merge", partial(_encoder, merge=True), needs_gpu=True),
    Row("resnet, B 32, map", partial(_overlap, resnet, (32,)), needs_gpu=True),
    Row("upscale, 720p, map", partial(_overlap, upscale, ()), needs_gpu=True),
    Row("pipeline of 8 small models, B 8", _pipeline),
    Row("beside a busy Python thread", _beside_a_busy_thread, needs_gpu=True),
]
