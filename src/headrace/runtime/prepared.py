"""A small request's driver calls, listed once and submitted again for each request of its shape.

Listing them, and taking blocks from the pools, costs the host about as long as a small model's graph takes the GPU.
This serves only the commonest case: a caller who waits, host arrays, small results and an idle lane.
"""

from typing import Any

import numpy as np

from headrace.check.watch import watch
from headrace.device.batch import Batch
from headrace.device.native_batch import NativeBatch, open_batch
from headrace.device.pool import Lease, Pools, pinned_lease
from headrace.device.staging import clone
from headrace.runtime.inputs import put
from headrace.runtime.pending import Pending, Results
from headrace.runtime.placement import Placement
from headrace.runtime.program import GraphProgram, Program
from headrace.runtime.request import Want
from headrace.runtime.stopwatch import Timings


class _Finished(Pending):
    """A request whose results are on the host already."""

    results: Results

    def finish(self) -> Results:
        return self.results


class Prepared:
    """One program's replay for one placement and choice of outputs, staged through its arena's pinned block."""

    def __init__(
        self, program: GraphProgram, block: Lease, placement: Placement, want: Want, pools: Pools, timings: Timings
    ) -> None:
        self._program, self._pools, self._timings, self._sizes = program, pools, timings, placement.sizes
        self._packing, (self._parcel,) = placement.packing, placement[want].parcels
        self._address, self._uses, self._start = (
            block.address,
            block.uses,
            program.replay.outputs - program.replay.inputs,
        )
        self._views = [
            (name, np.ndarray(shape, dtype, block.block.view, self._start + offset))
            for name, shape, dtype, offset in self._parcel.items
        ]
        self._values: list[Any] = []
        self._listed: Batch | None = None

    def _list(self) -> Batch:
        replay, packing, batch = self._program.replay, self._packing, open_batch(self._program.lane.stream)
        packing.gather(self._values, self._address, packing.size, replay.inputs, batch, self._pools.traffic)
        for step in replay.steps:
            step.add_to(batch)
        put(self._parcel.download, self._address + self._start, replay.outputs, batch)
        if type(batch) is NativeBatch:  # any other has made its calls by now
            self._listed = batch
        return batch

    def run(self, values: list[Any]) -> Pending | None:
        """None, with nothing queued, leaves the request to the program."""
        lane, timings, traffic = self._program.lane, self._timings, self._pools.traffic
        if timings.countdown <= 1 or watch.observers or lane.lock.locked():
            return None
        for index in self._packing.large:
            if pinned_lease(values[index]):  # it is quicker to upload that from where it is
                return None
        with lane.lock:
            # The lock and the lane's finished event make the pinned block ours, and the open program keeps it.
            if (last := lane.last) is None or not last.finished or self._program.instance is None:
                return None
            stream = lane.stream
            self._values[:] = values + self._sizes if self._sizes else values
            lane.on, lane.last, self._uses[stream] = stream, None, None
            lane.last = self._uses[stream] = done = (self._listed or self._list()).submit(True)
            self._values.clear()
            timings.countdown -= 1
            traffic.downloads += 1
            self._pools.wait(done)
            finished = _Finished()
            finished.results = {name: clone(view) for name, view in self._views}
        return finished


def prepare(program: Program, placement: Placement, want: Want, pools: Pools, timings: Timings) -> Prepared | None:
    """None unless the results are small."""
    readout, arena = placement[want], program.arena
    if not isinstance(program, GraphProgram) or program.mapped or arena is None or arena.pinned is None:
        return None
    if readout.small is None or readout.small.packing or readout.large or readout.empty or readout.in_pieces:
        return None
    return Prepared(program, arena.pinned, placement, want, pools, timings)
