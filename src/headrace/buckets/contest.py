"""Which kernels a model's buckets hold, where there is a choice.

Other kernels challenge a bucket's own once it has been busy for as long as getting them takes. The challenger is built,
checked and timed, and takes over only if it is better. The first such contest between two engines chooses the engine
for the model's later buckets. Fused kernels are made for each bucket.
"""

import logging
from collections.abc import Iterator
from math import inf

from headrace.backends.protocol import Kernels, Rivals
from headrace.buckets.bucket import Bucket, Compiled
from headrace.buckets.table import Table
from headrace.runtime.stopwatch import split

_LEAST_SHARE = 1 / 16
_FIRST_REVIEW, _REMATCH = 64, 4
_MOST_FAILURES = 3
log = logging.getLogger("headrace")


class Contest:
    """The choices of one session. It only decides, and `Challenges` builds."""

    def __init__(self, rivals: Rivals, table: Table, replans: bool) -> None:
        self._rivals, self._table, self._replans = rivals, table, replans
        self.engine = rivals.engines[0]
        """For new buckets."""
        self._is_chosen = len(rivals.engines) == 1
        self._fused_wins = self._fused_failures = 0
        self._is_comparing = False

    def candidates(self, compiled: Compiled) -> Iterator[Kernels]:
        """What a new bucket can be built on, the best first. Only a slow build is worth waiting for an import."""
        if (fuser := self._rivals.fuser) is not None and compiled.rewritten is not None:
            compiled.fused = fused = fuser.kernels(compiled.rewritten)
            is_promising = fused.has_won or (self._fused_wins and fused.is_ready())
            if is_promising and (fused.prepare().done() or self._replans):
                yield fused
        ready = [engine for engine in self._rivals.engines if engine.is_ready()]
        # Until they have been compared, the one that builds sooner gets requests off the cold route sooner.
        first = min(ready, key=lambda engine: engine.price) if self._replans and not self._is_chosen else self.engine
        yield from dict.fromkeys([first, *ready, *self._rivals.last_resorts])

    def challenger(self, bucket: Bucket, compiled: Compiled) -> Kernels | None:
        """The kernels whose turn has come. Otherwise it notes in the bucket when to ask again."""
        demand = bucket.demand
        demand.review_at = inf
        if compiled.kernels is None or compiled.rewritten is None or bucket.refusal is not None:
            return None
        if compiled.fused is not None and demand.requests >= bucket.rematch_at:
            bucket.verdicts.pop(compiled.fused.name, None)
            bucket.rematch_at = inf
        demand.review_at = bucket.rematch_at
        for kernels, price in self._prices(bucket, compiled):
            if (due := price and price * self._share(bucket) / _seconds_each(bucket)) <= demand.requests:
                self._is_comparing |= kernels is not compiled.fused
                demand.review_at = inf
                return kernels
            demand.review_at = min(demand.review_at, due, 2 * demand.requests + _FIRST_REVIEW)
        return None

    def _share(self, bucket: Bucket) -> float:
        """Of the session's time. Buckets that take turns are all busy for as long as the session is."""
        seconds = {other: other.demand.requests * _seconds_each(other) for other in (bucket, *self._table.built)}
        return max(_LEAST_SHARE, seconds[bucket] / total) if (total := sum(seconds.values())) else 1

    def _prices(self, bucket: Bucket, compiled: Compiled) -> Iterator[tuple[Kernels, float]]:
        """Each untried challenger, with the seconds that the bucket must have been busy."""
        fused = compiled.fused
        if compiled.is_fused:
            return
        if fused is not None and fused.name not in bucket.verdicts and self._fused_failures < _MOST_FAILURES:
            yield fused, 0 if self._rivals.compiles_at_once else fused.price
        for engine in self._rivals.engines:
            if engine is not compiled.kernels and engine.name not in bucket.verdicts:
                if self._is_chosen and engine is self.engine:
                    yield engine, 0
                elif not self._is_chosen and not self._is_comparing:
                    yield engine, 0 if self._replans and self._table.varied and not engine.is_ready() else engine.price

    def is_urgent(self, kernels: Kernels) -> bool:
        """Whether a warm-up waits for them."""
        return kernels not in self._rivals.engines and (self._rivals.compiles_at_once or not kernels.price)

    def prefers(self, bucket: Bucket, old: Compiled, new: Compiled, saved_bytes: int) -> bool:
        """A rarely used bucket may give up a little speed for much memory."""
        assert old.kernels is not None and new.kernels is not None
        loss, is_fused = new.device_seconds - old.device_seconds, new.is_fused
        times = f"{new.device_seconds * 1e6:,.0f} µs against {old.device_seconds * 1e6:,.0f}"
        bucket.verdicts[new.kernels.name] = f"{new.kernels.name} took {times} on {old.kernels.name}"
        bucket.verdicts.setdefault(old.kernels.name, "")
        if is_fused and loss < 0:
            self.note_fused(new)
        elif is_fused:  # They rarely lose, unless another process had the device meanwhile.
            bucket.rematch_at = _REMATCH * (bucket.demand.requests + _FIRST_REVIEW)
        elif not self._is_chosen:
            self._choose(new.kernels if loss < 0 else old.kernels)
        is_worth_it = new.kernels is self.engine and loss * bucket.demand.uses < self._table.worth_of(saved_bytes)
        return loss < 0 or is_worth_it

    def note_fused(self, compiled: Compiled) -> None:
        """Fused kernels have won. New buckets then start on PyTorch's, which take less memory until they are fused."""
        assert compiled.fused is not None
        compiled.fused.note_win()
        self._fused_wins += 1
        self._choose(self._rivals.engines[-1])

    def note_failure(self, bucket: Bucket, kernels: Kernels, error: Exception) -> None:
        bucket.verdicts[kernels.name] = verdict = f"{kernels.name} are not used, because {error}"
        log.log(logging.WARNING if self._rivals.compiles_at_once else logging.INFO, "For one bucket, %s.", verdict)
        if kernels not in self._rivals.engines:
            self._fused_failures += not self._fused_wins
        elif not self._is_chosen:
            self._choose(next(engine for engine in self._rivals.engines if engine is not kernels))

    def note_setback(self) -> None:
        """A challenge came to nothing, through no fault of its kernels."""
        self._is_comparing = False

    def _choose(self, engine: Kernels) -> None:
        if engine is not self.engine or not self._is_chosen:
            self.engine, self._is_chosen = engine, True
            for bucket in self._table.built:
                bucket.demand.review_at = 0


def _seconds_each(bucket: Bucket) -> float:
    """The first timed requests also load code and fill caches."""
    if len(kept := bucket.timings.kept) > 2:
        return sum(split(kept).values())
    return max(compiled.seconds if (compiled := bucket.compiled) else 0, 1e-6)
