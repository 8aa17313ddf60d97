"""Finding and opening drivers by name."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

from headrace.drivers import cuda, rocm
from headrace.drivers.cpu import CpuDriver
from headrace.drivers.hip import HipDriver
from headrace.drivers.protocol import Driver
from headrace.drivers.schedule import Schedule
from headrace.errors import DeviceError, InputError

VENDORS = {"cuda": cuda, "hip": rocm}
_cpu_schedule = cache(Schedule)
os.register_at_fork(after_in_child=_cpu_schedule.cache_clear)


def devices() -> list[str]:
    """The names of the usable devices, best first."""
    return list(_usable())


def _usable() -> Iterator[str]:
    """One by one, so that "auto" starts no second vendor's runtime."""
    for kind, vendor in VENDORS.items():
        with suppress(DeviceError):
            yield from (f"{kind}:{index}" for index in range(vendor.count_devices()))
    yield "cpu"


def parse_name(name: str) -> tuple[str, int]:
    match = re.fullmatch(r"(cpu|cuda|hip)(?::(\d{1,3}))?", next(_usable()) if name == "auto" else name.strip().lower())
    if match is None:
        raise InputError(f"unknown device {name!r}; use 'auto', 'cpu', 'cuda', 'cuda:N', 'hip' or 'hip:N'")
    return match[1], int(match[2] or 0)


def open_driver(kind: str, index: int) -> Driver:
    if kind == "cpu":
        return CpuDriver(index, _cpu_schedule())
    return cuda.CudaDriver(index) if kind == "cuda" else HipDriver(index)
