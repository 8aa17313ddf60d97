"""When queued work ran, from timed events around it, on the host's clock."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from headrace.drivers.protocol import Driver, Handle

MOST_UNREAD = 4096
_READ_FROM = 64
_REBASE_SECONDS = 1.0
"""A GPU gives elapsed time as a 32-bit float, which is too coarse over a long stretch."""


class _Unread(NamedTuple):
    """A pair of timed events that have yet to be read, and who wants their times."""

    start: Handle
    end: Handle
    report: Callable[[float, float], None]


class Timer:
    """Of one device. It waits for the device's work only in `close`."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._events: list[Handle] = []
        self._spare: list[Handle] = []
        self._unread: defaultdict[int, deque[_Unread]] = defaultdict(deque)
        self._bases: dict[int | None, tuple[Handle, float]] = {}
        """An event whose time is known: the first of all, and later one for each stream."""

    def start(self, stream: int) -> Handle | None:
        """None if too much of the stream's work is still to be read."""
        if not self._bases:
            self._bases[None] = self._now()
        if len(self._unread[stream]) >= _READ_FROM:
            self._read(stream)
        return self._record(stream) if len(self._unread[stream]) < MOST_UNREAD else None

    def stop(self, stream: int, start: Handle, report: Callable[[float, float], None]) -> None:
        """`report` is later given the work's start and its length."""
        self._unread[stream].append(_Unread(start, self._record(stream), report))

    def close(self, wait: bool) -> None:
        try:
            for stream, unread in list(self._unread.items()):
                if wait and unread:
                    self._driver.synchronize(unread[-1].end)
                self._read(stream)
        finally:
            while self._events:
                self._driver.destroy_event(self._events.pop())

    def _now(self) -> tuple[Handle, float]:
        idle = self._driver.create_stream()
        try:
            event = self._record(idle)
            self._driver.synchronize(event)
            return event, perf_counter()
        finally:
            self._driver.destroy_stream(idle)

    def _record(self, stream: int) -> Handle:
        if not self._spare:
            self._events.append(self._driver.create_event(timed=True))
            self._spare.append(self._events[-1])
        self._driver.record(event := self._spare.pop(), stream)
        return event

    def _read(self, stream: int) -> None:
        unread = self._unread[stream]
        while unread and self._driver.query(unread[0].end):
            start, end, report = unread.popleft()
            base, based_at = self._bases.get(stream) or self._bases[None]
            offset = self._driver.elapsed(base, start)
            report(based_at + offset, self._driver.elapsed(start, end))
            self._spare.append(end)
            if offset < _REBASE_SECONDS:
                self._spare.append(start)
                continue
            if stream in self._bases:
                self._spare.append(base)
            self._bases[stream] = start, based_at + offset
