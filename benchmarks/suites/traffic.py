"""Real traffic: default settings, a cold start, and one request after another, in shapes that rarely repeat."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

import headrace as hr
from benchmarks import episodes, workloads
from benchmarks.agreement import FLOAT32, TF32, Outputs, compare, compare_detections, compare_speech
from benchmarks.footprint import MIB, baseline
from benchmarks.machine import Machine
from benchmarks.ort_peers import ort_named, ort_run
from benchmarks.race import Episode, drive, race, report_peers
from benchmarks.results import Result, Row

LAST = 100
ON_GPU, WITHOUT_SEARCH, ON_CPU = "ORT on the GPU", "ORT, cuDNN search DEFAULT", "ORT on the CPU"


@dataclass(frozen=True)
class Traffic:
    """A model, its requests, and the targets for Headrace on ONNX Runtime's kernels on an H100 or H200."""

    model: Callable[[], bytes | Path]
    episode: Callable[[], Episode]
    most_ms: float | None = None
    over_best_peer: float = 1 / 1.1
    cold_over_gpu: float | None = None
    most_gib: int = 8
    most_of_ort: int = 0  # times its memory, if that allows more
    convolves: bool = False
    magnifies: int = 1  # how much a steep last layer or a recurrence magnifies rounding
    compare: Callable[[str, Outputs, Outputs, float], bool | None] = compare


@cache
def load_libraries(device: str) -> None:
    """So that no contender pays time or memory for loading cuBLAS and cuDNN."""
    for workload, size in ((workloads.upscale(), (1, 16, 16)), (workloads.link(0), (1,))):
        ort_run(workload.model, device)(workload.feed(*size))


def measure(traffic: Traffic, machine: Machine, result: Result, **keywords: Any) -> None:
    model, episode, device = traffic.model(), traffic.episode(), hr.Device(machine.device)

    def used() -> int:
        return device.driver.memory()[0]

    load_libraries(machine.device)
    before, earlier, start = baseline(device), {}, perf_counter()
    # The peers come afterwards, since taking turns would give Headrace free time to build.
    with hr.Session(model, machine.device, **keywords) as session:
        opening = perf_counter() - start
        log = drive(session.run, episode, machine.traffic_seconds, LAST, lambda: earlier.update(session.stats()))
        held, stats = used() - before, session.stats()
        result.describe(session)
    gc.collect()

    reference = ort_named(model, "cpu")
    tolerance = traffic.magnifies * (TF32 if machine.gpu else FLOAT32)
    verdicts = [traffic.compare("Headrace", each.answer, reference(each.request), tolerance) for each in log.samples]
    del reference

    last, cold_mean = log.seconds[-LAST:], (opening + log.seconds.sum()) / len(log.seconds)
    result.notes.append(f"means, from {len(log.seconds):,} requests in {machine.traffic_seconds:g} s")
    result.add(f"Headrace, last {len(last)}", 1e3 * last.mean(), "ms", most=traffic.most_ms)
    openers = {ON_CPU: partial(ort_named, model, "cpu")}
    if machine.gpu:
        openers[ON_GPU] = partial(ort_named, model, machine.device)
    if machine.gpu and traffic.convolves:
        openers[WITHOUT_SEARCH] = partial(ort_named, model, machine.device, cudnn_conv_algo_search="DEFAULT")
    peers = race(openers, episode, log, machine.traffic_seconds, used)
    report_peers(result, log, peers, traffic.over_best_peer)

    best = next(iter(peers.values()))
    result.add("Headrace, from the cold start", 1e3 * cold_mean, "ms", most=1e3 * np.mean(best.seconds))
    if machine.gpu and traffic.cold_over_gpu:
        result.add(f"that, over {ON_GPU}", np.mean(peers[ON_GPU].seconds) / cold_mean, "x", least=traffic.cold_over_gpu)
    result.add("p99 from the cold start", 1e3 * np.percentile(log.seconds, 99), "ms")
    result.add(f"p99 of the last {len(last)}", 1e3 * np.percentile(last, 99), "ms")
    replays, requests = (stats[key] - earlier[key] for key in ("replays", "requests"))
    result.add("replays in the last third", 100 * replays / requests, "%", least=95)
    result.add("builds", stats["builds"])
    if machine.gpu:
        theirs = max(peer.device_bytes for peer in peers.values()) / MIB
        result.add("device memory", held / MIB, "MiB", most=max(1024 * traffic.most_gib, traffic.most_of_ort * theirs))
        result.add("ORT's device memory", theirs, "MiB")
    result.add("results compared in full", len(verdicts) - verdicts.count(False), least=1)


def _encoder(count: int, most_ms: float) -> Traffic:
    return Traffic(workloads.minilm, partial(episodes.sentences, count), most_ms, most_gib=3)


TRAFFIC = {
    "encoder, one sentence": _encoder(1, 0.70),
    "encoder, 32 sentences": _encoder(32, 2.1),
    "ocr, six lines": Traffic(lambda: workloads.ocr().model, episodes.text_lines, 7, convolves=True, magnifies=5),
    "text detector": Traffic(workloads.text_detector, episodes.pages, 10, convolves=True, magnifies=10),
    "silero, 64 streams": Traffic(workloads.silero, episodes.audio_streams, 0.35, convolves=True, magnifies=5),
    "distilgpt2, cache passed back": Traffic(workloads.distilgpt2, episodes.generation, 1.6),
    "piper": Traffic(workloads.piper, episodes.phonemes, 25, convolves=True, magnifies=10, compare=compare_speech),
    "yolo, with NonMaxSuppression": Traffic(
        lambda: workloads.yolo().model, episodes.frames, over_best_peer=3, convolves=True, compare=compare_detections
    ),
    "ranker, B 1 to 512": Traffic(lambda: workloads.ranker().model, episodes.candidates, cold_over_gpu=4),
}
ROWS = [Row(name, partial(measure, traffic, engine="onnxruntime")) for name, traffic in TRAFFIC.items()]
