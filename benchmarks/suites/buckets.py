"""What a bucket costs in device memory, and what a request without one costs in Python calls."""

import sys
from collections import Counter
from functools import partial
from itertools import product
from pathlib import Path
from types import FrameType
from typing import Any

import headrace as hr
from benchmarks.agreement import TF32, Runner, compare, rounding
from benchmarks.footprint import MIB, baseline
from benchmarks.machine import Machine
from benchmarks.ort_peers import ort_run
from benchmarks.results import Result, Row
from benchmarks.workloads import Feed, adder, encoder

MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
ONE_ROW = [(1, length) for length in range(16, 129, 16)]
GRID = list(product(range(4, 33, 4), range(16, 129, 16)))


def _grow(machine: Machine, result: Result, model: Any, plain: Runner, feeds: list[Feed], **keywords: Any) -> float:
    """Build a bucket for each feed, and return the MiB that the session then holds, by the driver's count."""
    device, expected = hr.Device(machine.device), [plain(feed) for feed in feeds]
    before = baseline(device)
    with hr.Session(model, device, buckets=None, graphs="warmup", **keywords) as session:
        session.warmup(feeds[0])
        first = device.driver.memory()[0]
        session.warmup(*feeds[1:])
        after, replays = device.driver.memory()[0], session.stats()["replays"]
        for feed, outputs in zip(feeds, expected, strict=True):
            compare("Headrace", session.run(feed), outputs, TF32)
        result.describe(session)
        if (replays := session.stats()["replays"] - replays) < len(feeds):
            raise RuntimeError(f"only {replays} of {len(feeds)} buckets replay: {session.explain()}")
    result.add("with one bucket", (first - before) / MIB, "MiB")
    result.add(f"one more, the mean of {len(feeds) - 1}", (after - first) / MIB / (len(feeds) - 1), "MiB")
    return (after - before) / MIB


def _on_onnx_runtime(machine: Machine, result: Result) -> None:
    workload = encoder()
    feeds = [workload.feed(*size) for size in ONE_ROW]
    _grow(machine, result, workload.model, ort_run(workload.model, machine.device), feeds, engine="onnxruntime")


def _on_pytorch(sizes: list[tuple[int, int]], most_mib: int | None, machine: Machine, result: Result) -> None:
    import torch
    from transformers import BertConfig, BertModel

    torch.manual_seed(0)
    module = BertModel(BertConfig(**MINILM)).eval().to(machine.device)

    def plain(feed: Feed) -> list[Any]:
        with torch.inference_mode():
            outputs = module(**{name: torch.from_numpy(array).to(machine.device) for name, array in feed.items()})
        arrays = [tensor.cpu().numpy() for tensor in outputs.values()]
        del outputs
        torch.cuda.empty_cache()  # or the session would be given this memory, uncounted
        return arrays

    feeds = [encoder().feed(*size) for size in sizes]
    weights = sum(weight.nbytes for weight in module.parameters()) / MIB
    held = _grow(machine, result, module, plain, feeds, example=feeds[0])
    result.add(f"{len(sizes)} buckets, with the weights", held + weights, "MiB", most=most_mib)


def _cold_request(machine: Machine, result: Result) -> None:
    """The calls on the caller's thread, for a new shape in a session that has served others."""
    workload, package, calls = adder(2), Path(hr.__file__).parent, Counter[str]()

    def count(frame: FrameType, event: str, _: object) -> None:
        if event == "call":
            calls[frame.f_code.co_filename] += 1

    with hr.Session(workload.model, machine.device, graphs=True, cold="device", buckets=None) as session:
        for columns in (3, 5):
            session.run(workload.feed(2, columns))
        feed, before, profiler = workload.feed(2, 7), session.stats()["cold_runs"], sys.getprofile()
        sys.setprofile(count)
        try:
            outputs = session.run(feed)
        finally:
            sys.setprofile(profiler)
        if session.stats()["cold_runs"] != before + 1:
            raise RuntimeError(f"the request was not cold: {session.explain()}")
    compare("Headrace", outputs, ort_run(workload.model, "cpu")(feed), rounding(machine.device))
    ours = {str(Path(file).relative_to(package)): n for file, n in calls.items() if package in Path(file).parents}
    result.add("Python calls", sum(ours.values()))
    result.add("files", len(ours))
    result.details["calls"] = ours


ROWS = [
    Row("buckets of the encoder on ONNX Runtime", _on_onnx_runtime, needs_gpu=True),
    Row("buckets of an encoder on PyTorch, 8", partial(_on_pytorch, ONE_ROW, None), needs_gpu=True),
    Row("buckets of an encoder on PyTorch, 64", partial(_on_pytorch, GRID, 1024), needs_gpu=True),
    Row("one cold request", _cold_request),
]
