"""Memory that remembers the work that uses it, so that it outlives that work."""

from __future__ import annotations

from collections import deque

from headrace.device.base import BaseDevice
from headrace.device.stream import Event, Stream, no_capture

Uses = dict[Stream | None, Event | None]
"""For each stream that uses some memory, an event after that use.

A user writes None first and the event afterwards, so that work queued just before an exception is not forgotten.
The key None stands for the streams of other libraries.
"""


def is_unused(uses: Uses, device: BaseDevice, ordered_on: Stream | None = None) -> bool:
    """Whether every use is over, apart from those that the order of `ordered_on` covers."""
    for stream, event in uses.items():
        if stream is ordered_on and stream is not None:
            continue
        if event is None:
            if stream is None and not no_capture.acquire(blocking=False):
                return False
            try:
                event = uses[stream] = Event(stream.device if stream else device, stream)
            finally:
                if stream is None:
                    no_capture.release()
        if not (event.finished or event.done()):
            return False
    return True


def last_uses(uses: Uses) -> list[Event]:
    """An event after each use on a stream that we know."""
    return [event or stream.record() for stream, event in list(uses.items()) if stream is not None]


def forget_finished(uses: Uses) -> None:
    """Keeps long-lived memory from collecting an entry for every stream that ever used it."""
    if len(uses) < 8:
        return
    for stream, event in list(uses.items()):
        if event is not None and event.done() and (latest := uses.pop(stream, event)) is not event:
            uses.setdefault(stream, latest)  # another thread used it meanwhile


class Memory:
    """An address, and the last use of it on each stream."""

    __slots__ = ("address", "uses")
    address: int
    uses: Uses


class Lent(Memory):
    """Another library's memory, of which we have only the address. It may be freed as soon as a request returns."""

    __slots__ = ("_owner",)

    def __init__(self, address: int, owner: object = None) -> None:
        self.address, self.uses, self._owner = address, {}, owner


class Borrowed(Memory):
    """Another library's memory. Its owner is kept until our work on it is over."""

    __slots__ = ("_owner", "_waiting", "read_only")

    def __init__(self, address: int, owner: object, waiting: deque[tuple[Uses, object]]) -> None:
        self.address, self.uses, self._owner, self._waiting = address, {}, owner, waiting
        self.read_only = False

    def __del__(self) -> None:
        if not all(event is not None and event.finished for event in self.uses.values()):
            self._waiting.append((self.uses, self._owner))
