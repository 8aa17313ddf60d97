"""How long requests take on each route, from their start until their results are handed over."""

import concurrent.futures
from collections import deque
from collections.abc import Callable
from math import ceil
from time import perf_counter
from typing import Any

from headrace.runtime.pending import Pending, Results
from headrace.runtime.route import Route

ROUTES = {Route.REPLAY: "replay", Route.EAGER: "eager", Route.COLD: "cold", Route.PLAIN: "plain", None: "merged"}
PERCENTS = (50, 90, 99)
KEYS = {f"{route}_p{percent}_us": (route, percent) for route in ROUTES.values() for percent in PERCENTS}
"""Their names in `stats()`."""
_KEPT = 1024
_STEP = 13
"""Once a route has `_KEPT` times, one request in this many is timed. A prime keeps out of step with batches."""


class _Times:
    """The latest times of one route. Threads share it without a lock, since a lost update only shifts the sample."""

    __slots__ = ("countdown", "seconds")

    def __init__(self) -> None:
        self.seconds: deque[float] = deque(maxlen=_KEPT)
        self.countdown = 0


class _Timed(Pending):
    """A request that notes its time if it ends well."""

    def __init__(self, pending: Pending, started: float, times: dict[Route | None, _Times]) -> None:
        self._pending, self._started, self._times = pending, started, times
        self.done, self.nbytes, self.waits = pending.done, pending.nbytes, pending.waits
        self.tensors, self.place = pending.tensors, pending.place

    def finish(self) -> Results:
        results = self._pending.finish()
        self._times[self._pending.route].seconds.append(perf_counter() - self._started)
        return results


class Latencies:
    """Stands in front of the function that starts a session's requests."""

    def __init__(self, start: Callable[[Any, Any, Any, bool], Pending]) -> None:
        self._start = start
        self._times = {route: _Times() for route in (*Route, None)}

    def start(self, feed: Any, want: Any, caller_stream: Any, blocks: bool) -> Pending:
        started = perf_counter()
        pending = self._start(feed, want, caller_stream, blocks)
        times = self._times[pending.route]
        if times.countdown > 0:
            times.countdown -= 1
            return pending
        seconds = times.seconds
        times.countdown = _STEP - 1 if len(seconds) == _KEPT else 0
        if pending.future is None:
            return _Timed(pending, started, self._times)

        def note(future: concurrent.futures.Future[Results]) -> None:
            if not future.cancelled() and future.exception() is None:
                seconds.append(perf_counter() - started)

        # The base's method calls back on the thread that completes the future.
        concurrent.futures.Future.add_done_callback(pending.future, note)
        return pending

    def note(self, route: Route | None, started: float) -> None:
        """For a request that did not pass through `start`, and has just ended well."""
        self._times[route].seconds.append(perf_counter() - started)

    def quantiles(self) -> dict[str, int]:
        """In microseconds, rounded up. They are 0 for a route that no request has taken."""
        ranked = {name: sorted(self._times[route].seconds.copy()) or [0.0] for route, name in ROUTES.items()}
        return {
            key: ceil(1e6 * ranked[route][ceil(len(ranked[route]) * percent / 100) - 1])
            for key, (route, percent) in KEYS.items()
        }
