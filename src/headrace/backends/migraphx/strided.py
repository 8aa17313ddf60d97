"""A result as MIGraphX lays it out, and the copies that make it contiguous."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import prod
from operator import mul

from headrace.shapes.padding import Rows
from headrace.shapes.specs import Shape


@dataclass(frozen=True)
class Strided:
    """Where a tensor's elements lie in its buffer."""

    lengths: Shape
    strides: Shape
    """In elements. Any may be 0, and that of an axis of length 1 means nothing."""
    itemsize: int

    @property
    def is_contiguous(self) -> bool:
        return not self._apart()[1]

    def _apart(self) -> tuple[int, list[tuple[int, int, int]]]:
        """The bytes of a contiguous run, and each axis outside it as its length, source step and target step."""
        width, axes = self.itemsize, list[tuple[int, int, int]]()
        for axis in reversed(range(len(self.lengths))):
            length, step = self.lengths[axis], self.strides[axis] * self.itemsize
            if length == 1 or (not axes and step == width):
                width *= length
            elif axes and step == axes[-1][0] * axes[-1][1]:
                axes[-1] = (length * axes[-1][0], *axes[-1][1:])
            else:
                axes.append((length, step, prod(self.lengths[axis + 1 :]) * self.itemsize))
        return width, axes

    def copies(self) -> Iterator[Rows]:
        width, axes = self._apart()
        rows = max((axis for axis in axes if axis[1] >= width), default=(1, width, width))  # a pitch spans a row
        others = [axis for axis in axes if axis is not rows]
        for index in product(*(range(axis[0]) for axis in others)) if prod(self.lengths) else ():
            source, target = (sum(map(mul, index, (axis[side] for axis in others))) for side in (1, 2))
            yield Rows(target, rows[2], source, rows[1], width, rows[0])
