"""Building a bucket again on other kernels, and swapping them in if the contest prefers them."""

import logging
from collections.abc import Callable, Generator
from concurrent.futures import Future
from math import inf
from typing import Any, Protocol

from headrace.backends.protocol import Kernels, Traits
from headrace.buckets.bucket import Bucket, Compiled
from headrace.buckets.build import Build
from headrace.buckets.builder import Steps, builder
from headrace.buckets.contest import Contest
from headrace.buckets.eviction import Eviction
from headrace.buckets.table import Table
from headrace.errors import CaptureInterruptedError, EngineError, HeadraceError, RewriteError
from headrace.runtime.program import Program
from headrace.runtime.request import on_host, snapshot
from headrace.shapes.specs import Array

Making = Generator[bool | None, None, Program]
_TIMED_ROUNDS = 3
log = logging.getLogger("headrace")


class Building(Protocol):
    """The scheduler, as far as a challenge needs it."""

    def add_job(self, steps: Steps) -> None: ...
    def claim(self, bucket: Bucket) -> bool: ...
    def start_build(self, bucket: Bucket, sample: list[Array]) -> tuple[Build, bool]: ...
    def add_programs(self, bucket: Bucket, sample: list[Array], lanes: int) -> Steps: ...
    def end_build(self, bucket: Bucket) -> None: ...
    def was_interrupted(self, error: Exception) -> bool: ...


class Challenges:
    """It does nothing for a backend with one set of kernels."""

    def __init__(self, scheduler: Building, table: Table, eviction: Eviction, traits: Traits) -> None:
        self._scheduler, self._table, self._eviction = scheduler, table, eviction
        self.contest = Contest(traits.rivals, table, traits.replans) if traits.rivals else None
        self._under_way: dict[Bucket, object] = {}
        self.urgent: set[Bucket] = set()
        """Those whose challenge a warm-up waits for."""
        self.only_urgent = table.declared.options.graphs == "warmup"

    def first_program(self, bucket: Bucket, compiled: Compiled, make: Callable[[], Making]) -> Making:
        """On the best kernels that can run the bucket."""
        failures: list[tuple[Kernels, HeadraceError]] = []
        if self.contest is None:
            return (yield from make())
        for kernels in self.contest.candidates(compiled):
            compiled.kernels = kernels
            try:
                if kernels is compiled.fused:
                    if not (imported := kernels.prepare()).done():
                        yield from builder.until(imported)
                    imported.result()
                program = yield from make()
            except CaptureInterruptedError:
                raise
            except HeadraceError as error:  # If the sample is to blame, they all fail, and none is noted.
                failures.append((kernels, error))
                continue
            for failure in failures:
                self.contest.note_failure(bucket, *failure)
            if compiled.is_proven:
                self.contest.note_fused(compiled)
            return program
        raise failures[-1][1]

    def review(self, bucket: Bucket, values: list[Any]) -> None:
        """After its build, and when a request reaches its `review_at`. A challenger is checked on these values."""
        if (contest := self.contest) is None or bucket in self._under_way:
            bucket.demand.review_at = inf
        elif (old := bucket.compiled) and (kernels := contest.challenger(bucket, old)) is not None:
            is_urgent, sample = contest.is_urgent(kernels), snapshot(values)
            if self.only_urgent and not is_urgent:
                contest.note_setback()
            elif self._under_way.setdefault(bucket, sample) is sample:  # Two requests may have come this far.
                self._scheduler.add_job(self._prepare(contest, bucket, old, kernels, sample, is_urgent))

    def _prepare(
        self, contest: Contest, bucket: Bucket, old: Compiled, kernels: Kernels, sample: list[Any], is_urgent: bool
    ) -> Steps:
        """The builder goes on with other jobs while an import or a compile runs."""
        if is_urgent:
            self.urgent.add(bucket)
        try:
            sample, prepared = list(map(on_host, sample)), kernels.prepare()
        except Exception as error:  # The challenge must still end, since a warm-up may wait for it.
            (prepared := Future()).set_exception(error)
        challenge = self._challenge(contest, bucket, old, kernels, sample, prepared)
        prepared.add_done_callback(lambda _: self._scheduler.add_job(challenge))
        yield None

    def _challenge(
        self,
        contest: Contest,
        bucket: Bucket,
        old: Compiled,
        kernels: Kernels,
        sample: list[Array],
        prepared: Future[None],
    ) -> Steps:
        """A bucket that was evicted and built anew since `old` has another rewriting, which these were not made for."""
        delay = 0
        try:
            if isinstance(failure := prepared.exception(), Exception):
                contest.note_failure(bucket, kernels, failure)
            elif bucket.compiled is old and self._scheduler.claim(bucket):
                try:
                    yield from self._swap(contest, bucket, old, kernels, sample)
                finally:
                    self._scheduler.end_build(bucket)
        except Exception as error:
            log.debug("A challenge failed.", exc_info=error)
            # The engine itself rejects the sample, or another thread spoiled the capture.
            if isinstance(error, EngineError) or self._scheduler.was_interrupted(error):
                delay = 8 + bucket.demand.requests // 4
            else:
                contest.note_failure(bucket, kernels, error)
        finally:
            if kernels.name not in bucket.verdicts:
                contest.note_setback()
            del self._under_way[bucket]
            self.urgent.discard(bucket)
            bucket.demand.review_at = bucket.demand.requests + delay
        yield None

    def _swap(self, contest: Contest, bucket: Bucket, old: Compiled, kernels: Kernels, sample: list[Array]) -> Steps:
        new, (present, *others) = Compiled(old.packing, old.rewritten), old.programs
        new.kernels, new.fused = kernels, old.fused
        build = self._scheduler.start_build(bucket, sample)[0]
        program = yield from build.program(new, present.lane, verifies=True)
        try:
            if bucket.compiled is not old:  # It was evicted meanwhile.
                return
            if new.outputs != old.outputs:
                raise RewriteError("they give an output another shape or type")
            if not self._eviction.has_room_to_swap(bucket, program):
                raise HeadraceError("memory_limit leaves no room for them")
            # They take turns, so that a busy moment on the device counts against both.
            times = [(build.time(present, old), build.time(program, new)) for _ in range(_TIMED_ROUNDS)]
            old.device_seconds, new.device_seconds = map(min, zip(*times, strict=True))
            if not contest.prefers(bucket, old, new, present.nbytes - program.nbytes):
                return
            retired = bucket.swap(new, program)
        finally:
            if bucket.compiled is not new:
                program.close()
        self._table.forget_plans()
        for each in retired:
            each.close()
        self._eviction.recount()
        log.info("Built %s again: %s.", self._table.describe(bucket.key), bucket.verdicts[kernels.name])
        yield from self._scheduler.add_programs(bucket, sample, 1 + len(others))
