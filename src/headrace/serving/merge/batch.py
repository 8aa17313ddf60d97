"""Stacking requests into one feed, and cutting its results apart.

Small arrays move as bytes. NumPy would drop the GIL for each copy, and getting it back costs more than the copy.
"""

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np

from headrace.runtime.pending import Results
from headrace.runtime.request import Want
from headrace.serving.futures import Future
from headrace.serving.merge.permit import Rows
from headrace.shapes.buckets import bucket_for
from headrace.shapes.padding import resize
from headrace.shapes.specs import Array, Shape

_LARGEST_AS_BYTES = 256 << 10


class Kind:
    """Requests whose shapes differ only in their number of rows."""

    def __init__(self, rows: Rows, values: Sequence[Array], pads: bool, most_bytes: int) -> None:
        self.rows, self.pads, self._most_bytes = rows, pads, most_bytes
        self.dtypes = [value.dtype for value in values]
        self.shapes = row_shapes(rows, values)
        self.shared = [index for index in range(len(values)) if index not in rows.inputs]
        """The inputs without the axis, which must be equal in all the requests of a batch."""
        self._input_bytes = sum(prod(self.shapes[index]) * self.dtypes[index].itemsize for index in rows.inputs)
        self.shared_bytes = sum(values[index].nbytes for index in self.shared)
        self.row_bytes = self.most = 0
        self.fit(0)

    def fit(self, output_bytes: int) -> None:
        """Keep batches within the limit, now that a row is known to have this many bytes of results."""
        if self._input_bytes + output_bytes > self.row_bytes:
            self.row_bytes = self._input_bytes + output_bytes
            room = (self._most_bytes - self.shared_bytes) // self.row_bytes
            self.most = min(self.rows.most, max((size for size in self.rows.sizes if size <= room), default=0))


def row_shapes(rows: Rows, values: Sequence[Array]) -> tuple[Shape, ...]:
    return tuple(
        _with_size(value.shape, rows.inputs[index], 1) if index in rows.inputs else value.shape
        for index, value in enumerate(values)
    )


class Batch:
    """Requests that will share a launch."""

    __slots__ = ("deadline", "kind", "nbytes", "requests", "rows", "size", "want")

    def __init__(self, kind: Kind, want: Want, deadline: float) -> None:
        self.kind, self.want, self.deadline = kind, want, deadline
        self.requests: list[tuple[Future, int, list[bytes]]] = []
        """Each request's future, number of rows and inputs."""
        self.rows = self.size = self.nbytes = 0

    def stack(self) -> list[Array]:
        """The inputs, with the last row repeated up to the next of a few sizes."""
        kind, requests = self.kind, self.requests
        self.size = bucket_for(self.rows, kind.rows.sizes) if kind.pads and len(requests) > 1 else self.rows
        columns = zip(*[inputs for _, _, inputs in requests], strict=True)
        stacked = []
        array: Array
        for index, (parts, shape, dtype) in enumerate(zip(columns, kind.shapes, kind.dtypes, strict=True)):
            if (axis := kind.rows.inputs.get(index)) is None:
                array = np.ndarray(shape, dtype, bytearray(parts[0]))
            elif axis == 0:
                padding = parts[-1][-prod(shape) * dtype.itemsize :] * (self.size - self.rows)
                array = np.ndarray((self.size, *shape[1:]), dtype, bytearray().join((*parts, padding)))
            else:
                shapes = [_with_size(shape, axis, rows) for _, rows, _ in requests]
                pieces: list[Array] = [
                    np.ndarray(whole, dtype, part) for part, whole in zip(parts, shapes, strict=True)
                ]
                array = resize(np.concatenate(pieces, axis), axis, self.size)
            stacked.append(array)
        return stacked

    def cut(self, results: Results) -> list[Results] | None:
        """Each request's own copy of its rows; None if an output does not have the batch's size."""
        self.kind.fit(sum(whole.nbytes for whole in results.values()) // self.size)
        if len(self.requests) == 1:
            return [results]
        axes, counts = self.kind.rows.outputs, [rows for _, rows, _ in self.requests]
        each: list[Results] = [{} for _ in counts]
        for name, whole in results.items():
            if (axis := axes.get(name)) is not None and whole.shape[axis : axis + 1] != (self.size,):
                return None
            for own, piece in zip(each, _pieces(whole, axis, counts), strict=True):
                own[name] = piece
        return each

    def singly(self) -> Iterator["Batch"]:
        for request in self.requests:
            alone = Batch(self.kind, self.want, 0)
            alone.requests, alone.rows = [request], request[1]
            alone.nbytes = self.nbytes * (request is self.requests[-1])
            yield alone


def _pieces(whole: Array, axis: int | None, counts: list[int]) -> Iterator[Array]:
    start = 0
    if axis is None:
        yield from (whole.copy() for _ in counts)
    elif axis == 0 and 0 < (step := whole.nbytes // len(whole)) <= _LARGEST_AS_BYTES:
        data, rest, dtype = whole.ravel().view(np.uint8).data, whole.shape[1:], whole.dtype
        for rows in counts:
            yield np.ndarray((rows, *rest), dtype, bytearray(data[start : (start := start + rows * step)]))
    else:
        for rows in counts:
            yield whole[(*[slice(None)] * axis, slice(start, start := start + rows))].copy()


def _with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
