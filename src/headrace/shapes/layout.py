"""Where each of several tensors lies in one block of memory."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from math import prod

from headrace.shapes.padding import Fill
from headrace.shapes.specs import DType, Shape

ALIGNMENT = 256
"""What device allocators give, and so what an engine's kernels may assume."""


@dataclass(frozen=True, slots=True)
class Place:
    """One tensor's offset, shape and type in a block."""

    offset: int
    shape: Shape
    dtype: DType

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class Layout:
    """Small tensors come first, so that one copy spans them even when the large ones travel another way."""

    def __init__(self, shapes: Sequence[Shape], dtypes: Sequence[DType]) -> None:
        sizes = [prod(shape) * dtype.itemsize for shape, dtype in zip(shapes, dtypes, strict=True)]
        self.order = sorted(range(len(sizes)), key=sizes.__getitem__)
        self.size = 0
        offsets = {}
        for index in self.order:
            offsets[index] = -(-self.size // ALIGNMENT) * ALIGNMENT
            self.size = offsets[index] + sizes[index]
        self.places = [Place(offsets[index], shapes[index], dtypes[index]) for index in range(len(sizes))]

    def table(self, fills: Sequence[Fill] | None = None) -> bytes:
        """The layout as staging reads it."""
        words = array("q")
        for index in self.order:
            place, fill = self.places[index], fills[index] if fills else Fill()
            words.extend((index, place.offset, place.dtype.itemsize))
            words.frombytes(fill.constant.ljust(8, b"\0"))
            words.extend((sum(1 << axis for axis in fill.axes), len(place.shape), *place.shape))
        return words.tobytes()


def read_table(table: bytes) -> Iterator[tuple[int, int, bytes, frozenset[int], Shape]]:
    """Each entry's index, offset, constant, constant axes and shape."""
    words, at = array("q", table), 0
    while at < len(words):
        index, offset, _, _, mask, rank = words[at : at + 6]
        axes = frozenset(axis for axis in range(rank) if mask >> axis & 1)
        yield index, offset, words[at + 3 : at + 4].tobytes(), axes, tuple(words[at + 6 : at + 6 + rank])
        at += 6 + rank


def shape_key(shapes: Iterable[Shape]) -> bytes:
    """Equal for equal shapes, and quick to hash. The native module writes the same bytes."""
    words: list[int] = []
    for shape, run in groupby(shapes):  # wide models have hundreds of inputs, and most are alike
        words += (len(list(run)), len(shape), *shape)
    return array("q", words).tobytes()
