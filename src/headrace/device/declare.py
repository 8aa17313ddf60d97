"""Telling the checker and the timeline what no driver call shows. Hot paths test `watch.observers` first."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from itertools import islice, product

from numpy.lib.array_utils import byte_bounds

from headrace.check.observer import Work
from headrace.check.spans import Span
from headrace.check.watch import watch
from headrace.device.memory import Borrowed
from headrace.device.pool import pinned_lease
from headrace.device.stream import Stream
from headrace.device.tensor import Tensor
from headrace.shapes.specs import Array

_MOST_PLANES = 256


def on_stream(stream: Stream, work: Work) -> AbstractContextManager[None]:
    return watch.on_stream(stream.device.ledger, stream.handle, work)


def host_access(name: str, reads: Sequence[object] = (), writes: Sequence[object] = ()) -> None:
    watch.touch(Work(name, spans(reads), spans(writes)))


def spans(values: Iterable[object]) -> list[Span]:
    """The bytes of the tensors and the pinned arrays among the values."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(Span(value.address, value.nbytes))
        elif pinned_lease(value) is not None:
            found += _array_spans(value)  # type: ignore[arg-type]
    return found


def _array_spans(array: Array) -> list[Span]:
    if not array.size:
        return []
    axes = sorted((abs(step), size) for step, size in zip(array.strides, array.shape, strict=True) if step and size > 1)
    start, width = byte_bounds(array)[0], array.itemsize
    while axes and axes[0][0] == width:
        width *= axes.pop(0)[1]
    pitch, rows = axes.pop(0) if axes else (0, 1)
    planes = product(*(range(0, step * size, step) for step, size in axes))
    return [Span(start + sum(offsets), width, pitch, rows) for offsets in islice(planes, _MOST_PLANES)]


def taken_in(values: Iterable[object]) -> None:
    """Another library orders its tensors by means that cannot be seen, even those that it first had from us."""
    for value in values:
        if isinstance(value, Tensor) and isinstance(value.memory, Borrowed):
            watch.renew(Span(value.address, value.nbytes), value.ready.handle if value.ready else None)


def poll_pinned(values: Iterable[object]) -> None:
    """The caller answers for its pinned inputs, and may have waited for them through another library."""
    for lease in filter(None, map(pinned_lease, values)):
        for event in filter(None, list(lease.uses.values())):
            event.done()
