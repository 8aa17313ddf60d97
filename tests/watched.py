"""Devices for tests: their driver calls are counted, can be made to fail, and their streams can be held up."""

import ctypes
import threading
import time
from collections import Counter
from contextlib import contextmanager
from functools import cache

import pytest

import headrace as hr
from headrace.drivers import open_driver, parse_name, rocm
from headrace.drivers.cpu import CpuDriver
from headrace.drivers.schedule import Schedule

# A failure to give something back cannot be retried, so it is not injected.
_RELEASES = ("free", "destroy")


class Watched:
    """A driver that counts its calls in `calls`, with each copy also counted by its direction."""

    def __init__(self, driver):
        self.inner, self.calls, self.pinned, self.on_device = driver, Counter(), {}, {}
        self.before_call = None

    def __getattr__(self, name):
        member = getattr(self.inner, name)
        if not callable(member):
            return member

        def call(*arguments, **keywords):
            if self.before_call is not None:
                self.before_call(name)
            self.calls[name] += 1
            result = member(*arguments, **keywords)
            self._note(name, arguments, result)
            return result

        return call

    def _note(self, name, arguments, result):
        blocks = self.pinned if name.endswith("_pinned") else self.on_device
        if name.startswith("allocate"):
            blocks[result] = arguments[0]
        elif name in ("free", "free_pinned"):
            blocks.pop(arguments[0], None)
        elif name in ("copy", "copy_rows"):
            target, source = arguments[0], arguments[1 if name == "copy" else 2]
            kind = "upload" if self._is_pinned(source) else "download" if self._is_pinned(target) else "device_copy"
            self.calls[kind] += 1
            self.calls[f"{kind}_bytes"] += arguments[2] if name == "copy" else arguments[4] * arguments[5]

    @property
    def blocks(self):
        """The sizes of the device and pinned blocks that are not yet freed, by address."""
        return self.on_device | self.pinned

    def _is_pinned(self, address):
        return any(0 <= address - start < size for start, size in list(self.pinned.items()))

    @contextmanager
    def counting(self):
        """Yields a counter that holds, after the block, the calls made in it."""
        before, made = self.calls.copy(), Counter()
        yield made
        made.update(self.calls - before)

    @contextmanager
    def failing(self, nth, error=hr.DeviceError, only=None):
        """The nth call in the block, or the nth whose name starts with `only`, raises. Yields the failed calls."""
        seen, failed = 0, []

        def before_call(name):
            nonlocal seen
            if name.startswith(only or "") and not name.startswith(_RELEASES):
                seen += 1
                if seen == nth:
                    failed.append(name)
                    raise error(f"injected into {name}")

        self.before_call = before_call
        try:
            yield failed
        finally:
            self.before_call = None


def cpu_devices(count=1, order="late", seed=0, capacity=None):
    schedule = Schedule(order, seed)
    return [hr.Device(Watched(CpuDriver(index, schedule, capacity))) for index in range(count)]


def open_device(kind):
    """A device of its own, so that one test's pools and counts do not reach another."""
    if kind.startswith(("cuda", "hip")):
        return hr.Device(Watched(open_driver(*parse_name(kind))))
    return cpu_devices(order=kind)[0]


@cache
def _spin_kernel():
    torch = pytest.importorskip("torch")

    torch.cuda._sleep(1)  # loading a kernel waits for the device
    torch.cuda.synchronize()
    return torch


def delay(stream, seconds=0.05):
    """Hold up the stream's later work. On an NVIDIA GPU this needs PyTorch."""
    driver = stream.device.driver
    if driver.is_host:
        driver.enqueue(lambda: time.sleep(seconds), stream.handle)
        return
    if driver.kind == "hip":
        handle, microseconds = ctypes.c_void_p(stream.handle), ctypes.c_void_p(int(seconds * 1e6))
        assert not rocm.load().library.hipLaunchHostFunc(handle, ctypes.CDLL(None).usleep, microseconds)
        return
    torch = _spin_kernel()
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.handle)):
        torch.cuda._sleep(int(seconds * 1.7e9))


@contextmanager
def stalled(*streams):
    """Nothing queued on these streams of a CPU device with the "threads" order runs before the block ends."""
    gate = threading.Event()
    for stream in streams:
        stream.device.driver.enqueue(gate.wait, stream.handle)
    try:
        yield
    finally:
        gate.set()
