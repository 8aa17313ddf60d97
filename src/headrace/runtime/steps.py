"""What a program does between its upload and its download."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Protocol

from headrace.check.observer import Work
from headrace.check.spans import Span
from headrace.check.watch import watch
from headrace.device import declare
from headrace.device.batch import Batch
from headrace.device.graph import Graph
from headrace.device.native_batch import NativeBatch
from headrace.device.stream import Stream
from headrace.runtime.inputs import put
from headrace.runtime.outputs import Output
from headrace.shapes.layout import Place
from headrace.shapes.padding import Fill, corner_copies, repeat_copies


class Step(Protocol):
    """Work between fixed addresses."""

    def add_to(self, batch: Batch) -> None: ...


class Launch:
    """One run of the engine between fixed buffers: its call, until that has been recorded as a graph."""

    def __init__(self, call: Callable[[], None], reads: Sequence[Span], writes: Sequence[Span]) -> None:
        """The spans are for the checker. The call works only on the stream of the engine's instance."""
        self.call: Callable[[], None] | None = call
        self.graph: Graph | None = None
        self.reads, self.writes = reads, writes

    def add_to(self, batch: Batch) -> None:
        if type(batch) is NativeBatch:
            assert self.graph is not None
            batch.launch(self.graph)
        elif watch.observers:
            work = Work("engine run" if self.graph is None else "replay", self.reads, self.writes)
            with declare.on_stream(batch.stream, work):
                self._launch(batch.stream)
        else:
            self._launch(batch.stream)

    def _launch(self, stream: Stream) -> None:
        if self.graph is not None:
            self.graph.launch(stream)
        else:
            assert self.call is not None
            self.call()

    def close(self) -> None:
        """Its last launch must be done."""
        graph, self.graph = self.graph, None
        if graph is not None:
            graph.close()
        self.call = None


class Copy:
    """One program's output into another's input, without the first's padding and with the second's."""

    def __init__(self, output: Output, outputs: int, place: Place, inputs: int, fill: Fill) -> None:
        """`outputs` and `inputs` are the addresses of the two blocks."""
        shape, itemsize = output.shape, place.dtype.itemsize
        self._source, self._target = outputs + output.place.offset, inputs + place.offset
        self._constant = fill.constant
        self._constants = prod(place.shape) if any(shape[axis] != place.shape[axis] for axis in fill.axes) else 0
        self._copies = list(corner_copies(shape, place.shape, output.place.shape, itemsize))
        self._repeats = list(repeat_copies(shape, place.shape, itemsize, fill.axes))

    def add_to(self, batch: Batch) -> None:
        if self._constants:
            batch.fill(self._target, self._constant, self._constants)
        put(self._copies, self._target, self._source, batch)
        if self._repeats:
            put(self._repeats, self._target, self._target, batch)
