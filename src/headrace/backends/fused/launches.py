"""A compiled graph as plain data: its kernels, and the launches and PyTorch operators of one run, in order.

Inductor's own artefacts are pickles and Python source, which take seconds to load and hold the GIL meanwhile. A
bucket's shapes are fixed, so every run makes the same calls, and a list of them loads at once.

Every tensor is a view of a numbered buffer. The graph's arguments come first, and each other buffer is either an
operator's result or scratch that is allocated when it is first used.
"""

import base64
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from headrace.backends.fused import binaries
from headrace.backends.lowered import products
from headrace.errors import EngineError

_ALIGNMENT = 16
"""Inductor's kernels assume it of each buffer that had it when they were compiled."""
_NAMED = torch.dtype | torch.layout | torch.memory_format
_OURS: dict[str, Callable[..., Any]] = {
    "mm.out": products.matmul,
    "bmm.out": products.matmul,
    "addmm.out": products.addmm,
    "convolution.default": partial(products.convolve, cudnn=True),
}
"""PyTorch's own would follow the program's global settings."""


def layout(tensor: Any) -> list[Any]:
    """The stride of an axis of size one means nothing, and operators differ on it."""
    strides = [stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return [str(tensor.dtype), list(tensor.shape), strides if tensor.numel() else [], tensor.data_ptr() % _ALIGNMENT]


def encode(value: Any, place: Callable[[Any], tuple[int, int]]) -> Any:
    """An argument as JSON. `place` gives a tensor's buffer, and its offset there in bytes."""
    if isinstance(value, torch.Tensor):
        buffer, offset = place(value)
        view = {"dtype": _name(value.dtype), "shape": list(value.shape), "strides": list(value.stride())}
        return {"buffer": buffer, "offset": offset, **view}
    if isinstance(value, list | tuple):
        return [encode(each, place) for each in value]
    if isinstance(value, torch.device):
        return {"is_host": value.type == "cpu"}
    if isinstance(value, float):  # JSON has no infinity
        return {"float": value.hex()}
    return {"torch": _name(value)} if isinstance(value, _NAMED) else value


def _name(value: object) -> str:
    return str(value).removeprefix("torch.")


def pack(code: bytes) -> str:
    return base64.b64encode(zlib.compress(code)).decode()


class Launches:
    """A recording, with its kernels loaded."""

    def __init__(self, record: Mapping[str, Any], where: Any) -> None:
        self._record, self._where = record, where
        self._kernels = [
            binaries.load(zlib.decompress(base64.b64decode(kernel["code"])), kernel["name"], kernel["shared"], where)
            for kernel in record["kernels"]
        ]
        last = {buffer: index for index, step in enumerate(record["steps"]) for buffer in _buffers_in(step)}
        for buffer in _buffers_in(record["outputs"]):
            last.pop(buffer, None)
        self._ending: list[list[int]] = [[] for _ in record["steps"]]
        for buffer, index in last.items():
            self._ending[index].append(buffer)

    def __call__(self, arguments: Sequence[Any], targets: Sequence[Any] = ()) -> list[Any]:
        """An output that has a buffer to itself is written straight into its target."""
        record = self._record
        if list(map(layout, arguments)) != record["arguments"]:
            raise EngineError("the compiled code is for other tensors")
        buffers = _Buffers(record["sizes"], arguments, self._where)
        for output, target in zip(record["outputs"], targets, strict=False):
            buffers.offer(output["buffer"], target, output)
        for step, ending in zip(record["steps"], self._ending, strict=True):
            if "kernel" in step:
                self._kernels[step["kernel"]](step, [buffers.address(each) for each in step["arguments"]])
            else:
                self._operator(step, buffers)
            for buffer in ending:
                del buffers.held[buffer]
        return [buffers.decode(output) for output in record["outputs"]]

    def _operator(self, step: Mapping[str, Any], buffers: "_Buffers") -> None:
        name, overload = step["operator"].split(".")
        call = _OURS.get(step["operator"]) or getattr(getattr(torch.ops.aten, name), overload)
        results = call(*buffers.decode(step["arguments"]), **{k: buffers.decode(v) for k, v in step["named"].items()})
        results = results if isinstance(results, list | tuple) else [results]
        for made in step["results"]:
            if layout(result := results[made["index"]]) != made["layout"]:
                raise EngineError(f"{name} laid out its result in another way than when it was compiled")
            buffers.held[made["buffer"]] = result


class _Buffers:
    """The memory of one run."""

    def __init__(self, sizes: Sequence[int | None], arguments: Sequence[Any], where: Any) -> None:
        """Only scratch has a size."""
        self._sizes, self._where, self.held = sizes, where, dict(enumerate(arguments))

    def offer(self, buffer: int, target: Any, view: Mapping[str, Any]) -> None:
        is_whole = self._sizes[buffer] == target.nbytes and view["strides"] == list(target.stride())
        if is_whole and not target.data_ptr() % _ALIGNMENT:
            self.held.setdefault(buffer, target)

    def _base(self, buffer: int) -> Any:
        if (base := self.held.get(buffer)) is None:
            base = self.held[buffer] = torch.empty(self._sizes[buffer], dtype=torch.uint8, device=self._where)
        return base

    def address(self, value: Any) -> Any:
        if isinstance(value, dict) and "buffer" in value:
            return self._base(value["buffer"]).data_ptr() + value["offset"]
        return self.decode(value)

    def decode(self, value: Any) -> Any:
        match value:
            case {"buffer": buffer, "offset": offset, "dtype": name, "shape": shape, "strides": strides}:
                base, dtype = self._base(buffer), getattr(torch, name)
                start = (base.storage_offset() * base.itemsize + offset) // dtype.itemsize
                return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), start, shape, strides)
            case {"float": text}:
                return float.fromhex(text)
            case {"torch": name}:
                return getattr(torch, name)
            case {"is_host": is_host}:
                return torch.device("cpu") if is_host else self._where
            case list():
                return [self.decode(each) for each in value]
        return value


def _buffers_in(value: Any) -> Iterator[int]:
    if isinstance(value, dict) and "buffer" in value:
        yield value["buffer"]
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _buffers_in(each)
