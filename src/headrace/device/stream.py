"""Streams and events. Their finalizers only hand a handle back for reuse, so they are safe at any moment."""

from __future__ import annotations

import threading
from typing import Any

from headrace.device.base import BaseDevice
from headrace.errors import InputError

_LAST_SPECIAL_STREAM = 2

no_capture = threading.RLock()
"""Held for a capture, and for whatever would spoil one because it touches every stream of a device."""


class Event:
    """A point in a stream's work. It is recorded once, so it always means the same point."""

    __slots__ = ("device", "finished", "handle", "stream", "succeeded")

    def __init__(self, device: BaseDevice, stream: Stream | None, record: bool = True) -> None:
        self.device, self.stream = device.usable(), stream
        self.finished = self.succeeded = False
        try:
            handle = device.spare_events.pop()
        except IndexError:
            handle = device.driver.create_event()
        self.handle = handle
        if stream is None:
            device.driver.record_all(handle)
        elif record:  # otherwise a native batch does
            device.driver.record(handle, stream.handle)

    def done(self) -> bool:
        if not self.finished and self.device.driver.query(self.handle):
            self.finished = True
        return self.finished

    def synchronize(self) -> None:
        """Block until the work before this event is done, and raise its error if it failed."""
        device = self.device.usable()
        if not self.succeeded:
            device.driver.synchronize(self.handle)
        self.finished = True

    def __del__(self) -> None:
        if hasattr(self, "handle"):
            self.device.spare_events.append(self.handle)


class Stream:
    """A queue of work on one device. Ours never synchronize with the default stream."""

    def __init__(self, device: BaseDevice, handle: int, owner: object = None) -> None:
        self.device, self.handle, self._owner = device, handle, owner
        self.lock = threading.RLock()

    def record(self) -> Event:
        return Event(self.device, self)

    def wait(self, event: Event | None) -> None:
        """Order this stream's later work after the event, without blocking."""
        if event is None or event.finished or event.stream is self:
            return
        if event.device.driver.kind == self.device.driver.kind:
            self.device.driver.wait_event(self.handle, event.handle)
        else:
            event.synchronize()  # two drivers share no events

    def synchronize(self) -> None:
        self.record().synchronize()

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def __repr__(self) -> str:
        return f"Stream({self.device.name}, {self.handle:#x})"

    def __del__(self) -> None:
        if self._owner is None:
            self.device.spare_streams.append(self.handle)


def as_stream(device: BaseDevice, stream: Any) -> Stream:
    """Ours as it is; a PyTorch or CuPy stream, an object with `__cuda_stream__` or a handle, borrowed."""
    if isinstance(stream, Stream):
        return stream
    if device.driver.is_host:
        raise InputError(f"stream={stream!r} cannot order work on {device.name}; pass one from Device.stream()")
    if (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        handle = (protocol() if callable(protocol) else protocol)[1]
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int) or isinstance(handle, bool) or handle < 0:
        raise InputError(f"stream={stream!r} is not a stream; pass ours, PyTorch's, CuPy's or an integer handle")
    if handle <= _LAST_SPECIAL_STREAM:
        defaults = device.driver.default_streams
        if handle and handle not in defaults:
            raise InputError(f"stream={stream!r} names no stream on {device.name}; its default stream is {defaults[0]}")
        handle = handle or defaults[0]
    return Stream(device, handle, owner=stream)
