"""An unmodified client from end to end: RapidOCR reads pages, on its own and under `hr.install()`."""

import gc
from collections.abc import Callable, Generator, Sequence
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import onnxruntime as ort

import headrace as hr
from benchmarks.agreement import WrongResultError
from benchmarks.episodes import sentences
from benchmarks.footprint import MIB
from benchmarks.machine import Machine
from benchmarks.pages import draw_page
from benchmarks.race import drive, race, report_peers
from benchmarks.results import Result, Row
from benchmarks.workloads import minilm
from headrace.dropin import summaries

# Width, height, lines, most words on a line. They are few because each costs the peer seconds on every pass.
PAGES = ((850, 1100, 6, 7), (600, 900, 3, 2), (1280, 720, 5, 8), (1000, 1400, 12, 6), (640, 480, 2, 4))
LAST_PAGES = 20
WARM_PASSES = 3
SETTLE_SECONDS = 90
MODELS = 3  # detector, classifier, recognizer
OTHER_PEERS = {
    "ORT, cuDNN search DEFAULT": {"EngineConfig.onnxruntime.cuda_ep_cfg.cudnn_conv_algo_search": "DEFAULT"},
    "ORT on the CPU": {"EngineConfig.onnxruntime.use_cuda": False},
}

Reader = Callable[[np.ndarray], Any]
Texts = list[tuple[str, ...]]


def open_reader(on_gpu: bool, **params: Any) -> Reader:
    """RapidOCR with its own defaults, which take the CPU unless told otherwise."""
    from rapidocr import RapidOCR

    return RapidOCR(params={"Global.log_level": "error", "EngineConfig.onnxruntime.use_cuda": on_gpu, **params})


def _timed(read: Reader, pages: Sequence[np.ndarray]) -> tuple[float, Texts]:
    start = perf_counter()
    texts = [read(page).txts for page in pages]
    return perf_counter() - start, texts


def _first_pass(machine: Machine, pages: Sequence[np.ndarray]) -> tuple[Reader, float, Texts]:
    """With the loading of the models."""
    start = perf_counter()
    read = open_reader(machine.gpu)
    texts = _timed(read, pages)[1]
    return read, perf_counter() - start, texts


def _counts(key: str) -> int:
    return sum(summary["stats"].get(key, 0) for summary in summaries()[-MODELS:])


def _settle(read: Reader, pages: Sequence[np.ndarray]) -> bool:
    """Builds need traffic: a shape is built once it repeats, and captured while a caller is inside Headrace."""
    deadline = perf_counter() + SETTLE_SECONDS
    while perf_counter() < deadline:
        before = _counts("cold_runs")
        _timed(read, pages)
        if _counts("cold_runs") == before and not _counts("building"):
            return True
    return False


def _rapidocr(machine: Machine, result: Result) -> None:
    pages = [draw_page(*page) for page in PAGES]
    ort.set_default_logger_severity(3)  # its warnings would be timed
    open_reader(machine.gpu)(draw_page(736, 736, 1, 1))  # so that neither side pays for imports and CUDA's libraries
    gc.collect()

    # Headrace goes first, so that whatever the driver caches about these shapes favours the peer.
    hr.install(**{} if machine.gpu else {"device": "cpu", "graphs": True})
    try:
        read, our_first, first_texts = _first_pass(machine, pages)
        start = perf_counter()
        if not _settle(read, pages):
            result.notes.append(f"some shapes were still cold after {SETTLE_SECONDS} s")
        settling = perf_counter() - start
        ours = [_timed(read, pages) for _ in range(WARM_PASSES)]
        result.details["models"] = models = summaries()[-MODELS:]
    finally:
        hr.uninstall()
    if not all(model["stats"].get("replays") for model in models):
        raise RuntimeError(f"a model was never replayed: {[model['explain'] for model in models]}")

    plain, their_first, expected = _first_pass(machine, pages)
    their_warm, _ = _timed(plain, pages)  # once, since every pass pays for each change of shape again
    result.details["seconds"] = {"Headrace": [our_first, *(s for s, _ in ours)], "ORT": [their_first, their_warm]}
    for texts in (first_texts, *(texts for _, texts in ours)):
        if texts != expected or not all(texts):
            raise WrongResultError(f"Headrace read {texts}, and ONNX Runtime {expected}")

    our_warm = float(np.median([seconds for seconds, _ in ours]))
    for name, mine, theirs, target in (("first pass", our_first, their_first, 1), ("warm", our_warm, their_warm, 5)):
        result.add(f"Headrace, {name}", mine, "s")
        result.add(f"ORT, {name}", theirs, "s")
        result.add(f"over ORT, {name}", theirs / mine, "x", least=target)
    result.add("traffic until all is built", settling, "s")
    result.add("builds", sum(model["stats"]["builds"] for model in models))
    for name, params in OTHER_PEERS.items() if machine.gpu else ():  # what a user could set instead of adding Headrace
        with result.attempt(name):
            other = open_reader(machine.gpu, **params)
            _timed(other, pages)
            result.add(f"{name}, warm", _timed(other, pages)[0], "s")


def _new_page(rng: np.random.Generator) -> Generator[tuple[int, np.ndarray], None, None]:
    seed, width, height, lines = rng.integers((0, 640, 480, 2), (2**62, 1281, 1401, 13)).tolist()
    yield seed, draw_page(width, height, lines, width // 150, seed)


def _new_pages(machine: Machine, result: Result) -> None:
    """Real traffic, against the quickest setting that a user could choose instead of adding Headrace."""
    ort.set_default_logger_severity(3)
    texts: dict[str, dict[int, tuple[str, ...]]] = {}

    def open_recorded(name: str, **params: Any) -> Callable[[tuple[int, np.ndarray]], None]:
        read, by_seed = open_reader(machine.gpu, **params), texts.setdefault(name, {})
        return lambda page: by_seed.update({page[0]: read(page[1]).txts})

    earlier: dict[str, int] = {}
    hr.install(**{} if machine.gpu else {"device": "cpu", "graphs": True})
    try:
        log = drive(
            open_recorded("Headrace"),
            _new_page,
            machine.traffic_seconds,
            LAST_PAGES,
            lambda: earlier.update({key: _counts(key) for key in ("replays", "requests")}),
        )
        result.details["models"] = summaries()[-MODELS:]
        replays, requests = (_counts(key) - before for key, before in earlier.items())
        builds = _counts("builds")
    finally:
        hr.uninstall()
    gc.collect()

    settings = {"ORT as RapidOCR sets it": {}, **(OTHER_PEERS if machine.gpu else {})}
    openers = {name: partial(open_recorded, name, **params) for name, params in settings.items()}
    peers = race(openers, _new_page, log, machine.traffic_seconds, lambda: 0)
    ours, theirs = texts["Headrace"], texts[next(iter(peers))]
    shared = ours.keys() & theirs.keys()
    if wrong := [(ours[seed], theirs[seed]) for seed in shared if ours[seed] != theirs[seed] or not ours[seed]]:
        result.errors.append(f"Headrace and ONNX Runtime read {len(wrong)} of {len(shared)} pages differently: {wrong}")

    result.notes.append(f"means, from {len(log.seconds):,} pages in {machine.traffic_seconds:g} s")
    result.add(f"Headrace, last {len(log.last)}", 1e3 * log.seconds[-LAST_PAGES:].mean(), "ms")
    report_peers(result, log, peers, target=5)
    result.add("Headrace, from the cold start", 1e3 * log.seconds.mean(), "ms")
    result.add("replays in the last third", 100 * replays / max(requests, 1), "%")
    result.add("builds", builds)
    result.add("pages with the same text", len(shared) - len(wrong))


def _opening(machine: Machine, result: Result) -> None:
    """What a session costs until its first answer. The first of each kind loads libraries, and is not counted."""
    device, feed = hr.Device(machine.device), next(sentences(1)(np.random.default_rng(0)))
    providers = ["CUDAExecutionProvider" if machine.gpu else "CPUExecutionProvider"]
    ours = partial(hr.InferenceSession, headrace={"graphs": True}, cache_dir=False)
    sessions = []
    for is_counted in (False, True):
        for name, open_session in (("ORT", ort.InferenceSession), ("Headrace", ours)):
            before, start = device.driver.memory()[0], perf_counter()
            sessions.append(session := open_session(minilm(), providers=providers))
            session.run(None, feed)
            if is_counted:
                result.add(f"{name}, until the first answer", perf_counter() - start, "s")
                result.add(f"{name}, device memory", (device.driver.memory()[0] - before) / MIB, "MiB")


ROWS = [
    Row("rapidocr, pages that never repeat", _new_pages),
    Row(f"rapidocr, {len(PAGES)} pages", _rapidocr),
    Row("opening MiniLM", _opening, needs_gpu=True),
]
