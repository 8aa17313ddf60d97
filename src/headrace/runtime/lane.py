"""A lane runs one request at a time. A session has a few, and all its buckets share them."""

import threading
import weakref
from collections.abc import Callable
from functools import cached_property

from headrace.device.batch import Batch
from headrace.device.pool import Pools
from headrace.device.stream import Event, Stream

_LARGEST_PINNED = 8 << 20


class Arena:
    """The block that a lane's graphs read their inputs from and write their outputs to. It lives as long as they do."""

    def __init__(self, pools: Pools, size: int) -> None:
        self.block = pools.device.take(size)
        self.size = self.block.block.size
        is_small = self.size <= _LARGEST_PINNED
        self.pinned = pools.pinned.take(self.size) if is_small else None
        """Its twin on the host, for prepared requests."""
        self.nbytes = self.size * (1 + is_small)


class Lane:
    """A stream, an arena and the event of the last request. Each request follows the one before, so they can share."""

    def __init__(self, stream: Stream) -> None:
        self.stream = self.on = stream
        self.last: Event | None = None
        """After the latest request, which ran on the stream `on`. None until that request is wholly queued."""
        self.caller: Stream | None = None
        """The caller's stream that picked this lane last. Its requests follow each other, so they need no other."""
        self.lock = threading.Lock()
        self.turn = 0
        self._arena: Callable[[], Arena | None] = lambda: None

    @cached_property
    def build_stream(self) -> Stream:
        """Where its graphs are warmed and recorded, so that a build holds up no request."""
        stream: Stream = self.stream.device.stream()
        return stream

    def arena(self, size: int, pools: Pools) -> Arena:
        """A graph cannot be moved, so a larger one gets a new arena. Doubling keeps the old ones small beside it."""
        if (arena := self._arena()) is None or arena.size < size:
            arena = Arena(pools, size if arena is None else max(size, 2 * arena.size))
            self._arena = weakref.ref(arena)
        return arena

    def move_to(self, stream: Stream, batch: Batch) -> None:
        """Start a request on `stream`, after the lane's last one. The caller holds the lock, and then sets `last`."""
        if self.on is not stream:
            batch.wait(self.last or self.on.record())
        self.on, self.last = stream, None
