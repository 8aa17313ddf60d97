"""A device: its streams, its memory, and the way to and from it."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from math import prod
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from headrace.check.observer import Ledger
from headrace.check.watch import watch
from headrace.device import declare, transfer
from headrace.device.asked import checked
from headrace.device.base import BaseDevice
from headrace.device.foreign import is_foreign, says_read_only, take_in
from headrace.device.host import host_array
from headrace.device.memory import Borrowed, Uses, is_unused
from headrace.device.pool import Pool, Pools, pinned_lease
from headrace.device.scratch import Scratch
from headrace.device.stream import Event, Stream, as_stream, no_capture
from headrace.device.tensor import Tensor
from headrace.drivers import open_driver, parse_name
from headrace.drivers.protocol import Driver
from headrace.errors import InputError
from headrace.shapes.specs import Array

PINNED_LIMIT = 1 << 30
LEASE_FROM = 128 << 10
"""A smaller result is copied out of pinned memory, which takes a few microseconds."""
_DLPACK_GPUS = {2: "cuda", 10: "hip"}

_opened: dict[tuple[str, int], Device] = {}
_opening = threading.Lock()


class Device(BaseDevice):
    """`Device("cuda:0")`, `Device("cpu")` or `Device("auto")`. A name always gives the same object."""

    pools: set[Pool]
    _borrowed: deque[tuple[Uses, object]]
    _intakes: list[Stream]

    def __new__(cls, name: str | BaseDevice | Driver = "auto") -> Device:
        if isinstance(name, BaseDevice):
            return cast("Device", name.usable())
        if not isinstance(name, str):
            if not hasattr(name, "create_stream"):
                return cls(str(name))  # a torch.device prints as its name
            return super().__new__(cls)._open(name)
        key = parse_name(name)
        with _opening:
            if key not in _opened:
                _opened[key] = super().__new__(cls)._open(open_driver(*key))
            return _opened[key].usable()

    def _open(self, driver: Driver) -> Device:
        self.driver, self.description, self.forked = driver, driver.description, False
        self.name = "cpu" if (driver.kind, driver.index) == ("cpu", 0) else f"{driver.kind}:{driver.index}"
        self.spare_events, self.spare_streams, self._borrowed = deque(), deque(), deque()
        self.pools, self.routes, self._intakes = set(), {}, []
        self.ledger = Ledger(driver, self.name, no_capture._is_owned)  # type: ignore[attr-defined]
        watch.open(self)
        return self

    def stream(self) -> Stream:
        try:
            handle = self.usable().spare_streams.popleft()
        except IndexError:
            handle = self.driver.create_stream()
        return Stream(self, self.ledger.add_stream(handle))

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> Tensor:
        dims, kind = checked(shape, dtype)
        tensor = Tensor(self, self.usable().own.device.take(prod(dims) * kind.itemsize), dims, kind)
        if watch.observers:
            declare.host_access("reuse of the block", writes=[tensor])
        return tensor

    def pinned(self, shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> Array:
        """An uninitialised array that is copied to and from the device with no staging."""
        dims, kind = checked(shape, dtype)
        lease = self.usable().own.pinned.take(prod(dims) * kind.itemsize)
        array = host_array(lease.address, dims, kind, lease)
        if watch.observers:
            declare.host_access("reuse of the block", writes=[array])
        return array

    def scratch(self, stream: Any = None, *, limit: int | None = None, synchronous: bool = False) -> Scratch:
        """A scope for `with`, whose tensors end with it. They may take `limit` bytes in all."""
        return Scratch(self.usable(), self.stream() if stream is None else as_stream(self, stream), limit, synchronous)

    def upload(self, array: Any, stream: Any = None) -> Tensor:
        """A new tensor with the values of anything that `copy` reads."""
        call = _Copy(self, stream)
        source = call.end(array)
        tensor = self.empty(source.shape, source.dtype if source.dtype.isnative else source.dtype.newbyteorder())
        call.run(tensor, source)
        return tensor

    def download(self, tensor: Tensor, stream: Any = None) -> Array:
        leases = tensor.nbytes >= LEASE_FROM and self.own.may_lease(tensor.nbytes)
        array = (self.pinned if leases else np.empty)(tensor.shape, tensor.dtype)
        done = copy(array, tensor, stream=stream)
        if leases and not done.finished:
            self.own.wait(done)
        if watch.observers:
            declare.host_access("return of the array", reads=[array])
        if tensor.ready is not None:
            tensor.ready.synchronize()  # done by now, but it may carry the producer's error
        return array

    def route_to(self, other: Device | str) -> str:
        """How a copy to another device travels, in words."""
        return transfer.route(self, Device(other))

    def stats(self) -> dict[str, int]:
        """What this layer has done and holds. Each session counts its own."""
        return {**asdict(self.own.traffic), "device_bytes": self.own.device.held, "pinned_bytes": self.own.pinned.held}

    def trim(self) -> None:
        """Give the driver back the memory that nothing uses."""
        self.sweep()
        for pool in list(self.pools):
            pool.trim(wait=True)
        with no_capture:
            self.driver.free_graph_memory()

    def __repr__(self) -> str:
        return f"Device({self.name!r})"

    # The rest serves the layers above.

    @cached_property
    def own(self) -> Pools:
        return Pools(self, self.driver.memory()[1] // 4, PINNED_LIMIT)

    @cached_property
    def own_stream(self) -> Stream:
        return self.stream()

    def borrow(self, address: int, owner: object) -> Borrowed:
        self._release_borrowed()
        return Borrowed(address, owner, self._borrowed)

    def sweep(self) -> None:
        """Let go of what was waiting for its last use."""
        self._release_borrowed()
        for pool in list(self.pools):
            if pool.closed:
                pool.trim()

    def _release_borrowed(self) -> None:
        for _ in range(min(len(self._borrowed), 64)):
            try:
                entry = self._borrowed.popleft()
            except IndexError:
                return
            unused = False
            try:
                unused = is_unused(entry[0], self)
            finally:
                if not unused:
                    self._borrowed.append(entry)

    def idle_stream(self) -> Stream:
        """A stream with nothing on it if there is one, so that a slow producer does not hold up another."""
        for stream in self._intakes:
            if stream.record().done():
                return stream
        if len(self._intakes) < 8:
            self._intakes.append(self.stream())
        return self._intakes[-1]


def copy(target: Any, source: Any, *, stream: Any = None) -> Event:
    """Copy between any two of an ordinary array, a pinned array and a tensor, and return an event after the copy.

    An ordinary array has been read or written on return. So has a pinned one or another library's tensor, unless
    `stream` is given.
    """
    if is_foreign(target) and says_read_only(target):
        raise InputError(transfer.READ_ONLY)
    ends = [end for end in (target, source, stream) if isinstance(end, Tensor | Stream)]
    call = _Copy(Device(ends[0].device) if ends else _device_of(target, source), stream)
    return call.run(call.end(target) if is_foreign(target) else target, call.end(source))


class _Copy:
    """One copy, with what it owes to the other libraries whose tensors take part."""

    def __init__(self, device: Device, stream: Any) -> None:
        self._device = device.usable()
        self._stream = None if stream is None else as_stream(device, stream)
        self._producers: list[Stream | None] = []

    def end(self, value: Any) -> Array | Tensor:
        if is_foreign(value):
            value, producer = take_in(value, self._device, self._stream)
            if isinstance(value, Tensor):
                self._producers.append(producer)
        try:
            return value if isinstance(value, Tensor) else np.asarray(value)
        except ValueError as error:
            raise InputError(f"cannot make an array of this {type(value).__name__}: {error}") from error

    def run(self, target: Array | Tensor, source: Array | Tensor) -> Event:
        done = transfer.copy(target, source, self._stream, self._device)
        for producer in filter(None, self._producers):
            producer.wait(done)
        if self._producers and self._stream is None and not done.finished:
            self._device.own.wait(done)  # another library's tensor cannot remember our work
        if watch.observers and self._producers and self._stream is None and isinstance(target, Tensor):
            declare.host_access("return of the tensor", reads=[target])
        return done


def _device_of(*ends: Any) -> Device:
    for end in ends:
        if (lease := pinned_lease(end)) is not None:
            return Device(lease.pool.device)
        if hasattr(end, "__dlpack_device__") and (place := end.__dlpack_device__())[0] in _DLPACK_GPUS:
            return Device(f"{_DLPACK_GPUS[place[0]]}:{place[1]}")
    return Device("auto" if any(hasattr(end, "__cuda_array_interface__") for end in ends) else "cpu")


def _after_fork() -> None:
    global _opening
    _opening = threading.Lock()
    for key, device in list(_opened.items()):
        device.forked = True
        if device.driver.is_host:
            del _opened[key]  # the child can open a CPU device afresh, but never a GPU


os.register_at_fork(after_in_child=_after_fork)
