"""Answering a shape that has no lane on the CPU, when that is sooner than an eager run."""

from collections.abc import Mapping
from time import perf_counter
from typing import Any

from headrace.engines.protocol import Engine
from headrace.errors import EngineError, HeadraceError
from headrace.session.builder import Steps
from headrace.session.futures import Chore, settled
from headrace.session.intake import Want
from headrace.session.plain import call_engine
from headrace.session.plan import Plan
from headrace.session.promoter import Promoter
from headrace.shapes.specs import Shape

_CLIFF_SECONDS = 0.02
_CLIFF_RATIO = 5
_GUESS_SECONDS = 1.0
"""For a new shape on the device, until one has been timed."""


class CpuRoute:
    def __init__(self, engine: Engine, promoter: Promoter, allowed: bool) -> None:
        self._engine, self._promoter, self._allowed = engine, promoter, allowed and not engine.traits.may_keep_state
        self._suspect, self._certain = engine.traits.replans, engine.traits.builds_each_shape
        """Whether a change of shape may be slow on the device, and whether it must be."""
        self.new_shape_seconds: float | None = None
        self._seconds_per_byte: float | None = None
        self._probing = False
        self._same_shape_seconds = _CLIFF_SECONDS / _CLIFF_RATIO
        self._last: tuple[Shape, ...] | None = None
        self.runs = self._slow_changes = 0

    def is_sooner(self, plan: Plan) -> bool:
        if not (self._allowed and self._suspect) or (plan.shapes == self._last and not self._probing):
            return False
        on_cpu = (self._seconds_per_byte or 0) * plan.nbytes
        return self._certain or self._probing or on_cpu < (self.new_shape_seconds or _GUESS_SECONDS)

    def run(self, plan: Plan, feed: Mapping[str, Any], want: Want) -> Chore | None:
        """None leaves the request to the device."""
        started = perf_counter()
        try:
            results = call_engine(self._engine.run_on_cpu, feed, want)
        except EngineError:
            self._allowed = self.runs > 0  # otherwise the model, not the request, is likely at fault
            return None
        self.runs += 1
        if self.runs > 1:  # the first also loads the model
            self._seconds_per_byte = _blend(self._seconds_per_byte, (perf_counter() - started) / max(1, plan.nbytes))
        if self._wants_probe(plan) and not self._promoter.pending and not self._promoter.only_in_warmup:
            self._probing = True
            self._promoter.add_job(self._probe(plan, {name: array.copy() for name, array in feed.items()}, want))
        return settled(results)

    def _wants_probe(self, plan: Plan) -> bool:
        """Whether to time this shape on the device, in the background. One shape alone is built instead."""
        is_unknown = self.new_shape_seconds is None and not (self._probing or self._certain)
        return is_unknown and self.runs > 2 and plan.bucket.requests == 1 and plan.shapes != self._last

    def _probe(self, plan: Plan, feed: Mapping[str, Any], want: Want) -> Steps:
        try:
            started = perf_counter()
            self._engine.run(feed, want.names)
            self.ran_on_device(plan, perf_counter() - started)
        except HeadraceError:
            self._allowed = False  # the device's own error should reach the caller
        finally:
            self._probing = False
        yield None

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
