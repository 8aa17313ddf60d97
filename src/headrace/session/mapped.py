"""A lane's second graph, which reads and writes pinned memory, so that a request needs no upload and no download.

It has one request at a time, from its gathering until its results are collected. Any other takes the lane's first
graph, which is why pipelines, device tensors and callers' streams know nothing of this.
"""

import weakref
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from headrace.check.observer import Work
from headrace.check.spans import Span
from headrace.check.watch import watch
from headrace.device.batch import Batch
from headrace.device.memory import is_unused
from headrace.device.pool import Lease, Pools
from headrace.device.staging import clone
from headrace.device.stream import Stream
from headrace.device.tensor import Tensor
from headrace.session.compute import Compute
from headrace.session.futures import Results
from headrace.session.packing import Packing
from headrace.session.readout import Flight, Readout
from headrace.shapes.layout import ALIGNMENT, Layout, Place
from headrace.shapes.padding import corner
from headrace.shapes.specs import Array

_corner = lru_cache(1024)(corner)


class Mapped(Compute):
    def __init__(
        self, packing: Packing, outputs: Mapping[str, Place], pools: Pools, stream: Stream, working_memory: Span
    ) -> None:
        self._packing, self._places, self._traffic = packing, outputs, pools.traffic
        self._start = -(-packing.size // ALIGNMENT) * ALIGNMENT
        size = Layout([place.shape for place in outputs.values()], [place.dtype for place in outputs.values()]).size
        self.block: Lease = pools.pinned.take(self._start + size)
        written = Span(self.block.address + self._start, size)
        super().__init__(stream, [Span(self.block.address, packing.size)], [written, working_memory])
        view = self.block.view(self._start + size)
        self.outputs: dict[str, Array] = {
            name: np.ndarray(place.shape, place.dtype, view, self._start + place.offset)
            for name, place in outputs.items()
        }
        self._reader: Callable[[], Flight | None] = lambda: None

    def tensors(self) -> tuple[list[Tensor], dict[str, Tensor]]:
        """The inputs and outputs, for an engine to bind. A GPU reaches pinned memory at the host's address."""
        outputs = {
            name: Tensor(self.stream.device, self.block, place.shape, place.dtype, self._start + place.offset)
            for name, place in self._places.items()
        }
        return self._packing.tensors(self.block, self.stream), outputs

    def is_free(self) -> bool:
        return self._reader() is None and is_unused(self.block.uses, self.block.pool.device)

    def load(self, values: list[Any], batch: Batch | None = None) -> None:
        block, packing = self.block.address, self._packing
        packing.gather(values, block, packing.size, 0, batch or Batch(self.stream), self._traffic)

    def launch(self, stream: Stream) -> None:
        self.block.uses[stream] = None
        Compute.launch(self, stream)

    def add_to(self, batch: Batch) -> None:
        self.block.uses[batch.stream] = None
        Compute.add_to(self, batch)

    def depart(self, readout: Readout, batch: Batch, pools: Pools, blocks: bool = False) -> Flight:
        self.block.uses[batch.stream] = done = batch.submit(blocks)
        flight = _MappedFlight(readout, done, {}, [], [], pools)
        flight.views, flight.span, self._reader = self.outputs, self.writes[0], weakref.ref(flight)
        return flight


class _MappedFlight(Flight):
    __slots__ = ("__weakref__", "span", "views")
    span: Span
    views: dict[str, Array]

    def arrays(self) -> Results:
        if watch.observers:
            watch.touch(Work("reading of results", [self.span]))
        results = {}
        for name, place, shape in self._readout.on_host:
            view = self.views[name]
            results[name] = clone(view if shape == place.shape else view[_corner(shape)])
        return results
