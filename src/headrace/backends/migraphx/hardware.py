"""What MIGraphX takes from HIP without being told."""

from collections.abc import Callable
from typing import TypeVar

from headrace.drivers import rocm
from headrace.drivers.protocol import Driver

T = TypeVar("T")


def with_current(driver: Driver, work: Callable[[], T]) -> T:
    """MIGraphX uses the thread's current device, and also changes it. The caller's framework reads that too."""
    if driver.is_host:
        return work()
    hip = rocm.load().bindings
    _, previous = hip.hipGetDevice()
    hip.hipSetDevice(driver.index)
    try:
        return work()
    finally:
        hip.hipSetDevice(previous)


def identity(driver: Driver) -> tuple[object, ...]:
    """What a program is compiled for. Loading does not check it, and many GPUs are called "AMD Radeon Graphics"."""
    if driver.is_host:
        return (driver.description,)
    runtime = rocm.load()
    _, properties = runtime.bindings.hipGetDeviceProperties(driver.index)
    return driver.description, str(properties.gcnArchName), properties.multiProcessorCount, runtime.version
