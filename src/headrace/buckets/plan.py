"""What is worked out once for each set of input shapes."""

from dataclasses import dataclass, field

from headrace.buckets.bucket import Bucket, Compiled, Guards
from headrace.buckets.padding import Mask, Split
from headrace.runtime.placement import Placement
from headrace.runtime.prepared import Prepared
from headrace.runtime.request import Want
from headrace.runtime.route import Route
from headrace.shapes.specs import Shape


@dataclass(slots=True, eq=False)
class Plan:
    """Where requests of these shapes run. An old plan is still right: its programs have at worst been closed."""

    shapes: tuple[Shape, ...]
    guards: Guards
    nbytes: int
    bucket: Bucket
    """The one that serves it, or else the one that it waits for."""
    routes: tuple[Route, Route]
    """For a request with a device or a stream in it, and for one from host to host."""
    epoch: int
    """Of the table when this was made."""
    compiled: Compiled | None = None
    placement: Placement | None = None
    """In `compiled`."""
    wanted: Bucket | None = None
    """The next to build for it."""
    gain: float = 0
    """The seconds that a request would save there, if another bucket serves it now."""
    is_padded: bool = False
    is_fused: bool = False
    masks: tuple[Mask, ...] = ()
    split: Split | None = None
    exact: Placement | None = None
    """With no padding, for the instance that takes any shape."""
    prepared: dict[Want, Prepared | None] = field(default_factory=dict)
