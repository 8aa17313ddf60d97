"""The buckets that are built, and which of them give way when there is no room."""

from collections.abc import Callable
from operator import attrgetter

from headrace.session.budget import Budget
from headrace.session.lanes import Bucket, Lane
from headrace.session.spares import Spares
from headrace.shapes.specs import format_bytes

MOST_BUCKETS = 64
_uses = attrgetter("uses")


class Roster:
    def __init__(self, budget: Budget) -> None:
        self.built: set[Bucket] = set()
        self._budget, self.spares = budget, Spares(budget)

    def admits(self, bucket: Bucket, pending: int) -> bool:
        """A newcomer must be clearly busier than what it displaces, or equal shapes would take turns forever."""
        built = list(self.built)
        size = bucket.lane_bytes or self._budget.lane_bytes // max(1, sum(len(other.lanes) for other in built))
        has_room = len(built) + pending < MOST_BUCKETS and size * (1 + pending) <= self._budget.room_for_lanes()
        if has_room or (built and not pending and bucket.uses >= 2 * min(map(_uses, built)) + 8):
            return True
        if not pending:
            full = len(built) >= MOST_BUCKETS
            bucket.reason = f"the {MOST_BUCKETS} buckets kept are as busy" if full else self._no_room(size)
            bucket.due = bucket.requests + 4
        return False

    def _no_room(self, size: int) -> str:
        return f"{self._budget.name} leaves no room for its {format_bytes(size)}"

    def find_room(self, bucket: Bucket, lane: Lane) -> bool:
        """Count the lane in, or else retire it. Only a bucket's first lane may displace others."""
        is_new = not bucket.lanes
        if self._make_room(lane.nbytes, is_new, lambda other: is_new and other.uses < bucket.uses):
            self._budget.lane_bytes += lane.nbytes
            self.spares.trim()
            return True
        lane.retire()
        bucket.reason, bucket.due = self._no_room(lane.nbytes), 2 * bucket.requests + 8
        bucket.lane_bytes //= 2  # the first build's count includes libraries that load only once
        return False

    def shrink(self) -> None:
        self._make_room(0, False, lambda _: True)
        self.spares.trim()

    def _make_room(self, size: int, for_a_bucket: bool, may_go: Callable[[Bucket], bool]) -> bool:
        victims, room = list[Bucket](), self._budget.room_for_lanes()
        for victim in sorted(filter(may_go, self.built), key=_uses):
            if size > room or len(self.built) - len(victims) + for_a_bucket > MOST_BUCKETS:
                victims.append(victim)
                room += sum(lane.nbytes for lane in victim.lanes)
        fits = size <= room and len(self.built) - len(victims) + for_a_bucket <= MOST_BUCKETS
        for victim in victims if fits or not size else ():
            self.retire(victim, "it was retired to make room", self.spares if for_a_bucket else None)
        return fits

    def retire(self, bucket: Bucket, reason: str | None = None, spares: Spares | None = None) -> None:
        lanes, bucket.lanes, bucket.reason = bucket.lanes, (), reason
        bucket.due = bucket.requests + 8
        self.built.discard(bucket)
        for lane in lanes:
            lane.retire(spares)
            self._budget.lane_bytes -= lane.nbytes
