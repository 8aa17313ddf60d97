"""Stream-ordered pools of device and pinned memory."""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from headrace.device.base import BaseDevice
from headrace.device.host import host_array
from headrace.device.memory import Memory, Uses, is_unused
from headrace.device.stream import Event, Stream, no_capture
from headrace.errors import EngineError, OutOfMemoryError
from headrace.shapes.specs import Array

BYTE = np.dtype(np.uint8)
_LARGE = 1 << 20
"""Above this, size classes are finer, so requests of varying sizes spread over many of them."""


@dataclass(slots=True)
class Traffic:
    """The counts of copies, waits and allocations that `stats()` reports."""

    uploads: int = 0
    downloads: int = 0
    host_waits: int = 0
    allocations: int = 0


@dataclass(slots=True)
class Block:
    """One allocation of the driver's, with the work that last used it."""

    address: int
    size: int
    uses: Uses
    view: Array | None


class Lease(Memory):
    """A block in use. It goes back to its pool when the last reference to it dies."""

    __slots__ = ("_idle", "block", "pool")

    def __init__(self, pool: Pool, block: Block, idle: deque[Block]) -> None:
        self.address, self.uses, self.pool, self.block, self._idle = block.address, block.uses, pool, block, idle

    def view(self, size: int) -> Array:
        """The first bytes of a pinned block, as an array that keeps the lease."""
        return host_array(self.address, (size,), BYTE, self)

    def __del__(self) -> None:
        self._idle.append(self.block)


def pinned_lease(array: object) -> Lease | None:
    base = array
    while isinstance(base, np.ndarray):
        base = base.base
    owner = getattr(base, "owner", None)
    return owner if isinstance(owner, Lease) and owner.pool.pinned else None


def size_class(size: int) -> int:
    """Powers of two up to 1 MiB, then four steps to each doubling."""
    step = 1 << max(12, (size - 1).bit_length() - (3 if size > _LARGE else 0))
    return max(step, -(-size // step) * step)


class Pool:
    """Blocks of one kind. A block is handed out again only when its last use is done, or earlier on the same stream.

    Past `limit` bytes the pool frees what is idle and waits for what is about to be, before it grows.
    """

    def __init__(self, device: BaseDevice, traffic: Traffic, limit: int, *, pinned: bool) -> None:
        self.device, self.limit, self.pinned = device, limit, pinned
        self.held = 0
        self.closed = False
        self._traffic = traffic
        self._idle: defaultdict[int, deque[Block]] = defaultdict(deque)
        self._sizes = device.ledger.pinned if pinned else device.ledger.blocks
        self._counting = threading.Lock()

    def take(self, size: int, stream: Stream | None = None, *, or_larger: bool = False) -> Lease:
        """A block for work on `stream`, marked as used there; without one, a block that anything may use.

        Pinning a large block takes far longer than a request, so `or_larger` takes an idle one up to twice the size.
        """
        lease = self._find(size_class(size), stream, or_larger)
        lease.uses.clear()
        if stream is not None:
            lease.uses[stream] = None
        return lease

    def _find(self, size: int, stream: Stream | None, or_larger: bool) -> Lease:
        if (lease := self._unused(idle := self._idle[size], stream)) is not None:
            return lease
        if or_larger and size > _LARGE:
            for larger, blocks in sorted(self._idle.copy().items()):
                if size < larger <= 2 * size and (lease := self._unused(blocks, stream)) is not None:
                    return lease
        if self.held + size > self.limit:
            self.trim()
            if self.held + size > self.limit and (lease := self._oldest(idle)) is not None:
                self._wait_for(lease.uses)
                return lease
        return Lease(self, self._allocate(size), idle)

    def _unused(self, idle: deque[Block], stream: Stream | None) -> Lease | None:
        for _ in range(len(idle)):
            if (lease := self._oldest(idle)) is not None and is_unused(lease.uses, self.device, stream):
                return lease
            del lease
        return None

    def in_use(self) -> int:
        return self.held - sum(size * len(idle) for size, idle in list(self._idle.items()))

    def trim(self, wait: bool = False) -> None:
        """Give the driver back every idle block whose last use is done; with `wait`, every idle block."""
        for idle in list(self._idle.values()):
            for _ in range(len(idle)):
                if (lease := self._oldest(idle)) is None:
                    break
                if wait:
                    self._wait_for(lease.uses)
                if is_unused(lease.uses, self.device):
                    lease._idle = deque()  # first, or Ctrl-C during the call would put freed memory back
                    self._count(-lease.block.size)
                    self._free(lease.block)
                del lease

    def close(self) -> None:
        """Blocks still leased stay valid. The device frees them some time after they come back."""
        self.closed = True
        self.trim(wait=True)

    def _free(self, block: Block) -> None:
        driver = self.device.driver
        if driver is self.device.ledger.driver:  # otherwise the tap needs the size, and drops it
            self._sizes.pop(block.address, None)
        (driver.free_pinned if self.pinned else driver.free)(block.address)

    def _oldest(self, idle: deque[Block]) -> Lease | None:
        try:
            return Lease(self, idle.popleft(), idle)
        except IndexError:
            return None

    def _wait_for(self, uses: Uses) -> None:
        for stream, event in uses.items():
            if event is None:
                with no_capture:
                    event = Event(stream.device if stream else self.device, stream)
            if not event.done():
                self._traffic.host_waits += 1
                with suppress(EngineError):  # that request reports it; the memory is free all the same
                    event.synchronize()
        uses.clear()

    def _allocate(self, size: int) -> Block:
        driver = self.device.driver
        allocate = driver.allocate_pinned if self.pinned else driver.allocate
        self.device.sweep()
        try:
            address = allocate(size)
        except OutOfMemoryError:
            for pool in list(self.device.pools):
                pool.trim(wait=True)
            address = allocate(size)
        self._sizes[address] = size
        self._traffic.allocations += 1
        self._count(size)
        return Block(address, size, {}, host_array(address, (size,), BYTE) if self.pinned else None)

    def _count(self, change: int) -> None:
        with self._counting:
            self.held += change
            (self.device.pools.add if self.held else self.device.pools.discard)(self)


class Pools:
    """One owner's memory on a device, and the count of what it has moved."""

    def __init__(self, device: BaseDevice, device_limit: int, pinned_limit: int) -> None:
        self.traffic = Traffic()
        self.device = Pool(device, self.traffic, device_limit, pinned=False)
        self.pinned = Pool(device, self.traffic, pinned_limit, pinned=True)

    def may_lease(self, size: int) -> bool:
        """Whether a result may keep `size` pinned bytes. Half of the limit is left for work in flight."""
        room = self.pinned.limit // 2 - size
        return self.pinned.held <= room or self.pinned.in_use() <= room

    def wait(self, event: Event) -> None:
        self.traffic.host_waits += 1
        event.synchronize()

    def close(self) -> None:
        self.device.close()
        self.pinned.close()
