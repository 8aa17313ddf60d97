"""The quickest way to answer a request that has no graph.

No way is best for all models. After a change of shape cuDNN can plan for seconds, and a small model with many steps
is quicker on the CPU. So each way is timed on the session's own requests, by size, and the losers are tried again now
and then, at a cost of about 2% of the time.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Generator, Mapping
from functools import partial
from statistics import fmean
from time import perf_counter
from typing import Any

from headrace.backends.protocol import Backend, Call
from headrace.errors import EngineError, HeadraceError
from headrace.runtime.pending import Results
from headrace.runtime.plain import call_engine
from headrace.runtime.request import Want

ON_CPU, OWN_CALL, STAGED = "on the CPU", "by the engine's own call", "staged"
_PATIENCE = 50
"""A way is tried again when requests have taken this many times what trying it will lose."""
_FIRST_LOOK_SECONDS = 0.5
"""A session whose requests spend less than this without a graph never loads the model for another way."""
_LONGEST_DETOUR_SECONDS = 0.02
"""A way that would lose more than this on a request is tried in the background, on a copy."""
_TRIAL = 4
"""Requests in a row. The first wakes threads and fills caches, and is not counted."""
_KEPT = 6


class Way:
    """One way to run a request, and what it has cost lately."""

    def __init__(self, name: str, call: Call | None) -> None:
        """Without a `call` it is the session's own staging."""
        self.name, self.call = name, call
        self.runs = self.looks = 0
        self.tried_at = 0.0
        self._costs: defaultdict[int, deque[float]] = defaultdict(partial(deque, maxlen=_KEPT))
        """Seconds a byte, for sizes within each power of two."""

    def note(self, nbytes: int, seconds: float) -> None:
        self._costs[nbytes.bit_length()].append(seconds / max(1, nbytes))

    def seconds(self, nbytes: int) -> float | None:
        """What it is likely to take, by the nearest size that it has run."""
        size = nbytes.bit_length()
        nearest = min(list(self._costs), key=lambda known: abs(known - size), default=None)
        costs = () if nearest is None else tuple(self._costs[nearest])
        return fmean(costs) * max(1, nbytes) if costs else None


class Fallback:
    """The ways of one session. Threads share it without a lock, since a lost update only delays a choice."""

    def __init__(self, backend: Backend, is_idle: Callable[[], bool], add_job: Callable[[Any], None]) -> None:
        """The last two are the builder's."""
        traits, self._is_idle, self._add_job = backend.traits, is_idle, add_job
        self._staged, self._planned = Way(STAGED, None), Way(f"{STAGED}, at a shape that it has planned", None)
        self._cpu, self._own = Way(ON_CPU, backend.run_on_cpu), Way(OWN_CALL, backend.run)
        self._others = [self._cpu]
        if not traits.builds_each_shape:  # where it does, trying a shape would wait for a compiler
            self._others.append(self._own)
        self._other_calls = backend.other_calls
        self._offered: set[str] = set()
        self._replans, self._compiles = traits.replans, traits.builds_each_shape
        self._spent = self._looked = 0.0
        self.first_look_seconds = _FIRST_LOOK_SECONDS
        self._trial: list[Way] = []

    @property
    def cpu_runs(self) -> int:
        return self._cpu.runs

    def run(
        self,
        feed: Mapping[str, Any],
        want: Want,
        nbytes: int,
        staged: Callable[[], Results],
        is_planned: bool,
        explores: bool = True,
    ) -> Results:
        """`staged` runs it on the device. If it `is_planned`, that is on an instance which sees no other shape.

        Other ways are tried only after a request that `explores`.
        """
        own = self._planned if is_planned else self._staged
        way, is_counted = self._choose(own, nbytes)
        started = perf_counter()
        try:
            results = staged() if way.call is None else call_engine(way.call, feed, want)
        except EngineError:
            if way.call is None:
                raise
            results = staged()  # a bad request fails here too, with the device's own error
            self._others = [other for other in self._others if other is not way]
            return results
        seconds = perf_counter() - started
        if is_counted and (way.runs or way.looks):  # the first run also loads libraries
            way.note(nbytes, seconds)
        way.runs += 1
        way.tried_at = self._spent = self._spent + seconds
        if explores and not self._trial and not self._compiles:
            self._look_around(way, own, feed, want, nbytes)
        return results

    def _choose(self, own: Way, nbytes: int) -> tuple[Way, bool]:
        if trial := self._trial[-1:]:
            del self._trial[-1:]
            return trial[0] if trial[0].call else own, len(self._trial) < _TRIAL - 1
        if own.seconds(nbytes) is None and (own is self._planned or not self._replans):
            return own, True
        known = [(seconds, way) for way in (own, *self._others) if (seconds := way.seconds(nbytes)) is not None]
        if not known or self._compiles:
            return self._cpu if self._cpu in self._others and own is self._staged else own, True
        return min(known, key=lambda pair: pair[0])[1], True

    def _look_around(self, best: Way, own: Way, feed: Mapping[str, Any], want: Want, nbytes: int) -> None:
        if self._spent < self.first_look_seconds or (now := best.seconds(nbytes)) is None:
            return
        # They are first tried in the list's order. The engine's own call stays last, since it can plan for seconds.
        if new := [Way(name, call) for name, call in self._other_calls().items() if name not in self._offered]:
            self._offered.update(way.name for way in new)
            self._others = [*self._others[:1], *new, *self._others[1:]]
        for way in (*self._others, own):
            if way is best:
                continue
            seconds = way.seconds(nbytes)
            if seconds is None and way.call is None:  # it runs the same instance, so that tells if it is worth a try
                seconds = self._own.seconds(nbytes)
            loss = None if seconds is None else max(seconds - now, now / 10)
            if loss is not None and loss <= _LONGEST_DETOUR_SECONDS:
                if self._spent - way.tried_at >= _PATIENCE * _TRIAL * loss:
                    self._trial = [way] * _TRIAL
                    return
            # A try in the background shares the requests' cores and GIL, so all of its time counts as lost.
            elif way.call is not None and self._spent - way.tried_at >= _PATIENCE * (seconds or 0) and self._is_idle():
                copies = {name: array.copy() for name, array in feed.items()}
                self._add_job(self._look(way, way.call, copies, want, nbytes))
                return

    def _look(
        self, way: Way, call: Call, feed: Mapping[str, Any], want: Want, nbytes: int
    ) -> Generator[None, None, None]:
        started = perf_counter()
        try:
            call(feed, want.names)
        except HeadraceError:  # the request itself has run, so the model does not suit this way
            self._others = [other for other in self._others if other is not way]
        self._looked += (seconds := perf_counter() - started)
        if way.runs or way.looks:
            way.note(nbytes, seconds)
        way.looks, way.tried_at = way.looks + 1, self._spent
        yield None

    def explain(self) -> str | None:
        used = [f"{way.runs:,} {way.name}" for way in (self._staged, self._planned, *self._others) if way.runs]
        if not any(way.runs for way in self._others):
            return None
        text = f"Requests with no graph ran whichever way had been quickest for their size: {', '.join(used)}."
        if self._looked:
            text += f" They took {self._spent:,.1f} s, and trying others in the background took {self._looked:,.1f} s."
        return text
