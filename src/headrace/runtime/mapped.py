"""A program's second graph, which reads and writes pinned memory, so that a request needs no upload and no download.

It has one request at a time, from its gathering until its results are collected. Any other takes the program's first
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
from headrace.device.memory import Memory, is_unused
from headrace.device.pool import Lease, Pools
from headrace.device.staging import clone
from headrace.runtime.lane import Lane
from headrace.runtime.outputs import OnDevice
from headrace.runtime.pending import Results
from headrace.runtime.placement import Placement
from headrace.runtime.program import Replay
from headrace.runtime.request import Request
from headrace.runtime.steps import Launch
from headrace.shapes.layout import Place
from headrace.shapes.padding import corner
from headrace.shapes.specs import Array

_corner = lru_cache(1024)(corner)


class Mapped(Replay):
    """A replay whose one step works on a pinned block. A GPU reaches that at the host's address."""

    def __init__(self, lane: Lane, block: Lease, launch: Launch, outputs: int, places: Mapping[str, Place]) -> None:
        super().__init__([lane], block.address, [launch], outputs)
        self._block, self._written = block, launch.writes[0]
        view = block.view(block.block.size)
        self.views: dict[str, Array] = {
            name: np.ndarray(place.shape, place.dtype, view, outputs - block.address + place.offset)
            for name, place in places.items()
        }
        self._reader: Callable[[], OnDevice | None] = lambda: None

    def is_free(self) -> bool:
        return self._reader() is None and is_unused(self._block.uses, self._block.pool.device)

    def _load(
        self, values: list[Any], request: Request, placement: Placement, batch: Batch, pools: Pools
    ) -> list[Memory]:
        placement.packing.gather(values, self.inputs, placement.packing.size, 0, batch, pools.traffic)
        self._block.uses[batch.stream] = None
        return []

    def _unload(
        self, request: Request, placement: Placement, held: list[Memory], batch: Batch, pools: Pools, waits: bool
    ) -> OnDevice:
        readout = placement[request.want]
        self._block.uses[batch.stream] = done = batch.submit(waits)
        pending = _InPlace(readout, done, {}, [], [], pools)
        pending.views, pending.span, self._reader = self.views, self._written, weakref.ref(pending)
        return pending


class _InPlace(OnDevice):
    """A request whose results are read where the graph wrote them."""

    span: Span
    views: dict[str, Array]

    def arrays(self) -> Results:
        if watch.observers:
            watch.touch(Work("reading of results", [self.span]))
        results = {}
        for name, place, shape in self.readout.on_host:
            view = self.views[name]
            results[name] = clone(view if shape == place.shape else view[_corner(shape)])
        return results
