"""Whether a cut pays. Each piece costs the host some time, which a small model may not win back.

So such a model is also timed whole, in the background, and requests then take whichever way is quicker for their size.
"""

from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

from headrace.backends.protocol import Call
from headrace.buckets.builder import Steps
from headrace.errors import HeadraceError
from headrace.runtime.fallback import Way
from headrace.runtime.request import Want

LARGEST_WEIGHTS = 16 << 20
"""A larger model is not tried whole, which would take a second copy of its weights."""
_FIRST_LOOK_SECONDS, _LATER = 0.5, 8
"""Of requests' time. Each further look comes this many times later."""
_PATIENCE, _TRIAL = 50, 4
"""Pieces that have lost get this many requests in a row, for about 2% of the time."""


class Payoff:
    """The ways to run a request from host to host. Threads share it without a lock, as they do a `Fallback`."""

    def __init__(self, calls: Mapping[str, Call], add_job: Callable[[Steps], None]) -> None:
        self._pieces, self._add_job = Way("in pieces", None), add_job
        self.ways = [Way(name, call) for name, call in calls.items()]
        self._spent, self._look_at, self._trial = 0.0, _FIRST_LOOK_SECONDS, 0
        self._is_close = False
        """Whether a look has found another way that might win."""

    def choose(self, nbytes: int) -> Way | None:
        """None for the pieces."""
        if not self._is_close or (own := self._pieces.seconds(nbytes)) is None:
            return None
        seconds, way = min(((w.seconds(nbytes) or own, w) for w in self.ways), key=lambda p: p[0], default=(own, None))
        if seconds >= own:
            return None
        if self._spent - self._pieces.tried_at >= _PATIENCE * _TRIAL * own:
            self._trial = _TRIAL
        if self._trial > 0:
            self._trial, self._pieces.tried_at = self._trial - 1, self._spent
            return None
        return way

    def note(self, way: Way | None, feed: Mapping[str, Any], want: Want, nbytes: int, seconds: float) -> None:
        """After a request that ran this way, or in pieces none of which was cold."""
        way = way or self._pieces
        way.note(nbytes, seconds)
        way.runs += 1
        way.tried_at = self._spent = self._spent + seconds
        if self._spent >= self._look_at:
            self._look_at = _LATER * self._spent
            self._add_job(self._look({name: array.copy() for name, array in feed.items()}, want, nbytes, seconds))

    def _look(self, feed: Mapping[str, Any], want: Want, nbytes: int, to_beat: float) -> Steps:
        for way in list(self.ways):
            assert way.call is not None
            try:
                for _ in range(1 if way.looks else 2):  # the first run also loads the model
                    started = perf_counter()
                    way.call(feed, want.names)
                    seconds = perf_counter() - started
            except HeadraceError:  # the request itself has run, so the model does not suit this way
                self.ways.remove(way)
                continue
            way.note(nbytes, seconds)
            way.looks += 1
            self._is_close |= seconds < to_beat
            yield None

    def explain(self) -> str | None:
        used = ", ".join(f"{way.runs:,} {way.name}" for way in self.ways if way.runs)
        return f"Where that had been quicker than its pieces, requests ran the model whole: {used}." if used else None
