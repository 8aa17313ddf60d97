"""Unmodified libraries from end to end under `hr.install()`, against the quickest of their own settings."""

import gc
import json
import subprocess
import sys
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnxruntime as ort

import headrace as hr
from benchmarks import clients, workloads
from benchmarks.machine import Machine
from benchmarks.race import Episode, Log, Peer, drive, race, report_peers
from benchmarks.results import Figure, Result, Row
from headrace.dropin import summaries

ROOT = Path(__file__).parents[2]
ON_CPU, ON_GPU = "its own, on the CPU", "its own, on the GPU"
CUDA = {"provider": "CUDAExecutionProvider"}
OPTIMUM = {ON_GPU: CUDA, "the same without binding": CUDA | {"use_io_binding": False}}
OPTIMUM[ON_CPU] = {"provider": "CPUExecutionProvider"}
COMPARED = 4


def _is_close(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return ours.shape == theirs.shape and bool(np.abs(ours - theirs).max() <= 0.02 * max(1, np.abs(theirs).max()))


def _sounds_alike(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return ours.shape == theirs.shape and bool(np.linalg.norm(ours - theirs) <= 0.1 * np.linalg.norm(theirs))


@dataclass(frozen=True)
class Library:
    """A client, its requests, and its own settings, of which the first gives the reference."""

    open: Callable[..., clients.Call]
    model: Callable[[], Path]
    draw: Callable[[np.random.Generator], Any]
    peers: Mapping[str, Mapping[str, Any]]
    on_gpu: Mapping[str, Any] = field(default_factory=dict)
    """What its user must say to have the GPU. With Headrace it is given nothing else."""
    device: str | None = None
    """For `install`, where the library has no way to ask for the GPU."""
    last: int = 100
    needs_exporter: bool = False
    agrees: Callable[[np.ndarray, np.ndarray], bool] = _is_close
    may_tip: bool = False
    """Whether rounding can tip a choice of token or duration, and so change the rest of a result."""
    repeatable: Callable[[Any], Any] = lambda request: request


def _exported(name: str, file: str = "model.onnx") -> Path:
    if not (path := ROOT / "build" / name / file).is_file():
        raise FileNotFoundError(f"{name} has not been exported: make {path.relative_to(ROOT)}")
    return path.parent


def _generation(open_model: Callable[..., clients.Call], *exported: str) -> Library:
    def prompt(rng: np.random.Generator) -> np.ndarray:
        return rng.integers(100, 30_000, (1, clients.length(rng, 40)))

    checks = {"last": 8, "needs_exporter": True, "agrees": np.array_equal, "may_tip": True}
    return Library(open_model, partial(_exported, *exported), prompt, OPTIMUM, CUDA, **checks)


def _sentences(count: int) -> Callable[[np.random.Generator], list[str]]:
    return lambda rng: [clients.sentence(rng) for _ in range(count)]


def _pairs(rng: np.random.Generator) -> list[tuple[str, str]]:
    query = clients.sentence(rng, 6)
    return [(query, clients.sentence(rng)) for _ in range(8)]


def _audio(streams: int) -> Callable[[np.random.Generator], np.ndarray]:
    return lambda rng: rng.random((streams, 16_384), np.float32) / 2 - 0.25


_ENCODER = partial(Library, clients.sentence_transformer, clients.minilm_folder, peers=OPTIMUM, needs_exporter=True)
_FASTEMBED = partial(Library, clients.fastembed, clients.minilm_folder, peers={ON_GPU: {}, ON_CPU: {"cuda": False}})
_SILERO = partial(Library, clients.silero, workloads.silero, peers={ON_CPU: {}}, device="cuda:0", last=20)
LIBRARIES = {
    "optimum, distilgpt2": _generation(clients.causal, "distilgpt2"),
    "optimum, t5-small": _generation(clients.seq2seq, "t5-small", "encoder_model.onnx"),
    "sentence-transformers, one sentence": _ENCODER(_sentences(1)),
    "sentence-transformers, 32 sentences": _ENCODER(_sentences(32)),
    "CrossEncoder, 8 pairs": Library(
        clients.cross_encoder, partial(_exported, "ms-marco-MiniLM-L6-v2"), _pairs, OPTIMUM, needs_exporter=True
    ),
    "fastembed, one sentence": _FASTEMBED(_sentences(1)),
    "fastembed, 32 sentences": _FASTEMBED(_sentences(32)),
    "piper-tts, one sentence": Library(
        clients.piper,
        clients.piper_voice,
        lambda rng: (clients.sentence(rng, 7), False),
        {ON_CPU: {}, ON_GPU: {"use_cuda": True}},
        {"use_cuda": True},
        last=20,
        agrees=_sounds_alike,
        may_tip=True,
        repeatable=lambda request: (request[0], True),
    ),
    "silero-vad, a second of one stream": _SILERO(_audio(1)),
    "silero-vad, a second of 64 streams": _SILERO(_audio(64)),
}


def _measure(name: str, machine: Machine, result: Result) -> None:
    library = LIBRARIES[name]
    if library.needs_exporter and find_spec("optimum") is None:
        return _measure_apart(name, machine, result)
    ort.set_default_logger_severity(3)  # its warnings would be timed
    open_client = partial(library.open, library.model())
    settings = library.peers if machine.gpu else {ON_CPU: library.peers[ON_CPU]}
    checked = [library.repeatable(library.draw(np.random.default_rng(seed))) for seed in range(1, 1 + COMPARED)]

    def episode(rng: np.random.Generator) -> Generator[Any, Any, None]:
        yield library.draw(rng)

    def counts() -> np.ndarray:
        stats = [summary["stats"] for summary in summaries()[first:]]
        return np.array([sum(each.get(key, 0) for each in stats) for key in ("replays", "requests", "passed_on")])

    first, earlier = len(summaries()), []
    hr.install(**{"device": library.device} if machine.gpu else {"device": "cpu", "graphs": True})
    try:
        call = open_client(**library.on_gpu if machine.gpu else {})
        log = drive(call, episode, machine.traffic_seconds, library.last, lambda: earlier.append(counts()))
        replays, requests, passed_on = counts() - earlier[0]
        ours, result.details["models"] = list(map(call, checked)), summaries()[first:]
    finally:
        hr.uninstall()
    del call
    gc.collect()

    opened = {setting: open_client(**keywords) for setting, keywords in settings.items()}
    theirs, peers = _race(opened, checked, episode, log, machine, result)
    agreeing = sum(map(library.agrees, ours, theirs))
    if agreeing < (COMPARED // 2 if library.may_tip else COMPARED):
        result.errors.append(f"only {agreeing} of {COMPARED} results agree with the library's own")
    result.notes.append(f"means, from {len(log.seconds):,} calls in {machine.traffic_seconds:g} s")
    result.add(f"Headrace, last {len(log.last)}", 1e3 * log.seconds[-library.last :].mean(), "ms")
    report_peers(result, log, peers, target=2)
    result.add("Headrace, from the cold start", 1e3 * log.seconds.mean(), "ms")
    result.add("replays in the last third", 100 * replays / max(1, requests + passed_on), "%", least=90)
    result.add(f"results that agree, of {COMPARED}", agreeing)


def _race(
    opened: dict[str, clients.Call], checked: list[Any], episode: Episode, log: Log, machine: Machine, result: Result
) -> tuple[list[np.ndarray], dict[str, Peer]]:
    """The first setting's results, and the timings of all. A setting that fails by itself is named and left out."""
    called = []

    def call(setting: str, request: Any) -> np.ndarray:
        called.append(setting)
        return opened[setting](request)

    while True:
        try:
            expected = [call(next(iter(opened)), request) for request in checked]
            openers = {setting: partial(partial, call, setting) for setting in opened}
            return expected, race(openers, episode, log, machine.traffic_seconds, lambda: 0)
        except RuntimeError as error:
            result.notes.append(f"{called[-1]} failed without Headrace: {error!s:.200}")
            del opened[called[-1]]
            if not opened:
                raise


def _measure_apart(name: str, machine: Machine, result: Result) -> None:
    if not clients.EXPORTER.is_dir():
        raise FileNotFoundError(f"optimum is not installed: make {Path(sys.prefix).name}/exporter/ready")
    with TemporaryDirectory() as folder:
        flags = ["--only", name, "--device", machine.device, "--seconds", str(machine.traffic_seconds)]
        command = [sys.executable, "-m", "benchmarks", "dropin", *flags, "--json", path := Path(folder, "row.json")]
        subprocess.run(command, cwd=ROOT, env=clients.with_exporter(), stdout=subprocess.DEVNULL, check=False)
        (row,) = json.loads(path.read_text())["rows"]
    result.figures = [Figure(**figure) for figure in row["figures"]]
    result.notes, result.errors, result.details = row["notes"], row["errors"], row["details"]


ROWS = [Row(name, partial(_measure, name)) for name in LIBRARIES]
