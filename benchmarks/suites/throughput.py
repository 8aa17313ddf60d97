"""Many requests in flight from one thread, and models in a chain. A burst's time includes filling and draining."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import headrace as hr
from benchmarks.agreement import Outputs, arrays, compare, rounding, verify
from benchmarks.machine import Machine
from benchmarks.ort_peers import ort_run
from benchmarks.results import Result, Row
from benchmarks.settling import settle
from benchmarks.workloads import Feed, Workload, chain, encoder, resnet, upscale
from headrace.tune.timing import interleave

THREADS = 8
WINDOW = 32
STAGES = ("upload", "compute", "download")
STAGE_REPEATS = 32


def _drain(results: Iterable[object]) -> None:
    deque(results, maxlen=0)


def _encoder(machine: Machine, result: Result) -> None:
    workload = encoder()
    feeds = workload.feeds(512, 1, 32)
    plain = ort_run(workload.model, machine.device)
    expected = [plain(feed) for feed in feeds]

    with hr.Session(workload.model, device=machine.device) as session, ThreadPoolExecutor(THREADS) as pool:

        def submit(burst: list[Feed]) -> Iterable[Outputs]:
            """Results are taken and dropped as they come, as the peer's are."""
            futures = deque(session.submit(feed) for feed in burst[:WINDOW])
            for feed in burst[WINDOW:]:
                futures.append(session.submit(feed))
                yield futures.popleft().result()
            yield from (future.result() for future in futures)

        def threads(burst: list[Feed]) -> None:
            _drain(pool.map(lambda first: _drain(map(plain, burst[first::THREADS])), range(THREADS)))

        ours = {"map": lambda burst: _drain(session.map(burst)), "submit": lambda burst: _drain(submit(burst))}
        session.warmup(feeds[0])
        for call in ours.values():
            settle(session, call, [feeds])
        for name, route in (("map", session.map), ("submit", submit)):
            for outputs, want in zip(route(feeds), expected, strict=True):
                compare(name, outputs, want, rounding(machine.device))
        threads(feeds)  # each thread makes its own cuBLAS and cuDNN handles on first use
        samples = interleave({**ours, f"ORT run, {THREADS} threads": threads}, [feeds], 3)
        result.describe(session)

    *rates, theirs = (result.rate(name, seconds, len(feeds), "req/s") for name, seconds in samples.items())
    for name, rate in zip(ours, rates, strict=True):
        result.add(f"{name} over ORT run", rate / theirs, "x", least=3)
    result.add("lanes", result.details["stats"]["lanes"])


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
    Row("resnet, B 32, map", partial(_overlap, resnet, (32,)), needs_gpu=True),
    Row("upscale, 720p, map", partial(_overlap, upscale, ()), needs_gpu=True),
    Row("pipeline of 8 small models, B 8", _pipeline),
]
