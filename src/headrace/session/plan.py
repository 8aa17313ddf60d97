"""What is worked out once for each set of input shapes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from headrace.session.intake import Want
from headrace.session.lanes import Bucket
from headrace.session.packing import Packing
from headrace.session.readout import Output, Readout
from headrace.shapes.layout import Place
from headrace.shapes.specs import Shape

Cuts = dict[str, list[tuple[int, int]]]
"""For each padded output, the axes to slice and their real sizes."""


class Mask(NamedTuple):
    """The input that hides an axis's padding when it holds `hidden`."""

    input: int
    axis: int
    hidden: Any

    def hides_a_whole_row(self, values: list[Any]) -> bool:
        """Attention spreads such a row evenly over all positions, so that their number changes its result."""
        mask = values[self.input]
        # A look at each row's first position usually settles it, and is too small for NumPy to give up the GIL.
        if not isinstance(mask, np.ndarray) or not (mask.swapaxes(0, self.axis)[:1] == self.hidden).any():
            return False
        return bool((mask == self.hidden).all(self.axis).any())


class Split(NamedTuple):
    """A request too large for its buckets, whose rows can run apart."""

    inputs: tuple[tuple[int, int], ...]
    outputs: dict[str, int]
    size: int
    piece: int

    def cut(self, values: list[Any], start: int) -> list[Any]:
        piece = list(values)
        for index, axis in self.inputs:
            piece[index] = np.ascontiguousarray(piece[index][(*[slice(None)] * axis, slice(start, start + self.piece))])
        return piece


@dataclass(slots=True, eq=False)
class Plan:
    shapes: tuple[Shape, ...]
    nbytes: int
    bucket: Bucket
    padded: bool = False
    cuts: Cuts = field(default_factory=dict)
    masks: tuple[Mask, ...] = ()
    split: Split | None = None
    packing: Packing | None = None
    """Of the exact shapes."""
    readouts: dict[Want, Readout] = field(default_factory=dict)
    epoch: int = 0
    """Of the catalog when this was made. An older plan is still right, but its bucket may not be worth building."""

    def readout(self, want: Want) -> Readout:
        """From the buffers of any captured lane of the bucket."""
        if len(self.readouts) > 16:
            self.readouts.clear()
        self.readouts[want] = readout = Readout(cut(self.bucket.outputs, self.cuts), want, one_block=True)
        return readout


def cut(places: Mapping[str, Place], cuts: Cuts) -> dict[str, Output]:
    outputs = {}
    for name, place in places.items():
        shape = list(place.shape)
        for axis, size in cuts.get(name, ()):
            shape[axis] = min(size, shape[axis])
        outputs[name] = Output(name, place, tuple(shape))
    return outputs
