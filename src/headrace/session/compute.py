"""One run of the engine between fixed buffers."""

from collections.abc import Callable, Sequence

from headrace.check.observer import Work
from headrace.check.spans import Span
from headrace.check.watch import watch
from headrace.device import declare
from headrace.device.batch import Batch
from headrace.device.graph import Graph
from headrace.device.native_batch import NativeBatch, open_batch
from headrace.device.stream import Stream


class Compute:
    def __init__(self, stream: Stream, reads: Sequence[Span] = (), writes: Sequence[Span] = ()) -> None:
        """`stream` is the engine instance's. The spans are for the checker."""
        self.stream, self.reads, self.writes = stream, reads, writes
        self.binding: Callable[[], None] | None = None
        self.graph: Graph | None = None

    def batch(self, stream: Stream) -> Batch:
        """For a request that launches this. The engine's own call cannot be held back, as a graph's launch can."""
        return Batch(stream) if self.graph is None else open_batch(stream)

    def add_to(self, batch: Batch) -> None:
        if isinstance(batch, NativeBatch):
            assert self.graph is not None
            batch.launch(self.graph)
        else:
            self.launch(batch.stream)

    def launch(self, stream: Stream) -> None:
        """The graph, or until there is one the engine's call."""
        if watch.observers:
            work = Work("engine run" if self.graph is None else "replay", self.reads, self.writes)
            with declare.on_stream(stream, work):
                self._call_engine(stream) if self.graph is None else self.graph.launch(stream)
        elif self.graph is not None:
            self.graph.launch(stream)
        else:
            self._call_engine(stream)

    def _call_engine(self, stream: Stream) -> None:
        assert self.binding is not None and stream is self.stream
        self.binding()

    def unbind(self) -> None:
        """Its last launch must be done."""
        graph, self.graph = self.graph, None
        if graph is not None:
            graph.close()
        self.binding = None
