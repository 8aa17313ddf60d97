"""An unmodified client from end to end: RapidOCR reads pages, on its own and under `hr.install()`."""

import gc
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np
import onnxruntime as ort

import headrace as hr
from benchmarks.agreement import WrongResultError
from benchmarks.machine import Machine
from benchmarks.results import Result, Row
from headrace.dropin import summaries

# Width, height, lines, most words on a line. They are few because each costs the peer seconds on every pass.
PAGES = ((850, 1100, 6, 7), (600, 900, 3, 2), (1280, 720, 5, 8), (1000, 1400, 12, 6), (640, 480, 2, 4))
WORDS = "water wheel river stone bridge channel power station morning harvest invoice number total garden market letter"
WARM_PASSES = 3
SETTLE_SECONDS = 90
MODELS = 3  # detector, classifier, recognizer
OTHER_PEERS = {
    "ORT, cuDNN search DEFAULT": {"EngineConfig.onnxruntime.cuda_ep_cfg.cudnn_conv_algo_search": "DEFAULT"},
    "ORT on the CPU": {"EngineConfig.onnxruntime.use_cuda": False},
}

Reader = Callable[[np.ndarray], Any]
Texts = list[tuple[str, ...]]


def draw_page(width: int, height: int, lines: int, most_words: int) -> np.ndarray:
    from PIL import Image, ImageDraw, ImageFont

    rng, page = np.random.default_rng(width + height), Image.new("RGB", (width, height), "white")
    for line in range(lines):
        words = rng.choice(WORDS.split(), rng.integers((most_words + 1) // 2, most_words + 1))
        font = ImageFont.load_default(int(rng.integers(24, 33)))
        ImageDraw.Draw(page).text((40, height * (line + 1) // (lines + 2)), " ".join(words), "black", font)
    return np.asarray(page)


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


ROWS = [Row(f"rapidocr, {len(PAGES)} pages", _rapidocr)]
