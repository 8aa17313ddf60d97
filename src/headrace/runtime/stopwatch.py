"""Where the time of a request goes, from device events around a few of the real ones."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import pairwise
from statistics import median
from time import perf_counter

from headrace.device.device import Device
from headrace.device.stream import Stream
from headrace.drivers.protocol import Handle
from headrace.errors import HeadraceError
from headrace.runtime.outputs import OnDevice, Timing
from headrace.runtime.program import Mark

_KEPT = 8
"""The gap between timed requests doubles with each that is kept, so it ends at 256."""


class Timings:
    """The latest timed requests of one bucket."""

    def __init__(self) -> None:
        self.kept: tuple[Timing, ...] = ()
        self.countdown = 0
        """Requests until the next is timed."""


class Stopwatch:
    """It times one request at a time, and never waits: events are read once they are done."""

    def __init__(self, device: Device) -> None:
        # Past the checker, so that a lucky look at these events does not stand in for a missing wait.
        self._driver, self._lock = device.ledger.driver, threading.Lock()
        self._events: list[Handle] = []
        self._unread: tuple[Timings, Timing, float] | None = None

    def time(self, timings: Timings, route: Callable[[Mark | None], OnDevice | None]) -> OnDevice | None:
        if not self._lock.locked():  # Ctrl-C after a bare `acquire` would leave it held
            with self._lock:
                if self._read():
                    return self._marked(timings, route)
        return route(None)

    def _marked(self, timings: Timings, route: Callable[[Mark], OnDevice | None]) -> OnDevice | None:
        clock: list[float] = []
        was_idle = False

        def mark(stream: Stream) -> None:
            nonlocal was_idle
            if len(self._events) == len(clock):
                self._events.append(self._driver.create_event(timed=True))
            self._driver.record(self._events[len(clock)], stream.handle)
            clock.append(perf_counter())
            if len(clock) == 2:  # an idle stream's first two events span the gathering too
                was_idle = self._driver.query(self._events[0])

        if (pending := route(mark)) is not None:
            pending.timing = timing = Timing(clock[0], gather=clock[1] - clock[0])
            self._unread = timings, timing, timing.gather if was_idle else 0
            timings.countdown = 2 ** len(timings.kept)
        return pending

    def _read(self) -> bool:
        """Hand the latest timing to its bucket. False while its request is still on the device."""
        if self._unread is not None:
            if not self._driver.query(self._events[-1]):
                return False
            (timings, timing, overlap), self._unread = self._unread, None
            loading, timing.compute, timing.download = (self._driver.elapsed(*p) for p in pairwise(self._events))
            timing.upload = max(0, loading - overlap)
            timings.kept = (*timings.kept[1 - _KEPT :], timing)
        return True

    def collect(self) -> None:
        with self._lock, suppress(HeadraceError):  # requests report a broken device
            self._read()

    def close(self) -> None:
        self.collect()
        with self._lock:
            self._unread = None
            while self._events:
                self._driver.destroy_event(self._events.pop())


def split(timings: Iterable[Timing]) -> dict[str, float]:
    """Median seconds by part. Waiting is the rest of the time until the caller had the results."""
    rows = []
    for timing in timings:
        row = {"gather": timing.gather, "upload": timing.upload, "compute": timing.compute, "download": timing.download}
        rows.append(row | {"waiting": max(0, timing.finished - timing.started - sum(row.values()))})
    return {part: median(row[part] for row in rows) for part in rows[0]}
