"""Finding and opening drivers by name."""

import os
import re
from functools import cache

from headrace.drivers.cpu import CpuDriver
from headrace.drivers.cuda import CudaDriver, count_devices
from headrace.drivers.protocol import Driver
from headrace.drivers.schedule import Schedule
from headrace.errors import DeviceError, InputError

_cpu_schedule = cache(Schedule)
os.register_at_fork(after_in_child=_cpu_schedule.cache_clear)


def devices() -> list[str]:
    """The names of the usable devices, best first."""
    try:
        gpus = count_devices()
    except DeviceError:
        gpus = 0
    return [*(f"cuda:{index}" for index in range(gpus)), "cpu"]


def parse_name(name: str) -> tuple[str, int]:
    match = re.fullmatch(r"(cpu|cuda)(?::(\d{1,3}))?", devices()[0] if name == "auto" else name.strip().lower())
    if match is None:
        raise InputError(f"unknown device {name!r}; use 'auto', 'cpu', 'cuda' or 'cuda:N'")
    return match[1], int(match[2] or 0)


def open_driver(kind: str, index: int) -> Driver:
    return CudaDriver(index) if kind == "cuda" else CpuDriver(index, _cpu_schedule())
