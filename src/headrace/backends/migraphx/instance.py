"""MIGraphX on one of our streams, with a program for each of its latest shapes."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import numpy as np

from headrace.backends.migraphx.model import Shapes, shapes_of
from headrace.backends.migraphx.program import Binding, Program
from headrace.backends.protocol import Instance
from headrace.device.device import copy
from headrace.device.graph import DriverGraph, Graph
from headrace.device.pool import Pool
from headrace.device.stream import Stream, no_capture
from headrace.device.tensor import Tensor
from headrace.shapes.specs import Array

MOST_PROGRAMS = 2
"""Each has its own copy of the weights. A lane needs one; the shared instance loads the others again."""


class MigraphxInstance:
    """The programs that one stream runs.

    Any thread may call `run`: the engine's own call shares an instance with the cold route.
    """

    def __init__(
        self, load: Callable[[Shapes], Program], stream: Stream, pool: Pool, obstacle: str | None = None
    ) -> None:
        self._load, self.stream, self._pool, self.obstacle = load, stream, pool, obstacle
        self.host_inputs = frozenset[str]()
        self._programs: dict[Shapes, Program] = {}
        self._lock = threading.Lock()

    def run(self, inputs: Mapping[str, Tensor | Array], outputs: Sequence[str]) -> list[Tensor]:
        stream, device, tensors = self.stream, self.stream.device, cast(Mapping[str, Tensor], inputs)
        shapes = shapes_of(tensors)
        known = self._programs.get(shapes) or self._load(shapes)  # other shapes run meanwhile
        with self._lock:
            program = self._keep(shapes, known)
            block = self._pool.take(program.layout.size, stream)
            results = [Tensor(device, block, p.shape, p.dtype, p.offset) for p in program.layout.places]
            device.driver.execute(Binding(program, tensors, results, stream, self._pool).run, stream.handle)
        by_name = dict(zip(program.names, results, strict=True))
        return [by_name[name] for name in outputs]

    def _keep(self, shapes: Shapes, program: Program) -> Program:
        self._programs[shapes] = program = self._programs.pop(shapes, program)
        if len(self._programs) > MOST_PROGRAMS:
            self.stream.synchronize()
            with no_capture:  # freeing waits for the whole device
                del self._programs[next(iter(self._programs))]
        return program

    def bind(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> Callable[[], None]:
        shapes, stream = shapes_of(inputs), self.stream
        program = self._keep(shapes, self._programs.get(shapes) or self._load(shapes))
        binding = Binding(program, inputs, [outputs[name] for name in program.names], stream, self._pool)
        return lambda: stream.device.driver.enqueue(binding.run, stream.handle)

    def capture(self, run: Callable[[], None]) -> Graph:
        return DriverGraph(run, self.stream)

    def graph_bytes(self) -> None:
        """The C API does not tell what a program holds."""

    def close(self) -> None:
        """An error's traceback may keep this object, but must not keep its programs."""
        if self._lock.acquire(blocking=False):  # a run under way may be waiting for the caller's `no_capture`
            try:
                self.stream.synchronize()
                self._programs.clear()
            finally:
                self._lock.release()


def upload(array: Array, pool: Pool, stream: Stream) -> Tensor:
    tensor = Tensor(stream.device, pool.take(array.nbytes, stream), array.shape, array.dtype)
    copy(tensor, array, stream=stream)
    return tensor


def run_from_host(instance: Instance, pool: Pool, feed: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
    stream = instance.stream
    inputs = {name: upload(np.asarray(array), pool, stream) for name, array in feed.items()}
    return [stream.device.download(tensor, stream) for tensor in instance.run(inputs, outputs)]
