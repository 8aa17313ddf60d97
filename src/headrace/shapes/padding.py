"""Padding and slicing, on the host as arrays and on a device as lists of copies."""

from collections.abc import Iterator, Set
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from headrace.shapes.specs import Array, DType, Shape


@dataclass(frozen=True, slots=True)
class Fill:
    """One input's padding: `constant` along `axes`, and its last row repeated along the others."""

    axes: frozenset[int] = frozenset()
    constant: bytes = b""
    masked: frozenset[int] = frozenset()
    """The axes on which the model ignores the padding, so that it need not be written."""

    def number(self, dtype: DType) -> object:
        return np.frombuffer(self.constant, dtype)[0] if self.constant else 0


class Rows(NamedTuple):
    """A copy of `rows` rows of `width` bytes, as offsets into two blocks."""

    target: int
    target_pitch: int
    source: int
    source_pitch: int
    width: int
    rows: int


def corner(shape: Shape) -> tuple[Any, ...]:
    """The index of the part of a padded array that is real. The ellipsis keeps a 0-d array an array."""
    return (*(slice(size) for size in shape), ...)


def pad(array: Array, shape: Shape, constant_axes: Set[int] = frozenset(), constant: Any = 0) -> Array:
    if array.shape == shape:
        return array
    repeated = np.pad(array, [(0, size - real) for size, real in zip(shape, array.shape, strict=True)], "edge")
    for axis in constant_axes:
        repeated[(*[slice(None)] * axis, slice(array.shape[axis], None))] = constant
    return repeated


def resize(array: Array, axis: int, size: int, constant_axes: Set[int] = frozenset(), constant: Any = 0) -> Array:
    """Cut or pad along one axis."""
    array = array[(*[slice(None)] * axis, slice(size))]
    return pad(array, (*array.shape[:axis], size, *array.shape[axis + 1 :]), constant_axes & {axis}, constant)


def corner_copies(region: Shape, target: Shape, source: Shape, itemsize: int) -> Iterator[Rows]:
    """Copy the first `region` of a contiguous tensor to the same place in one of another shape."""
    if 0 in region:
        return
    # Each run of axes that both tensors have whole folds into the axis before it.
    steps: list[tuple[int, int, int]] = []
    size, target_stride, source_stride = itemsize, 1, 1
    target_bytes = source_bytes = itemsize
    for part, in_target, in_source in reversed(list(zip(region, target, source, strict=True))):
        size, target_bytes, source_bytes = size * part, target_bytes * in_target, source_bytes * in_source
        if not part == in_target == in_source:
            steps.append((size, target_stride, source_stride))
            size, target_stride, source_stride = 1, target_bytes, source_bytes
    steps.append((size, target_stride, source_stride))
    width = steps[0][0]
    (rows, target_pitch, source_pitch), *outer = [step for step in steps[1:] if step[0] > 1] or [(1, width, width)]
    for indices in product(*(range(count) for count, _, _ in outer)):
        to = sum(index * step[1] for index, step in zip(indices, outer, strict=True))
        start = sum(index * step[2] for index, step in zip(indices, outer, strict=True))
        yield Rows(to, target_pitch, start, source_pitch, width, rows)


def cuts_in_turn(region: Shape, source: Shape) -> list[Shape]:
    """The shapes on the way from `source` to its first `region`, one axis at a time. Each step is a single copy."""
    return [(*region[: axis + 1], *source[axis + 1 :]) for axis in range(len(region)) if region[axis] != source[axis]]


def repeat_copies(real: Shape, padded: Shape, itemsize: int, constant_axes: Set[int]) -> Iterator[Rows]:
    """Copies within a padded tensor, to be made in order, that repeat its last real row by doubling."""
    for axis, (filled, size) in enumerate(zip(real, padded, strict=True)):
        row = prod(padded[axis + 1 :]) * itemsize
        while axis not in constant_axes and filled < size and row:
            more = min(filled - real[axis] + 1, size - filled)
            yield Rows(filled * row, size * row, (real[axis] - 1) * row, size * row, more * row, prod(padded[:axis]))
            filled += more
