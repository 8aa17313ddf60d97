"""Copies between ordinary memory and the GPU, each waited for, beside PyTorch and a bare pinned copy."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

import headrace as hr
from benchmarks.agreement import WrongResultError
from benchmarks.machine import Machine
from benchmarks.results import Result, Row
from headrace.tune.timing import interleave

Copies = Mapping[str, Callable[[int], object]]  # each takes the index of its source


def _sources(mebibytes: int) -> list[np.ndarray]:
    """Enough of them that a source has left the processor's cache before its next turn."""
    rng = np.random.default_rng(0)
    return [rng.random(mebibytes * 2**18, np.float32) for _ in range(max(2, 256 // mebibytes))]


def _require_equal(who: str, got: np.ndarray, want: np.ndarray) -> None:
    if not np.array_equal(got, want):
        raise WrongResultError(f"{who} changed the data")


def _race(result: Result, sources: list[np.ndarray], ours: Copies, others: Copies, peer: str) -> None:
    contenders = {**ours, **others}
    for copy in contenders.values():
        copy(0)
    samples = interleave(contenders, range(len(sources)), 0.3 * len(contenders), rounds=5)
    rates = {name: result.rate(name, seconds, sources[0].nbytes / 1e9, "GB/s") for name, seconds in samples.items()}
    for name in ours:
        # 30 GB/s will do where 60% of the pinned bandwidth is more than that.
        share = min(60, 100 * 30 / rates["pinned"])
        result.add(f"{name} of pinned", 100 * rates[name] / rates["pinned"], "%", least=share)
        if peer in rates:
            result.add(f"{name} over {peer}", rates[name] / rates[peer], "x", least=3)


def _upload(mebibytes: int, machine: Machine, result: Result) -> None:
    from benchmarks.bare_cuda import Stream

    sources, gpu = _sources(mebibytes), hr.Device(machine.device)
    stream = gpu.stream()

    def upload(index: int) -> hr.Tensor:
        tensor = gpu.upload(sources[index], stream=stream)
        stream.synchronize()
        return tensor

    for index in (0, 1):
        _require_equal("upload", upload(index).numpy(), sources[index])
    with Stream() as bare:
        pinned, address = bare.pinned(sources[0].nbytes), bare.device(sources[0].nbytes)
        others = {"pinned": lambda _: (bare.upload(address, pinned), bare.wait())}
        if machine.torch:
            import torch

            others["torch .cuda()"] = lambda index: torch.from_numpy(sources[index]).cuda()  # which waits
        _race(result, sources, {"upload": upload}, others, "torch .cuda()")


def _download(mebibytes: int, machine: Machine, result: Result) -> None:
    from benchmarks.bare_cuda import Stream

    sources, gpu = _sources(mebibytes), hr.Device(machine.device)
    stream = gpu.stream()
    tensors = [gpu.upload(source, stream=stream) for source in sources]
    targets = [np.ones_like(source) for source in sources]

    def into_array(index: int) -> np.ndarray:
        hr.copy(targets[index], tensors[index], stream=stream).synchronize()
        return targets[index]

    ours = {"numpy()": lambda index: tensors[index].numpy(), "into array": into_array}
    for name, download in ours.items():
        for index in (0, 1):
            _require_equal(name, download(index), sources[index])
    with Stream() as bare:
        pinned, address = bare.pinned(sources[0].nbytes), bare.device(sources[0].nbytes)
        others = {"pinned": lambda _: (bare.download(pinned, address), bare.wait())}
        if machine.torch:
            import torch

            theirs = [torch.from_numpy(source).cuda() for source in sources]
            others["torch .cpu()"] = lambda index: theirs[index].cpu()
            others["torch into array"] = lambda index: torch.from_numpy(targets[index]).copy_(theirs[index])
        _race(result, sources, ours, others, "torch .cpu()")


ROWS = [
    Row(f"{name}, {mebibytes} MiB", partial(measure, mebibytes), needs_gpu=True)
    for name, measure in (("upload", _upload), ("download", _download))
    for mebibytes in (16, 256)
]
