"""An ONNX graph on PyTorch's kernels, on one of our streams."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from headrace.backends.lowered import products
from headrace.backends.lowered.capture import PooledGraph
from headrace.backends.torch.graph import keep_workspaces, recording_stream
from headrace.device.graph import DriverGraph, Graph
from headrace.device.stream import Stream
from headrace.device.tensor import Tensor
from headrace.errors import CaptureError
from headrace.models.torch.tensors import CPU, lend, running_on, view
from headrace.shapes.specs import Array


class Forward(Protocol):
    """A graph as a function of PyTorch's tensors."""

    @property
    def host_inputs(self) -> frozenset[str]: ...

    @property
    def obstacle(self) -> str | None: ...

    def __call__(self, inputs: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]: ...


class Target(NamedTuple):
    """Where PyTorch computes, and how precisely."""

    where: Any
    uses_tf32: bool

    @contextmanager
    def on(self, stream: Stream) -> Iterator[None]:
        token = products.uses_tf32.set(self.uses_tf32)
        try:
            with running_on(self.where, stream):
                yield
        finally:
            products.uses_tf32.reset(token)


class LoweredInstance:
    """It runs a lowered graph eagerly, or between fixed buffers for a capture."""

    def __init__(self, forward: Forward, stream: Stream, target: Target) -> None:
        self.stream, self._forward, self._target, self._where = stream, forward, target, target.where
        self.host_inputs = forward.host_inputs
        self.obstacle = f"the value of {min(self.host_inputs)!r} is needed on the host" if self.host_inputs else None
        self._needs_workspaces = False

    def _viewed(self, tensors: Mapping[str, Tensor | Array]) -> dict[str, Any]:
        return {name: t if isinstance(t, np.ndarray) else view(t, self._where) for name, t in tensors.items()}

    def run(self, inputs: Mapping[str, Tensor | Array], outputs: Sequence[str]) -> list[Tensor]:
        device = self.stream.device

        def run() -> list[Tensor]:
            with self._target.on(self.stream):
                return [lend(result, device, self._where) for result in self._forward(self._viewed(inputs), outputs)]

        return device.driver.execute(run, self.stream.handle)

    def bind(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> Callable[[], None]:
        if (obstacle := self._forward.obstacle) is not None:
            raise CaptureError(obstacle)
        with self._target.on(self.stream):
            sources, targets = self._viewed(inputs), self._viewed(outputs)

        def run() -> None:
            with self._target.on(self.stream):
                products.used_pytorchs.set(False)
                self._write(sources, targets)
                self._needs_workspaces = products.used_pytorchs.get()

        return lambda: self.stream.device.driver.enqueue(run, self.stream.handle)

    def _write(self, sources: Mapping[str, Any], targets: Mapping[str, Any]) -> None:
        copy_into(list(targets.values()), self._forward(sources, list(targets)))

    def capture(self, run: Callable[[], None]) -> Graph:
        if self._where == CPU:
            return DriverGraph(run, self.stream)
        eager, self.stream = self.stream, recording_stream(self.stream)
        try:
            if self._needs_workspaces:  # They take tens of megabytes, which most float32 models can do without.
                with self._target.on(self.stream):
                    keep_workspaces(self._where)
            with torch.cuda.device(self._where):
                return PooledGraph(run, self.stream, self._where)
        finally:
            self.stream = eager

    def graph_bytes(self) -> int:
        """All of it is in its graphs' pool."""
        return 0


def copy_into(targets: Sequence[Any], results: Sequence[Any]) -> None:
    for target, result in zip(targets, results, strict=True):
        if result.data_ptr() != target.data_ptr():
            target.copy_(result)
