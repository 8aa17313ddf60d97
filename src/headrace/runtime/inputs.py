"""Getting a request's inputs, padded, into one block of device memory."""

from collections.abc import Iterable, Sequence, Set
from functools import lru_cache
from typing import Any

from headrace.check.observer import Work
from headrace.check.spans import Span
from headrace.check.watch import watch
from headrace.device import declare
from headrace.device.batch import Batch
from headrace.device.memory import Memory, last_uses
from headrace.device.pool import Pools, Traffic, pinned_lease
from headrace.device.staging import THREADS
from headrace.device.stream import Stream
from headrace.device.tensor import Tensor
from headrace.shapes.layout import Layout
from headrace.shapes.padding import Fill, Rows, corner_copies, pad, repeat_copies
from headrace.shapes.specs import Array, DType, Shape

_DIRECT_FROM = 256 << 10
"""A smaller pinned input is cheaper to gather than to upload on its own."""


def put(copies: Iterable[Rows], target: int, source: int, batch: Batch) -> None:
    for to, to_pitch, start, start_pitch, width, rows in copies:
        if rows == 1:
            batch.copy(target + to, source + start, width)
        else:
            batch.copy_rows(target + to, to_pitch, source + start, start_pitch, width, rows)


@lru_cache(1024)
def _corner(shape: Shape, padded: Shape, itemsize: int) -> list[Rows]:
    return list(corner_copies(shape, padded, shape, itemsize))


@lru_cache(1024)
def _padded_axes(shape: Shape, padded: Shape) -> frozenset[int]:
    return frozenset(axis for axis, size in enumerate(shape) if size != padded[axis])


class Packing:
    """The places of a bucket's inputs in a block, and what pads each."""

    def __init__(
        self, shapes: Sequence[Shape], dtypes: Sequence[DType], fills: Sequence[Fill], threads: int | None = None
    ) -> None:
        self.threads = threads or THREADS
        layout = Layout(shapes, dtypes)
        self.places, self.size, self._order = layout.places, layout.size, layout.order
        self._table, self.fills = layout.table(fills), fills
        self.large = [index for index, place in enumerate(self.places) if place.nbytes >= _DIRECT_FROM]

    def tensors(self, block: Memory, stream: Stream) -> list[Tensor]:
        return [Tensor(stream.device, block, place.shape, place.dtype, place.offset) for place in self.places]

    def padded(self, index: int, array: Array) -> Array:
        """One input as it would lie in the block."""
        fill = self.fills[index]
        return pad(array, self.places[index].shape, fill.axes, fill.number(array.dtype))

    def ignores_padding(self, index: int, shape: Shape) -> bool:
        """Whether an input of this shape may lie amid anything. A build shows that with NaN, and so only for floats."""
        place, masked = self.places[index], self.fills[index].masked
        return shape == place.shape or (place.dtype.kind not in "biu" and masked >= _padded_axes(shape, place.shape))

    def load(
        self, values: list[Any], on_device: Sequence[int], blocks: bool, target: int, batch: Batch, pools: Pools
    ) -> list[Memory]:
        """Queue the copies, and return the memory that they read.

        `on_device` indexes the tensors among the values. If the caller `blocks`, pinned arrays are read in place.
        """
        direct, stream = on_device, batch.stream
        if blocks and self.large:
            pinned = [
                i for i in self.large if (lease := pinned_lease(values[i])) and lease.pool.device is stream.device
            ]
            direct = [*on_device, *pinned]
        if not direct:
            return [self._stage(values, self.size, target, batch, pools)]
        held = []
        if watch.observers:
            declare.taken_in(values)
        if len(direct) < len(values):
            # This upload spans the places of smaller tensors, so it goes first.
            arrays = list(values)
            for index in direct:
                arrays[index] = None
            end = max(p.offset + p.nbytes for p, array in zip(self.places, arrays, strict=True) if array is not None)
            held.append(self._stage(arrays, end, target, batch, pools))
        for index in direct:
            held.append(self._copy_in(index, values[index], target, batch, pools))
        return held

    def load_around(self, values: list[Any], absent: Set[int], target: int, batch: Batch, pools: Pools) -> list[Memory]:
        """As `load`, but the places of the `absent` inputs keep what they hold."""
        held, runs = [], [list[int]()]
        for index in self._order:
            if index not in absent and not isinstance(values[index], Tensor):
                runs[-1].append(index)
                continue
            if index not in absent:
                if watch.observers:
                    declare.taken_in([values[index]])
                held.append(self._copy_in(index, values[index], target, batch, pools))
            if runs[-1]:
                runs.append([])
        for run in filter(None, runs):
            arrays, last = [None] * len(values), self.places[run[-1]]
            for index in run:
                arrays[index] = values[index]
            held.append(self._stage(arrays, last.offset + last.nbytes, target, batch, pools))
        return held

    def _stage(self, arrays: list[Any], size: int, target: int, batch: Batch, pools: Pools) -> Memory:
        staged = pools.pinned.take(size)
        staged.uses[batch.stream] = None
        self.gather(arrays, staged.address, size, target, batch, pools.traffic)
        return staged

    def gather(self, arrays: list[Any], pinned: int, size: int, target: int, batch: Batch, traffic: Traffic) -> None:
        if watch.observers:
            declare.poll_pinned(arrays)
            with watch.on_host(Work("gathering of inputs", declare.spans(arrays), [Span(pinned, size)], size)):
                batch.gather(pinned, arrays, self._table, self.threads, target, traffic)
        else:
            batch.gather(pinned, arrays, self._table, self.threads, target, traffic)

    def _copy_in(self, index: int, value: Any, target: int, batch: Batch, pools: Pools) -> Memory:
        place = self.places[index]
        if isinstance(value, Tensor):
            memory, source = value.memory, value.address
            batch.wait(value.ready)
        else:
            lease = pinned_lease(value)
            assert lease is not None
            memory, source = lease, value.ctypes.data
            for event in last_uses(memory.uses):
                batch.wait(event)
            pools.traffic.uploads += 1
        memory.uses[batch.stream] = None
        target += place.offset
        if value.shape == place.shape:
            if size := place.nbytes:
                batch.copy(target, source, size)
            return memory
        fill, itemsize = self.fills[index], place.dtype.itemsize
        if self.ignores_padding(index, value.shape):
            put(_corner(value.shape, place.shape, itemsize), target, source, batch)
            return memory
        if any(value.shape[axis] != place.shape[axis] for axis in fill.axes):
            batch.fill(target, fill.constant, place.nbytes // itemsize)
        put(corner_copies(value.shape, place.shape, value.shape, itemsize), target, source, batch)
        put(repeat_copies(value.shape, place.shape, itemsize, fill.axes), target, target, batch)
        return memory
