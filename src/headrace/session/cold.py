"""Whether a shape without a lane is answered sooner eagerly or by the engine on the CPU."""

from headrace.session.plan import Plan
from headrace.shapes.specs import Shape

_CLIFF_SECONDS = 0.02
_CLIFF_RATIO = 5
_GUESS_SECONDS = 1.0
"""For a new shape on the device, until one has been timed."""


class ColdChoice:
    def __init__(self, allowed: bool, suspect: bool, certain: bool) -> None:
        """A model is `suspect` if a change of shape may make the engine plan again."""
        self.allowed, self._suspect, self._certain = allowed, suspect, certain
        self.new_shape_seconds: float | None = None
        self.cpu_seconds_per_byte: float | None = None
        self.probing = False
        self._same_shape_seconds = _CLIFF_SECONDS / _CLIFF_RATIO
        self._last: tuple[Shape, ...] | None = None
        self._cpu_runs = self._slow_changes = 0

    def prefers_cpu(self, plan: Plan) -> bool:
        if not (self.allowed and self._suspect) or (plan.shapes == self._last and not self.probing):
            return False
        on_cpu = (self.cpu_seconds_per_byte or 0) * plan.nbytes
        return self._certain or self.probing or on_cpu < (self.new_shape_seconds or _GUESS_SECONDS)

    def wants_probe(self, plan: Plan) -> bool:
        """Whether to time this shape on the device, in the background. One shape alone is built instead."""
        is_unknown = self.new_shape_seconds is None and not (self.probing or self._certain)
        return is_unknown and self._cpu_runs > 2 and plan.bucket.requests == 1 and plan.shapes != self._last

    def ran_on_cpu(self, plan: Plan, seconds: float) -> None:
        self._cpu_runs += 1
        if self._cpu_runs > 1:  # the first also loads the model
            self.cpu_seconds_per_byte = _blend(self.cpu_seconds_per_byte, seconds / max(1, plan.nbytes))

    def ran_on_device(self, plan: Plan, seconds: float) -> None:
        last, self._last = self._last, plan.shapes
        if last == plan.shapes:
            self._same_shape_seconds = seconds
        elif last is not None:  # the first also loads libraries
            self.new_shape_seconds = _blend(self.new_shape_seconds, seconds)
            is_slow = seconds > max(_CLIFF_SECONDS, _CLIFF_RATIO * self._same_shape_seconds)
            self._slow_changes = self._slow_changes + 1 if is_slow else 0
            self._suspect = self._suspect or self._slow_changes >= 3


def _blend(average: float | None, sample: float) -> float:
    return sample if average is None else 0.75 * average + 0.25 * sample
