"""One model on several devices: where each request goes."""

import concurrent.futures
import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakSet

import numpy as np

from headrace.backends.protocol import Traits
from headrace.device.device import Device
from headrace.device.stream import Event, Stream
from headrace.device.tensor import Tensor
from headrace.errors import DeviceError, InputError
from headrace.runtime.pending import OnThread, Pending, Results
from headrace.runtime.request import Want
from headrace.serving.runner import Streams

Start = Callable[[Any, Want, Stream | None, bool], Pending]
log = logging.getLogger("headrace")


def choose_devices(device: Any) -> list[Device]:
    if not isinstance(device, list | tuple):
        return [Device(device)]
    if not device:
        raise InputError("device=[] names no device; use a name such as 'cuda:0', or a list of them")
    devices = [Device(each) for each in device]
    if twice := next((each for each in devices if devices.count(each) > 1), None):
        raise InputError(f"device= names {twice.name} twice; name it once, and use lanes= to run more at a time on it")
    return devices


def check_copyable(traits: Traits) -> None:
    if traits.may_keep_state:
        what = f"is {traits.kind}, which may keep state" if traits.opaque else "draws random numbers"
        raise InputError(
            f"device= names several devices, but the model {what}, so that its copies would not act as one; "
            "open one session for each device"
        )


def _holds(device: Device, value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.device is device
    if (driver := device.driver).is_host:
        return False
    if hasattr(value, "__dlpack_device__"):
        return tuple(map(int, value.__dlpack_device__())) == driver.dlpack_device
    interface = getattr(value, "__cuda_array_interface__", None)
    return bool(interface and interface["data"][0] and driver.owns(interface["data"][0]))


def on_the_host(feed: Any, devices: Sequence[Device]) -> Any:
    if not isinstance(feed, Mapping):
        return feed
    homes = {name: device for name, value in feed.items() for device in devices if _holds(device, value)}
    return {name: homes[name].upload(value).numpy() if name in homes else value for name, value in feed.items()}


class _Work:
    """A request that has no event yet. It counts until it is finished or dropped."""


class _Replica:
    """The model on one of the devices, and how busy it is."""

    def __init__(self, device: Device, start: Start) -> None:
        self.device, self.start, self.streams = device, start, Streams(device)
        self.ends: deque[Event] = deque()
        self.work: WeakSet[_Work] = WeakSet()
        self.suspect = self._warned = False

    def load(self) -> float:
        """Requests end nearly in order, so only the oldest are asked. On a lost device they end at once."""
        ends = self.ends
        while ends:
            try:
                if not ends[0].done():
                    break
            except DeviceError:
                self.suspect = True
            ends.popleft()
        return math.inf if self.suspect and self._is_lost() else len(ends) + len(self.work)

    def _is_lost(self) -> bool:
        """A failed request does not tell, but after a fatal error the device refuses every call."""
        self.suspect = False
        try:
            self.device.stream().record().done()
        except DeviceError as error:
            if not self._warned:
                log.warning("%s has failed, so requests go to the other devices: %s", self.device.name, str(error))
            self.suspect = self._warned = True
            return True
        return False

    def finish(self, pending: Pending, work: _Work) -> Results:
        try:
            return pending.finish()
        except Exception:
            self.suspect = True
            raise
        finally:
            self.work.discard(work)

    def note_end(self, work: _Work, future: concurrent.futures.Future[Results]) -> None:
        if not future.cancelled() and future.exception() is not None:
            self.suspect = True
        self.work.discard(work)


class Spread:
    """Sends each request to the least busy device."""

    def __init__(self, devices: Sequence[Device], starts: Sequence[Start]) -> None:
        self._replicas = [_Replica(device, start) for device, start in zip(devices, starts, strict=True)]
        self._turns = deque(self._replicas)
        self._choosing = threading.Lock()

    def start(self, feed: Any, want: Want, caller_stream: Stream | None, blocks: bool) -> Pending:
        """As a router's."""
        work, home = _Work(), self._replica_of(Device(caller_stream.device)) if caller_stream else self._home(feed)
        with self._choosing:
            loads = {replica: replica.load() for replica in self._turns}
            replica = home or min(loads, key=loads.__getitem__)
            self._turns.rotate(-1 - self._turns.index(replica))  # equals take turns, so that all stay built and warm
            replica.work.add(work)
        try:
            pending = replica.start(feed, want, caller_stream, blocks)
        except BaseException:
            replica.suspect = True
            replica.work.discard(work)
            raise
        if pending.future is not None:  # the base's method calls back on the thread that completes the future
            concurrent.futures.Future.add_done_callback(pending.future, partial(replica.note_end, work))
        elif (end := pending.done) is None:
            counted: Pending = OnThread(partial(replica.finish, pending, work), pending.nbytes)
            counted.route = pending.route
            return counted
        else:
            replica.ends.append(end)
            replica.work.discard(work)
        return pending

    def _home(self, feed: Any) -> _Replica | None:
        """Where the request's first tensor on one of our devices is."""
        values = feed.values() if isinstance(feed, Mapping) else ()
        tensors = [value for value in values if type(value) is not np.ndarray]
        return next((replica for value in tensors for replica in self._replicas if _holds(replica.device, value)), None)

    def _replica_of(self, device: Device) -> _Replica | None:
        return next((replica for replica in self._replicas if replica.device is device), None)

    def adopt(self, stream: Any) -> Stream | None:
        """A caller's stream, as one of its own device."""
        if stream is None:
            return None
        if isinstance(stream, Stream):
            replica = self._replica_of(Device(stream.device))
        else:  # PyTorch's and CuPy's
            index = getattr(stream, "device_index", getattr(stream, "device_id", None))
            replica = next(
                (p for p in self._replicas if p.device.driver.index == index and not p.device.driver.is_host), None
            )
        if replica is None:
            names = ", ".join(replica.device.name for replica in self._replicas)
            raise InputError(f"stream={stream!r} is not known to be on one of {names}; pass ours, PyTorch's or CuPy's")
        return replica.streams.adopt(stream)

    def close(self) -> None:
        with self._choosing:
            for replica in self._replicas:
                replica.ends.clear()
