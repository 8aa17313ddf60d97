"""What is built, and when."""

import logging
import threading
from collections.abc import Callable, Generator
from typing import Any

from headrace.device.pool import Pools
from headrace.engines.protocol import Engine
from headrace.errors import CaptureError, CaptureInterruptedError, HeadraceError
from headrace.session.budget import Budget
from headrace.session.build import Build
from headrace.session.builder import Steps, builder
from headrace.session.catalog import Catalog
from headrace.session.evidence import Experiment
from headrace.session.lanes import Bucket, Lane
from headrace.session.lookout import start_lookout
from headrace.session.options import Options
from headrace.session.packing import Packing
from headrace.session.plan import Plan
from headrace.session.policy import Candidate, Policy
from headrace.session.roster import Roster
from headrace.session.routes import on_host, snapshot
from headrace.shapes.padding import pad
from headrace.shapes.specs import Array

CROWDED = 8
"""Requests that found every lane busy, before one is added."""
_MOST_PENDING = 4
_TRIES = 3
_SHORT_SECONDS = 1e-3
Vet = Callable[[Build, Lane], None]
"""Raises if a new lane must not serve."""
log = logging.getLogger("headrace")


class Promoter:
    def __init__(
        self, engine: Engine, options: Options, policy: Policy, catalog: Catalog, budget: Budget, pools: Pools
    ) -> None:
        """`pools` are the builder's own, so that its copies and waits are not counted as the requests'."""
        self._engine, self._options, self._policy, self._catalog = engine, options, policy, catalog
        self._budget, self._pools = budget, pools
        self.obstacle = engine.traits.capture_obstacle if options.graphs else "graphs=False"
        """Why nothing is captured."""
        self.any_shape = Bucket(None)
        self.any_shape.lanes = (Lane(engine.shared),)
        self._roster = Roster(budget)
        self.built = self._roster.built
        self.builds = self.pending = self._refusals = 0
        self.closed = self._has_lane = self._warned = self._shrinking = False
        self._deciding = threading.Lock()
        self.only_in_warmup = options.graphs == "warmup"
        self.on_learning: list[Callable[[], None]] = []
        """Called on the builder's thread when there is a new lane or new evidence."""

    @property
    def by_shape(self) -> bool:
        """Whether shapes get lanes of their own: for a graph, or so that the engine never sees the shape change."""
        return self.obstacle is None or self._engine.traits.replans

    def heed(self) -> None:
        """After an opaque model has run, which may have shown that its graphs cannot be trusted."""
        if self.obstacle is None and (opaque := self._engine.traits.opaque) and opaque.obstacle is not None:
            self.obstacle = opaque.obstacle
            self._catalog.forget_plans()
            self.add_job(self._retire_all())

    def _retire_all(self) -> Steps:
        for bucket in list(self.built):
            self._roster.retire(bucket)
        self._trim()
        yield None

    def add_job(self, steps: Steps) -> None:
        def counted() -> Steps:
            try:
                yield from steps
            finally:
                with self._deciding:
                    self.pending -= 1

        with self._deciding:
            if not self.closed:
                self.pending += 1
                builder.add(self, counted())

    def test(self, candidate: Candidate, values: list[Any]) -> None:
        with self._deciding:
            if candidate.testing:
                return
            candidate.testing = True
        self.add_job(self._test(candidate, snapshot(values)))

    def _test(self, candidate: Candidate, sample: list[Any]) -> Steps:
        try:
            if candidate.verdict is not None:  # from the cache, meanwhile
                return
            arrays = [on_host(value) for value in sample]
            candidate.decide(Experiment(self._engine, self._policy, self._options, candidate, arrays).judge())
        except HeadraceError as error:
            candidate.note_failure(error)
        finally:
            self.heed()
            self._catalog.forget_plans()
            candidate.testing = False
        if candidate.verdict and candidate.verdict.pads:
            self._tell()
        yield None

    def consider(self, plan: Plan, values: list[Any]) -> None:
        """After a request that found no lane."""
        bucket = plan.bucket
        if bucket.uses >= 2 and bucket.requests >= bucket.due and not bucket.building:
            waiting = self.pending >= _MOST_PENDING or self._policy.testing or plan.epoch != self._catalog.epoch
            if not waiting and not self.only_in_warmup and self._roster.admits(bucket, self.pending):
                self.promote(bucket, values)

    def widen(self, bucket: Bucket, values: list[Any]) -> None:
        """After a crowded moment. Short graphs leave most of a GPU idle; long ones only need their copies hidden."""
        bucket.crowding = 0
        most = 4 if not bucket.device_seconds else 8 if bucket.device_seconds < _SHORT_SECONDS else 3
        if bucket.shapes is None and (self.by_shape or self._engine.traits.may_keep_state):
            return
        if len(bucket.lanes) < (self._options.lanes or most) and not self.only_in_warmup:
            fits = bucket.lane_bytes <= self._budget.room_for_lanes()
            if fits and bucket.requests >= bucket.due and not self.pending:
                self.promote(bucket, values)

    def _claim(self, bucket: Bucket) -> bool:
        with self._deciding:
            was_free, bucket.building = not bucket.building, True
        return was_free

    def promote(self, bucket: Bucket, values: list[Any]) -> None:
        if self._claim(bucket):
            self.add_job(self._build(bucket, snapshot(values), len(bucket.lanes) + 1))

    def _build(self, bucket: Bucket, sample: list[Any], lanes: int) -> Steps:
        try:
            yield from self._add_lanes(bucket, self._padded(bucket, [on_host(value) for value in sample]), lanes)
        except HeadraceError as error:
            self._note_failure(bucket, error)
        finally:
            self._end_build(bucket)
        if bucket in self.built:
            self._tell()

    def prebuild(
        self, bucket: Bucket, lanes: int, make_up: Callable[[], list[Array]], vet: Vet
    ) -> Generator[bool | None, None, bool]:
        """Whether it built the bucket. If not, the values may be to blame, so the next request may try its own."""
        if not self._roster.admits(bucket, self.pending) or not self._claim(bucket):
            return False
        try:
            yield from self._add_lanes(bucket, make_up(), lanes, vet)
        except HeadraceError as error:
            bucket.reason = None if bucket.lanes else f"it could not be built ahead of a request: {error}"
            self._warn_if_interrupted(error)
        finally:
            if not bucket.lanes:
                bucket.uses, bucket.due = max(1, bucket.uses), 0
            self._end_build(bucket)
        return bool(bucket.lanes)

    def _add_lanes(self, bucket: Bucket, arrays: list[Array], lanes: int, vet: Vet | None = None) -> Steps:
        shapes, dtypes = [array.shape for array in arrays], [array.dtype for array in arrays]
        packing = Packing(shapes, dtypes, self._policy.fills, self._options.staging_threads)
        while len(bucket.lanes) < max(lanes, self._options.lanes or 1):
            build = Build(self._engine, self._pools, bucket, packing, arrays, self._options)
            captures = self.obstacle is None and bucket.shapes is not None and bucket.refusal is None
            if not captures and self._engine.traits.opaque:
                break
            lane = yield from build.steps(self._roster.spares, captures=captures, is_first=not self._has_lane)
            if self.obstacle is not None and captures:  # it was found meanwhile
                lane.retire()
                break
            try:
                if vet is not None:
                    vet(build, lane)
            except BaseException:
                lane.retire()
                raise
            if not self._publish(bucket, lane, packing, build):
                break

    def _tell(self) -> None:
        for listener in self.on_learning:
            listener()

    def _end_build(self, bucket: Bucket) -> None:
        self.heed()
        bucket.building = False
        self._trim()

    def _trim(self) -> None:
        try:
            self._pools.pinned.trim(wait=True)
            self._pools.device.trim(wait=True)
        except HeadraceError as error:
            log.debug("Memory was not given back after a build: %s", error)

    def _padded(self, bucket: Bucket, arrays: list[Array]) -> list[Array]:
        if bucket.shapes is None:
            return arrays
        return [
            pad(array, shape, fill.axes, fill.number(array.dtype))
            for array, shape, fill in zip(arrays, bucket.shapes, self._policy.fills, strict=True)
        ]

    def _publish(self, bucket: Bucket, lane: Lane, packing: Packing, build: Build) -> bool:
        if not self._has_lane and (opaque := self._engine.traits.opaque):
            start_lookout(opaque, self.heed, lambda: self.obstacle is None and not self.closed)
        self._has_lane, bucket.lane_bytes = True, lane.nbytes
        bucket.output_shapes = shapes = {name: array.shape for name, array in build.expected.items()}
        if bucket.shapes is not None and (name := self._policy.misfit(bucket.shapes, shapes)):
            lane.retire()
            raise HeadraceError(f"output {name!r} does not have the size that slicing expects")
        is_new = not bucket.lanes
        if not self._roster.find_room(bucket, lane):
            return False
        bucket.packing, bucket.reason, bucket.crowding = packing, None, 0
        bucket.lanes = (*bucket.lanes, lane)
        if is_new and bucket.shapes is not None:
            self.built.add(bucket)
            self.builds += 1
            if self._catalog.buckets.setdefault(bucket.shapes, bucket) is not bucket or not self._catalog.pays(
                bucket, 0.5
            ):
                self._catalog.forget_plans()
        return True

    def keep_within_limit(self) -> None:
        """Large requests can take a pool past its share."""

        def shrink() -> Steps:
            self._shrinking = False
            self._roster.shrink()
            self._trim()
            yield None

        if self.built and not self._shrinking and self._budget.is_exceeded():
            self._shrinking = True
            self.add_job(shrink())

    def _note_failure(self, bucket: Bucket, error: HeadraceError) -> None:
        bucket.reason = f"its build failed: {error}"
        bucket.setbacks += 1
        bucket.due = bucket.requests + 2**bucket.setbacks
        log.debug("A build failed.", exc_info=error)
        if isinstance(error, CaptureInterruptedError):
            self._warn_if_interrupted(error)
            return
        bucket.failures += 1
        if isinstance(error, CaptureError):  # it would refuse again, so the next build makes no graph
            bucket.refusal, bucket.due = str(error), 0
            self._refusals += 1
            if self._refusals >= _TRIES and not self.builds:
                self.obstacle = self.obstacle or str(error)
        self._catalog.forget_plans()

    def _warn_if_interrupted(self, error: HeadraceError) -> None:
        if isinstance(error, CaptureInterruptedError) and not self._warned:
            self._warned = True
            log.warning(
                "Another thread's device-wide wait spoiled a capture, and probably failed itself. The build will "
                'be tried again. With graphs="warmup", captures happen only inside warmup().'
            )

    def close(self) -> None:
        with self._deciding:
            self.closed = True
        builder.forget(self)
        self.pending, self.on_learning = 0, []
        for bucket in [*self.built, self.any_shape]:
            self._roster.retire(bucket)
        self._roster.spares.trim(0)
