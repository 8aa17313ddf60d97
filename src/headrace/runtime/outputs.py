"""Getting outputs, without their padding, from the engine's memory to the caller."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from math import prod
from time import perf_counter
from typing import NamedTuple

import numpy as np

from headrace.check.observer import Work
from headrace.check.spans import Span
from headrace.check.watch import watch
from headrace.device import staging
from headrace.device.batch import Batch
from headrace.device.device import LEASE_FROM
from headrace.device.host import host_array
from headrace.device.memory import Memory
from headrace.device.pool import Lease, Pools
from headrace.device.stream import Event
from headrace.device.tensor import Tensor
from headrace.runtime.inputs import put
from headrace.runtime.pending import Pending, Results
from headrace.runtime.request import Want
from headrace.shapes.layout import Layout, Place
from headrace.shapes.padding import Rows, corner_copies, cuts_in_turn
from headrace.shapes.specs import Array, DType, Shape

_MOST_PIECES = 8
_LARGEST_GAP = 64 << 10
"""Downloading this much that nobody wants takes less time than one more copy."""


class Output(NamedTuple):
    """One output where the engine left it."""

    name: str
    place: Place
    shape: Shape
    """Without the padding."""

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.place.dtype.itemsize

    def moved(self, offset: int, allocated: Shape) -> "Output":
        return self._replace(place=Place(offset, allocated, self.place.dtype))

    def has_many_pieces(self) -> bool:
        if self.shape == self.place.shape:
            return False
        return any(islice(corner_copies(self.shape, self.shape, self.place.shape, 1), _MOST_PIECES, None))

    def copies(self, target: int = 0) -> list[Rows]:
        if self.shape == self.place.shape:  # worth a short cut, since an eager run asks each time
            return [Rows(target, size, self.place.offset, size, size, 1)] if (size := self.nbytes) else []
        copies = corner_copies(self.shape, self.shape, self.place.shape, self.place.dtype.itemsize)
        return [rows._replace(target=rows.target + target, source=rows.source + self.place.offset) for rows in copies]


class Parcel(NamedTuple):
    """One download. What is scattered is first packed on the device."""

    size: int
    packing: list[Rows]
    download: list[Rows]
    items: list[tuple[str, Shape, DType, int]]


def _parcel(outputs: Sequence[Output], one_block: bool) -> Parcel:
    copies = [output.copies() for output in outputs]
    size = sum(output.nbytes for output in outputs)
    if len(outputs) == 1 and len(copies[0]) == 1:
        return Parcel(size, [], copies[0], [(outputs[0].name, outputs[0].shape, outputs[0].place.dtype, 0)])
    start = min(output.place.offset for output in outputs)
    span = max(output.place.offset + output.nbytes for output in outputs) - start
    if one_block and span <= size + _LARGEST_GAP and all(len(c) == 1 and c[0].rows == 1 for c in copies):
        offsets, packing = [output.place.offset - start for output in outputs], []
    else:
        layout = Layout([output.shape for output in outputs], [output.place.dtype for output in outputs])
        start, span, offsets = 0, layout.size, [place.offset for place in layout.places]
        packing = [rows for output, offset in zip(outputs, offsets, strict=True) for rows in output.copies(offset)]
    items = [(o.name, o.shape, o.place.dtype, offset) for o, offset in zip(outputs, offsets, strict=True)]
    return Parcel(span, packing, [Rows(0, span, start, span, span, 1)], items)


class Readout:
    """The copies for one set of shapes and wanted outputs. Offsets are from one block's start, or else addresses."""

    def __init__(self, outputs: Mapping[str, Output], want: Want, one_block: bool) -> None:
        self.want = want
        self.on_host = [outputs[name] for name in want.host]
        self.in_pieces = [outputs[name] for name in want.names if outputs[name].has_many_pieces()]
        self._outputs = outputs
        if self.in_pieces:  # `start` joins them, so only their sizes count here
            outputs = {**outputs, **{output.name: output.moved(0, output.shape) for output in self.in_pieces}}
        on_host = [outputs[name] for name in want.host]
        small = [output for output in on_host if 0 < output.nbytes < LEASE_FROM]
        self.small = _parcel(small, one_block) if small else None
        self.large = [_parcel([output], one_block) for output in on_host if output.nbytes >= LEASE_FROM]
        self.empty = [output for output in on_host if not output.nbytes]
        self.parcels = [*filter(None, [self.small]), *self.large]
        self.on_device = [(outputs[name], outputs[name].nbytes, outputs[name].copies()) for name in want.device]
        self.nbytes = sum(outputs[name].nbytes for name in want.names)

    def start(self, base: int, held: list[Memory], batch: Batch, pools: Pools, blocks: bool = False) -> "OnDevice":
        """Queue the copies, then the request's one event, which also becomes the last use of all that is `held`."""
        if self.in_pieces:
            return self._joined(base, held, batch, pools).start(0, held, batch, pools, blocks)
        landings, tensors, stream = [], {}, batch.stream
        for parcel in self.parcels:
            source = base
            if parcel.packing:
                held.append(scratch := pools.device.take(parcel.size, stream))
                put(parcel.packing, source := scratch.address, base, batch)
            landings.append(landing := pools.pinned.take(parcel.size, stream, or_larger=True))
            held.append(landing)
            put(parcel.download, landing.address, source, batch)
            pools.traffic.downloads += 1
        for output, size, copies in self.on_device:
            held.append(block := pools.device.take(size, stream))
            put(copies, block.address, base, batch)
            tensors[output.name] = Tensor(stream.device, block, output.shape, output.place.dtype)
        done = batch.submit(blocks)
        for memory in held:
            memory.uses[stream] = done
        for tensor in tensors.values():
            tensor.ready = done
        return OnDevice(self, done, tensors, landings, held, pools)

    def _joined(self, base: int, held: list[Memory], batch: Batch, pools: Pools) -> "Readout":
        """Cut one axis at a time on the device, which takes a copy for each axis and not for each channel."""
        outputs = {name: o.moved(base + o.place.offset, o.place.shape) for name, o in self._outputs.items()}
        for name, place, shape in self.in_pieces:
            for step in cuts_in_turn(shape, place.shape):
                part = outputs[name]._replace(shape=step)
                held.append(scratch := pools.device.take(part.nbytes, batch.stream))
                put(part.copies(), scratch.address, 0, batch)
                outputs[name] = part.moved(scratch.address, step)
        readout = Readout(outputs, self.want, one_block=False)
        readout.on_host = self.on_host
        return readout


@dataclass(slots=True)
class Timing:
    """Of one request: two readings of the host's clock, and seconds for each part."""

    started: float
    gather: float
    upload: float = 0
    compute: float = 0
    download: float = 0
    finished: float = 0


class OnDevice(Pending):
    """A request on the device. Its tensors can be used at once, in stream order; its arrays come with `finish`."""

    done: Event
    tensors: Results
    timing: Timing | None = None

    def __init__(
        self, readout: Readout, done: Event, tensors: Results, landings: list[Lease], held: list[Memory], pools: Pools
    ) -> None:
        self.done, self.tensors, self.nbytes = done, tensors, readout.nbytes
        self.readout, self._landings, self._held, self._pools = readout, landings, held, pools

    def finish(self) -> Results:
        if self.waits:
            self._pools.wait(self.done)
        results = self.arrays() if self.readout.want.host else {}
        results.update(self.tensors)
        if self.timing is not None:
            self.timing.finished = perf_counter()
        names = self.readout.want.names
        return results if len(names) == 1 else {name: results[name] for name in names}

    def arrays(self) -> Results:
        """The outputs wanted on the host. Call it once, after `done`."""
        readout, results = self.readout, {}
        if watch.observers:
            landed = zip(readout.parcels, self._landings, strict=True)
            watch.touch(Work("reading of results", [Span(landing.address, parcel.size) for parcel, landing in landed]))
        for parcel, landing in zip(readout.parcels, self._landings, strict=True):
            for name, shape, dtype, offset in parcel.items:
                if parcel is readout.small:
                    results[name] = staging.clone(np.ndarray(shape, dtype, landing.block.view, offset))
                else:
                    results[name] = self._hand_over(landing, shape, dtype)
        for output in readout.empty:
            results[output.name] = np.empty(output.shape, output.place.dtype)
        return results

    def _hand_over(self, landing: Lease, shape: Shape, dtype: DType) -> Array:
        if self._pools.may_lease(0):
            return host_array(landing.address, shape, dtype, landing)
        array = np.empty(shape, dtype)
        staging.copy(array.ctypes.data, landing.address, array.nbytes, staging.THREADS, None)
        return array
