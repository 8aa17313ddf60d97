"""The memory that a process holds."""

import ctypes
import gc
import mmap
from pathlib import Path

import headrace as hr

MIB = 2**20
_C_LIBRARY = ctypes.CDLL(None)


def footprint(session: hr.Session) -> dict[str, float]:
    """In MiB. The device's is its driver's count, which includes the engine's and other processes' memory."""
    _C_LIBRARY.malloc_trim(0)  # free pages that the allocator keeps for each thread are no leak
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    pinned = session.stats()["pinned_bytes"] + session.device.stats()["pinned_bytes"]
    return {"host": resident / MIB, "pinned": pinned / MIB, "device": session.device.driver.memory()[0] / MIB}


def baseline(device: hr.Device) -> int:
    """The device's bytes in use, without what earlier rows left in the pools, which would hide the next one's."""
    gc.collect()
    device.trim()
    return device.driver.memory()[0]
