"""The happens-before checker.

All threads are one host, because the locks and queues between them cannot be seen. Whatever the host has seen finish
precedes all that is done or queued afterwards, so only accesses that it has not yet seen finish need to be kept.
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from headrace.check.observer import Ledger, Observer, Work
from headrace.check.report import Access, Origin, Wait, race_in_words
from headrace.check.spans import Span, overlap
from headrace.check.watch import watch
from headrace.errors import RaceError

if TYPE_CHECKING:
    from headrace.drivers.protocol import Handle

MOST_ACCESSES = 4096
MOST_EVENTS = 16384
MOST_RACES = 16


@dataclass(eq=False)
class _Stream:
    """What the checker knows of one stream: its clock and its recent accesses."""

    name: str
    tick: int
    """Counts the work queued."""
    seen: int = 0
    """The tick up to which the host knows it to be done."""
    after: Clock = field(default_factory=dict)
    accesses: deque[Access] = field(default_factory=deque)


Clock = dict[_Stream, int]
"""A vector clock, without the entries that the host has seen."""


@dataclass(slots=True)
class _Record:
    """What an event stands for since it was last recorded."""

    clock: Clock
    is_excused: bool
    """Whether a wait for it is never called needless: it may follow work that cannot be seen."""
    was_seen: bool = False


class Checker(Observer):
    """Reports two accesses to the same memory, one of them a write, that nothing puts in order."""

    def __init__(self, logs: bool = False) -> None:
        self.races: list[RaceError] = []
        self.forgotten = 0
        """Accesses and events dropped to bound the history. A race with one of them is missed."""
        self._logs = logs
        self._streams: WeakKeyDictionary[Ledger, dict[int, _Stream]] = WeakKeyDictionary()
        self._busy: dict[_Stream, None] = {}
        self._records: dict[int, _Record] = {}
        self._waits: dict[tuple[str, str], Wait] = {}

    @property
    def needless_waits(self) -> list[Wait]:
        """Each line with a wait that ordered nothing, because all the work before its event was ordered already."""
        return sorted((wait for wait in list(self._waits.values()) if wait.needless), key=lambda wait: -wait.needless)

    @property
    def history(self) -> int:
        """The accesses now kept."""
        return sum(len(stream.accesses) for stream in list(self._busy))

    @contextmanager
    def on_stream(self, ledger: Ledger, stream: int, work: Work) -> Iterator[None]:
        self._access(self._stream(ledger, stream), work.name, work.reads, work.writes)
        yield
        if work.made:
            for span in work.made:
                self.renewed(span)
            self._access(self._stream(ledger, stream), work.name, (), work.made)

    @contextmanager
    def on_host(self, work: Work) -> Iterator[None]:
        if self._busy and (work.reads or work.writes):
            self._access(None, work.name, work.reads, work.writes)
        yield

    def created(self, ledger: Ledger, stream: int) -> None:
        self._stream(ledger, stream, tick=0)

    def replaced(self, ledger: Ledger, stream: int, successor: int) -> None:
        with watch.lock:
            state = self._stream(ledger, stream)
            self._streams[ledger][successor] = state

    def recorded(self, ledger: Ledger, stream: int | None, event: Handle) -> None:
        with watch.lock:
            clock: Clock = {}
            for one in (
                list(self._streams.get(ledger, {}).values()) if stream is None else [self._stream(ledger, stream)]
            ):
                _join(clock, {**one.after, one: one.tick})
            self._records.pop(id(event), None)
            self._records[id(event)] = _Record(clock, is_excused=stream not in ledger.streams)
            if len(self._records) > MOST_EVENTS:  # taking it as done can hide a race, but not invent one
                self.forgotten += self._finish(self._records.pop(next(iter(self._records))).clock)

    def stream_waited(self, ledger: Ledger, stream: int, event: Handle) -> None:
        with watch.lock:
            if (record := self._records.get(id(event))) is not None:
                waiter = self._stream(ledger, stream)
                waiter.after = {other: tick for other, tick in waiter.after.items() if tick > other.seen}
                others = {other: tick for other, tick in record.clock.items() if other is not waiter}
                self._count_wait("stream", _join(waiter.after, others) or record.is_excused)

    def host_saw(self, event: Handle, waited: bool) -> None:
        with watch.lock:
            if (record := self._records.get(id(event))) is not None and not record.was_seen:
                record.was_seen = True  # asking again only fetches the work's error
                is_news = self._finish(record.clock)
                if waited:
                    self._count_wait("host", is_news or record.is_excused)

    def renewed(self, span: Span, ready: Handle | None = None) -> None:
        start, end = span.start, span.end
        with watch.lock:
            for stream in list(self._busy):
                stream.accesses = deque(a for a in list(stream.accesses) if a.end <= start or end <= a.start)
            if (record := self._records.get(id(ready))) is not None:
                record.is_excused = True

    def _stream(self, ledger: Ledger, handle: int, tick: int = 1) -> _Stream:
        """The first tick of a stream older than the check stands for its earlier work."""
        with watch.lock:
            streams = self._streams.setdefault(ledger, {})
            if handle not in streams:
                streams[handle] = _Stream(f"{ledger.stream_name(handle)} of {ledger.name}", tick)
            return streams[handle]

    def _access(self, stream: _Stream | None, name: str, reads: Sequence[Span], writes: Sequence[Span]) -> None:
        origin = Origin.here()
        with watch.lock:
            tick = stream.tick + 1 if stream else 0
            accesses = [
                Access(span.start, span.end, is_write, span, tick, name, origin)
                for is_write, spans in ((False, reads), (True, writes))
                for span in spans
                if span.nbytes
            ]
            for other in list(self._busy):
                if other is not stream:
                    self._compare(accesses, stream, other)
            if stream is not None:
                stream.tick = tick
                stream.accesses += accesses
                self._busy[stream] = None
                self._bound()

    def _compare(self, accesses: list[Access], stream: _Stream | None, other: _Stream) -> None:
        known = stream.after.get(other, 0) if stream else 0
        for earlier in reversed(list(other.accesses)):
            if earlier.tick <= known:
                return
            for later in accesses:
                may_clash = earlier.start < later.end and later.start < earlier.end and (earlier.writes or later.writes)
                if may_clash and (shared := overlap(earlier.span, later.span)):
                    self._raise(race_in_words(earlier, other.name, later, stream.name if stream else None, shared))

    def _raise(self, message: str) -> None:
        if len(self.races) < MOST_RACES:
            self.races.append(RaceError(message))  # the one that is raised would keep its frames' memory alive
            if self._logs:
                logging.getLogger("headrace").error("HEADRACE_CHECK found a race: %s", message)
        raise RaceError(message)

    def _bound(self) -> None:
        excess = self.history - MOST_ACCESSES
        while excess > 0:
            oldest = next(iter(self._busy))
            if oldest.accesses:
                oldest.accesses.popleft()
                self.forgotten, excess = self.forgotten + 1, excess - 1
            else:
                del self._busy[oldest]

    def _finish(self, clock: Clock) -> bool:
        """Whether any of it is news to the host."""
        news = [(stream, tick) for stream, tick in clock.items() if tick > stream.seen]
        for stream, tick in news:
            stream.seen = tick
            while stream.accesses and stream.accesses[0].tick <= tick:
                stream.accesses.popleft()
            if not stream.accesses:
                self._busy.pop(stream, None)
        return bool(news)

    def _count_wait(self, waiter: str, orders: bool) -> None:
        key = waiter, Origin.here().asker()
        wait = self._waits.setdefault(key, Wait(*key))
        wait.count += 1
        wait.needless += not orders


def _join(clock: Clock, other: Clock) -> bool:
    """Whether `clock` grew."""
    news = {stream: tick for stream, tick in other.items() if tick > max(stream.seen, clock.get(stream, 0))}
    clock.update(news)
    return bool(news)


@contextmanager
def check() -> Iterator[Checker]:
    """Check the order of all work on every device and thread, and raise `RaceError` where a wait is missing.

    The call that would race raises, and so does the end of the block if that error did not get there.
    """
    checker, escaped = Checker(), None
    try:
        watch.add(checker)
        yield checker
    except BaseException as error:
        escaped = error
        raise
    finally:
        watch.remove(checker)
        if checker.races and not isinstance(escaped, RaceError | KeyboardInterrupt):
            raise checker.races[0]
