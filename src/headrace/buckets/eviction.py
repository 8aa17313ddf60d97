"""Which built buckets give way when there is no room."""

import logging
from collections.abc import Callable, Iterable

from headrace.buckets.bucket import Bucket
from headrace.buckets.budget import Budget
from headrace.buckets.table import Table
from headrace.runtime.program import Program
from headrace.shapes.specs import format_bytes

MOST_BUCKETS = 64
MOST_EXTRA_PROGRAMS = 16
"""Beyond each bucket's first, unless `lanes` asks for more. Each takes as much memory as a bucket."""
REQUESTS_TO_REGAIN_A_LANE = 1 << 16
"""Moving a lane is a build. Without this wait, shapes that are busy in turn would pass lanes round for ever."""
log = logging.getLogger("headrace")


def held_by(programs: Iterable[Program]) -> int:
    """Their bytes on the device, with each arena and pool counted once."""
    programs = list(programs)
    arenas, pools = {program.arena for program in programs}, {program.pool for program in programs}
    shared = sum(arena.nbytes for arena in arenas if arena) + sum(pool.size for pool in pools if pool)
    return shared + sum(program.nbytes for program in programs)


class Eviction:
    """Keeps a table's programs within the budget. Only the builder's thread changes anything through it."""

    def __init__(self, table: Table, budget: Budget, any_shape: Bucket, added_weight_bytes: Callable[[], int]) -> None:
        self._table, self._budget, self._any_shape = table, budget, any_shape
        self._added_weight_bytes = added_weight_bytes

    def admits(self, bucket: Bucket, pending: int) -> bool:
        """A newcomer must be clearly busier than what it displaces, or equal shapes would take turns forever."""
        built, size = self._table.built, self.usual_bytes()
        if len(built) + pending < MOST_BUCKETS and size * (1 + pending) <= self._budget.room_for_programs():
            return True
        if pending:
            return False
        if built and bucket.demand.uses >= 2 * min(map(_uses, built)) + 8:
            return True
        full = f"at most {MOST_BUCKETS} buckets are kept, and it is not yet twice as busy as the least used"
        bucket.put_off(full if len(built) >= MOST_BUCKETS else self._no_room(size), 4)
        return False

    def admits_another_lane(self, bucket: Bucket) -> bool:
        if (donor := self._donor()) is None:
            return True
        if bucket.narrowed_at is not None and bucket.demand.requests - bucket.narrowed_at < REQUESTS_TO_REGAIN_A_LANE:
            return False
        return _uses(bucket) >= 2 * _uses(donor) + 8

    def narrow(self) -> None:
        """Make room for one more extra program."""
        if (donor := self._donor()) is not None:
            donor.narrow().close()
            self.recount()

    def _donor(self) -> Bucket | None:
        """The bucket that must give up a program for another to get one."""
        wide = [bucket for bucket in self._table.built if len(bucket.programs) > 1]
        is_full = sum(len(bucket.programs) - 1 for bucket in wide) >= MOST_EXTRA_PROGRAMS
        return min(wide, key=_uses) if is_full and self._table.declared.options.lanes is None else None

    def usual_bytes(self) -> int:
        """What one more program is likely to take."""
        sizes = [program.nbytes for bucket in self._table.built for program in bucket.programs]
        return sum(sizes) // max(1, len(sizes))

    def _no_room(self, size: int) -> str:
        return f"{self._budget.name} leaves no room for its {format_bytes(size)}; raise memory_limit"

    def find_room(self, bucket: Bucket, program: Program) -> bool:
        """Only a bucket's first program may displace others."""
        is_new = not bucket.programs
        if self._make_room([program], is_new, lambda other: is_new and _uses(other) < _uses(bucket)):
            return True
        bucket.put_off(self._no_room(held_by([program])), bucket.demand.requests + 8)
        return False

    def has_room_to_swap(self, bucket: Bucket, program: Program) -> bool:
        """Other kernels for a bucket displace no other bucket."""
        held = self._held([other for other in self._table.built if other is not bucket], [program])
        return held - self._budget.program_bytes <= max(0, self._budget.room_for_programs())

    def shrink(self) -> None:
        self._make_room([], False, lambda _: True)

    def _make_room(self, new: list[Program], is_a_bucket: bool, may_go: Callable[[Bucket], bool]) -> bool:
        capacity, kept = self._budget.room_for_programs() + self._budget.program_bytes, list(self._table.built)

        def fits() -> bool:
            return self._held(kept, new) <= capacity and len(kept) + is_a_bucket <= MOST_BUCKETS

        for victim in sorted(filter(may_go, kept), key=_uses):
            if not fits():
                kept.remove(victim)
        if (has_room := fits()) or not new:
            self.evict([bucket for bucket in self._table.built if bucket not in kept], "it was evicted to make room")
        return has_room

    def _held(self, buckets: Iterable[Bucket], more: Iterable[Program] = ()) -> int:
        programs = [program for bucket in (self._any_shape, *buckets) for program in bucket.programs]
        return held_by([*more, *programs]) + self._added_weight_bytes()

    def recount(self) -> None:
        self._budget.program_bytes = self._held(self._table.built)

    def evict(self, buckets: list[Bucket], reason: str | None = None) -> None:
        if buckets:
            for bucket in buckets if reason else ():
                log.info("Evicted %s, to make room.", self._table.describe(bucket.key))
            programs = [program for bucket in buckets for program in bucket.evict(reason)]
            self._table.set_built([bucket for bucket in self._table.built if bucket not in buckets])
            for program in programs:
                program.close()
            self.recount()


def _uses(bucket: Bucket) -> int:
    return bucket.demand.uses
