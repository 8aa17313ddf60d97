"""What is built, and when. Requests only say what they wanted; all building is on the builder's thread."""

import logging
import threading
from collections.abc import Callable, Generator
from functools import partial
from time import perf_counter
from typing import Any

from headrace.backends.protocol import Backend
from headrace.buckets.bucket import Bucket, Compiled, Key
from headrace.buckets.budget import Budget
from headrace.buckets.build import Build
from headrace.buckets.builder import Steps, builder
from headrace.buckets.challenges import Challenges
from headrace.buckets.eviction import Eviction, held_by
from headrace.buckets.lookout import start_lookout
from headrace.buckets.padding import has_values
from headrace.buckets.plan import Plan
from headrace.buckets.table import USUAL_BYTES, Table
from headrace.device.pool import Pools
from headrace.errors import CaptureError, CaptureInterruptedError, HeadraceError, RewriteError
from headrace.runtime.eager import EagerProgram
from headrace.runtime.lane import Lane
from headrace.runtime.program import Program
from headrace.runtime.request import on_host, snapshot
from headrace.shapes.padding import Fill, pad
from headrace.shapes.specs import Array, format_bytes

CROWDED = 8
"""Requests that found every lane busy, before one is added."""
_MOST_PENDING = 4
_MOST_LANES = 8
_TRIES = 3
_SHORT_SECONDS = 1e-3
_PRICE = 0.25
"""The share of a build's time that a bucket must have been able to save. It runs beside requests, so not all."""
_LEAST_GAIN_SECONDS = 0.02
"""For a bucket whose requests replay already, since each costs memory too."""
_OVER_FUSED = 4
_RARE_SECONDS = 0.5
Vet = Callable[[Build, Program, Compiled], None]
"""Raises if a new program must not serve."""
log = logging.getLogger("headrace")


class Scheduler:
    """Owns a session's lanes and programs on one device."""

    def __init__(self, backend: Backend, table: Table, budget: Budget, pools: Pools) -> None:
        """`pools` are the builder's own, so that its copies and waits are not counted as the requests'."""
        self._backend, self._traits, self._table, self._budget, self._pools = (
            backend,
            backend.traits,
            table,
            budget,
            pools,
        )
        self._options, self._device = table.declared.options, pools.device.device
        self.lanes: list[Lane] = []
        self.any_shape = Bucket(Key(()), 0)
        """Its programs take every shape, and so are never captured."""
        names = [spec.name for spec in table.declared.specs]
        self.any_shape.publish(Compiled(), EagerProgram(backend.shared, names))
        self._eviction = Eviction(table, budget, self.any_shape, self._traits.added_weight_bytes)
        self.challenges = Challenges(self, table, self._eviction, self._traits)
        self.builds = self.pending = 0
        self.closed = self._warned = self._shrinking = False
        self._build_seconds = self._cold_at = 0.0
        self._refused: list[Key] = []
        self._deciding = threading.Lock()
        self.only_in_warmup = self._options.graphs == "warmup"
        self.on_learning: list[Callable[[], None]] = []
        """Called on the builder's thread when there is a new program."""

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

    def is_idle(self) -> bool:
        return not self.pending and not self.only_in_warmup

    def is_settled(self) -> bool:
        return self.closed or not (self.pending or self.challenges.urgent)

    def notice_obstacle(self) -> None:
        """After a run or a build, which may have shown that the model's graphs cannot be trusted."""
        if self._table.limits.obstacle is None and (opaque := self._traits.opaque) and opaque.obstacle is not None:
            self._stop_capturing(opaque.obstacle)
            self.add_job(self._evict(lambda: self._eviction.evict(list(self._table.built))))
        if (compiler := self._traits.compiler) is not None:
            if self._table.limits.obstacle is None and compiler.obstacle is not None:
                self._stop_capturing(compiler.obstacle)
            if compiler.recalls():
                self.add_job(self._evict(lambda: self._eviction.evict(list(self._table.built))))

    def _stop_capturing(self, obstacle: str) -> None:
        self._table.limits = self._table.limits._replace(obstacle=obstacle)
        self._table.forget_plans()

    def keep_within_limit(self) -> None:
        """Large requests can take a pool past its share."""
        if self._table.built and not self._shrinking and self._budget.room_for_programs() < 0:
            self._shrinking = True
            self.add_job(self._evict(self._eviction.shrink))

    def after_cold_run(self) -> None:
        """Where cold runs have become rare, the engine need not keep the working memory of the largest."""
        last, self._cold_at = self._cold_at, perf_counter()
        if self._cold_at - last > _RARE_SECONDS and self._table.built and self.is_idle():
            self.add_job(self._evict(self._backend.trim))

    def _evict(self, evict: Callable[[], None]) -> Steps:
        self._shrinking = False
        evict()
        self._trim()
        yield None

    def consider(self, plan: Plan, wanted: Bucket, values: list[Any], gain: float) -> None:
        """After a request that would have been `gain` seconds quicker in another bucket than it had."""
        demand = wanted.demand
        demand.uses += wanted is not plan.bucket
        demand.gain += gain
        demand.lost += gain
        demand.delay -= 1
        if demand.delay > 0 or demand.uses < 2 or wanted.is_building or self.only_in_warmup:
            return
        # Where a build takes seconds, what is most wanted may have changed by its end.
        if self.pending >= (1 if self._traits.replans else _MOST_PENDING) or plan.epoch != self._table.epoch:
            return
        if self._pays(plan, wanted) and self._eviction.admits(wanted, self.pending):
            self.promote(wanted, values, cold=None if plan.compiled or self._options.named else plan)

    def _pays(self, plan: Plan, wanted: Bucket) -> bool:
        """A build is paid for once, by all the time lost so far. Its memory is paid for by recent requests."""
        gain, price = wanted.demand.gain, _PRICE * self._build_seconds
        if self._options.named:
            return True
        if plan.compiled is None:  # once requests mostly replay, a rare shape is not worth its memory
            is_cheap = not self._traits.replans and not (wanted.key.masked and self._table.built)
            is_worth_it = wanted.demand.lost >= price and gain >= min(price, self._table.worth_of(USUAL_BYTES))
            return is_worth_it or is_cheap or self._device.driver.is_host
        if gain < max(price, _LEAST_GAIN_SECONDS):
            return False
        wanted.demand.delay = CROWDED
        # Until it is fused too, a smaller bucket may be slower than the fused one that serves its requests now.
        times = _OVER_FUSED if plan.compiled.is_fused else 1
        return gain >= times * self._table.worth_of(max(USUAL_BYTES, plan.compiled.nbytes))

    def widen(self, bucket: Bucket, compiled: Compiled, values: list[Any]) -> None:
        """After a crowded moment. Short graphs leave most of a GPU idle; long ones only need their copies hidden."""
        compiled.crowding = 0
        most = 4 if not compiled.device_seconds else _MOST_LANES if compiled.device_seconds < _SHORT_SECONDS else 3
        if bucket is self.any_shape and (self._table.by_shape or self._traits.may_keep_state):
            return
        if (count := len(compiled.programs)) and self.is_idle():
            uses = sum(other.demand.uses for other in self._table.built)
            share = bucket.demand.uses / uses if uses and bucket is not self.any_shape else 1
            is_wanted = count < (self._options.lanes or min(most, max(2, 2 * most * share)))
            bucket.demand.delay -= CROWDED
            fits = compiled.nbytes <= self._budget.room_for_programs() and self._eviction.admits_another_lane(bucket)
            if is_wanted and fits and bucket.demand.delay <= 0:
                self.promote(bucket, values)

    def claim(self, bucket: Bucket) -> bool:
        with self._deciding:
            was_free = not bucket.is_building
            bucket.begin_build()
        return was_free

    def promote(self, bucket: Bucket, values: list[Any], *, cold: Plan | None = None) -> None:
        """`cold` is the plan of the request that asked. The build is dropped if another bucket serves it by then."""
        sample = snapshot(values)  # first, since Ctrl-C here would leave the bucket claimed
        if self.claim(bucket):
            self.add_job(self._build(bucket, sample, len(bucket.programs) + 1, cold))

    def _build(self, bucket: Bucket, sample: list[Any], lanes: int, cold: Plan | None) -> Steps:
        try:
            if cold is not None and self._table.is_served(cold):
                bucket.demand.lost = bucket.demand.gain = 0
                return
            yield from self.add_programs(bucket, [on_host(value) for value in sample], lanes)
        except Exception as error:
            log.debug("A build failed.", exc_info=error)
            bucket.fail(f"its build failed: {error}", is_own_fault=not self.was_interrupted(error))
            self._table.forget_plans()
        finally:
            self.end_build(bucket)
        self.challenges.review(bucket, sample)
        for listener in self.on_learning if bucket in self._table.built else ():
            listener()

    def prebuild(
        self, bucket: Bucket, lanes: int, make_up: Callable[[], list[Array]], vet: Vet
    ) -> Generator[bool | None, None, bool]:
        """Whether it built the bucket. If not, the values may be to blame, so the next request may try its own."""
        if not self._eviction.admits(bucket, self.pending) or not self.claim(bucket):
            return False
        try:
            yield from self.add_programs(bucket, sample := make_up(), lanes, vet)
        except HeadraceError as error:
            self.was_interrupted(error)
            if not bucket.programs:
                bucket.put_off(f"it could not be built ahead of a request: {error}", 0)
        finally:
            if not bucket.programs:
                bucket.demand.uses, bucket.demand.delay = max(1, bucket.demand.uses), 0
            self.end_build(bucket)
        if bucket.programs:
            self.challenges.review(bucket, sample)
        return bool(bucket.programs)

    def add_programs(self, bucket: Bucket, sample: list[Array], lanes: int, vet: Vet | None = None) -> Steps:
        """A rewriting that fails leaves the model as it is, and a capture that fails leaves an eager program."""
        build, rewrites = self.start_build(bucket, sample)
        while len(bucket.programs) < max(lanes, self._options.lanes or 1):
            try:
                if not (yield from self._add_program(bucket, build, rewrites, vet)):
                    break
            except CaptureInterruptedError:
                raise
            except (RewriteError, CaptureError) as error:
                if isinstance(error, RewriteError) and build.discard_saved():
                    continue
                if vet is not None or bucket.programs or bucket.refusal is not None or bucket is self.any_shape:
                    raise
                log.debug("A bucket was refused.", exc_info=error)
                if rewrites and not bucket.key.masked and self._traits.capture_obstacle is None:
                    rewrites = False
                    continue
                self._refuse(bucket, error)
                rewrites = bool(bucket.key.masked)
                if not self._traits.replans or (rewrites and isinstance(error, RewriteError)):
                    break

    def start_build(self, bucket: Bucket, sample: list[Array]) -> tuple[Build, bool]:
        """The build, and whether it rewrites the model."""
        key, traits = bucket.key, self._traits
        if bucket is self.any_shape:
            return Build(self._backend, self._pools, self._options, Key(tuple(a.shape for a in sample)), sample), False
        masked, filled = set(key.masked), []
        for index, (array, shape, fill) in enumerate(zip(sample, key.shapes, self._fills(key), strict=True)):
            sizes = tuple(array.shape[axis] if (index, axis) in masked else size for axis, size in enumerate(shape))
            filled.append(pad(array, sizes, fill.axes, fill.number(array.dtype)))
        may_gain = traits.folds or traits.capture_obstacle is not None
        rewrites = bool(masked) or (may_gain and self._table.limits.obstacle is None and bucket.refusal is None)
        return Build(self._backend, self._pools, self._options, key, filled), rewrites and traits.rewriter is not None

    def _fills(self, key: Key) -> list[Fill]:
        return (self._table.padding(key.guards) or self._table.declared).fills

    def _add_program(
        self, bucket: Bucket, build: Build, rewrites: bool, vet: Vet | None
    ) -> Generator[bool | None, None, bool]:
        table, key, started, is_new = self._table, bucket.key, perf_counter(), bucket.compiled is None
        if bucket is self.any_shape or (compiled := bucket.compiled) is None:
            rewritten, obstacle = (
                build.rewrite(table.guards.arrays(key.guards, key.shapes)) if rewrites else (None, None)
            )
            compiled = build.compiled(rewritten, self._fills(key))
            if obstacle is not None and table.limits.obstacle is None and bucket.refusal is None:
                if key.guards or table.built:  # other values or sizes may take another branch
                    raise CaptureError(obstacle)
                self._stop_capturing(obstacle)
        captures = table.limits.obstacle is None and bucket.refusal is None and bucket is not self.any_shape
        if not captures and (self._traits.opaque or not (bucket is self.any_shape or table.by_shape)):
            return False
        verifies = is_new and (compiled.rewritten is not None or not self.builds)
        if not is_new:
            self._eviction.narrow()
        lane = self._lane_for(bucket) if captures else None
        steps = partial(build.program, compiled, lane, verifies=verifies)
        making = self.challenges.first_program(bucket, compiled, steps) if is_new and captures else steps()
        program = yield from _timed(making, seconds := [perf_counter() - started])
        seconds[0] += build.compile_seconds
        try:
            was_evicted = not is_new and bucket.compiled is None
            if was_evicted or (captures and table.limits.obstacle is not None):  # either happened meanwhile
                raise _Dropped
            if vet is not None:
                vet(build, program, compiled)
            shapes, padding = {name: place.shape for name, place in compiled.outputs.items()}, table.padding(key.guards)
            if padding and bucket is not self.any_shape and (name := padding.misfit(key.shapes, shapes)):
                raise HeadraceError(f"output {name!r} does not have the size that slicing expects")
            if not self._eviction.find_room(bucket, program):
                raise _Dropped
        except BaseException as error:
            program.close()
            if isinstance(error, _Dropped):
                return False
            raise
        bucket.publish(bucket.compiled or compiled, program)
        if is_new:
            if not self.builds and (opaque := self._traits.opaque):
                start_lookout(opaque, self.notice_obstacle, lambda: table.limits.obstacle is None and not self.closed)
            self.builds, self._build_seconds = self.builds + 1, seconds[0]
            table.set_built([*table.built, bucket])
            log.info("Built %s in %.2f s and %s.", table.describe(key), seconds[0], format_bytes(held_by([program])))
        self._eviction.recount()
        return True

    def _lane_for(self, bucket: Bucket) -> Lane:
        """The least busy one that it is not on. Only a bucket that has been crowded adds a lane to the session."""
        if self._traits.keeps_cache:
            return self.any_shape.programs[0].lane
        loads = dict.fromkeys(self.lanes, 0.0)
        for other in self._table.built:
            for program in (programs := other.programs):
                if program.lane in loads:
                    loads[program.lane] += other.demand.uses / len(programs)
        for program in bucket.programs:
            loads.pop(program.lane, None)
        if loads and not (bucket.programs and len(self.lanes) < (self._options.lanes or _MOST_LANES)):
            return min(loads, key=loads.__getitem__)
        self.lanes.append(Lane(self._device.stream()))
        return self.lanes[-1]

    def _refuse(self, bucket: Bucket, error: HeadraceError) -> None:
        """A few refusals with no success tell that the model is the cause, unless the requests were empty or tiny."""
        table, key = self._table, bucket.key
        obstacle = None if key.masked or key.guards else self._traits.capture_obstacle
        bucket.refuse(str(error) if obstacle in (None, str(error)) else f"{obstacle} ({error})")
        blames_sample = not has_values(key.shapes) or (isinstance(error, RewriteError) and error.blames_sample)
        if not (blames_sample and (key.masked or self._traits.compiler)):
            self._refused = [*self._refused[-16:], key]
        alike = [other for other in self._refused if other.masked == key.masked]
        graphs = [other.key for other in table.built if other.refusal is None]
        if len(alike) >= _TRIES and not any(other.masked == key.masked for other in graphs):
            if key.masked and (padding := table.padding(key.guards)):
                padding.give_up(key.masked, str(error))
            elif not graphs and table.limits.obstacle is None:
                self._stop_capturing(str(error))
        table.forget_plans()

    def end_build(self, bucket: Bucket) -> None:
        self.notice_obstacle()
        bucket.end_build()
        if (bucket.key.masked or self._traits.rivals) and self.pending <= 1:
            self._backend.trim()
        self._trim()

    def _trim(self) -> None:
        try:
            self._pools.pinned.trim(wait=True)
            self._pools.device.trim(wait=True)
        except HeadraceError as error:
            log.debug("Memory was not given back after a build: %s", error)

    def was_interrupted(self, error: Exception) -> bool:
        if (is_interrupted := isinstance(error, CaptureInterruptedError)) and not self._warned:
            self._warned = True
            log.warning(
                "Another thread's device-wide wait spoiled a capture, and probably failed itself. The build will "
                'be tried again. With graphs="warmup", captures happen only inside warmup().'
            )
        return is_interrupted

    def close(self) -> None:
        with self._deciding:
            self.closed = True
        builder.forget(self)
        self.pending, self.on_learning = 0, []
        self._eviction.evict([*self._table.built, self.any_shape])
        self.lanes = []


class _Dropped(Exception):
    """A sound program that is not wanted after all."""


def _timed(steps: Generator[bool | None, None, Program], seconds: list[float]) -> Generator[bool | None, None, Program]:
    """Add to `seconds` the time of the steps themselves, without their waits for a turn."""
    try:
        while True:
            started = perf_counter()
            try:
                step = next(steps)
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]
            finally:
                seconds[0] += perf_counter() - started
            yield step
    finally:
        steps.close()
