"""How requests of one shape lie in a bucket."""

from collections.abc import Mapping, Sequence

from headrace.runtime.inputs import Packing
from headrace.runtime.outputs import Output, Readout
from headrace.runtime.request import Want
from headrace.shapes.layout import Place
from headrace.shapes.specs import Array

Cuts = dict[str, list[tuple[int, int]]]
"""For each padded output, the axes to slice and their true sizes."""
_MOST_READOUTS = 16


class Placement(dict[Want, Readout]):
    """Where the inputs go and which part of each output is real. It keeps the copies for each `Want`."""

    def __init__(
        self, packing: Packing, sizes: Sequence[Array], places: Mapping[str, Place], cuts: Cuts | None = None
    ) -> None:
        """`sizes` are the true sizes that the bucket's masks read, which travel as further inputs."""
        self.packing, self.sizes, self.places, self.cuts = packing, list(sizes), places, cuts or {}

    def __missing__(self, want: Want) -> Readout:
        if len(self) > _MOST_READOUTS:
            self.clear()
        self[want] = readout = Readout(cut(self.places, self.cuts), want, one_block=True)
        return readout


def cut(places: Mapping[str, Place], cuts: Cuts) -> dict[str, Output]:
    outputs = {}
    for name, place in places.items():
        shape = list(place.shape)
        for axis, size in cuts.get(name, ()):
            shape[axis] = min(size, shape[axis])
        outputs[name] = Output(name, place, tuple(shape))
    return outputs
