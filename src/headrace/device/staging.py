"""Host-side copies: which implementation does them, and on how many threads."""

import logging
import os
from contextlib import suppress
from pathlib import Path

try:
    from headrace.device._staging import clone, copy, gather, inspect, submit

    IS_NATIVE = True
except ImportError:
    from headrace.device.numpy_staging import clone, copy, gather, inspect

    IS_NATIVE = False
    logging.getLogger("headrace").warning("The native module is missing; reinstall with a C compiler for full speed.")

__all__ = ["IS_NATIVE", "THREADS", "clone", "copy", "gather", "inspect", "submit"]


def cpu_allowance(cgroups: Path = Path("/sys/fs/cgroup")) -> float:
    """The cores that this process may use, by its affinity and its container's quota."""
    cores: float = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # no such controller, or a quota of "max"
            quota, period = (int(word) for name in files for word in (cgroups / name).read_text().split())
            cores = min(cores, quota / period) if quota > 0 else cores
    return cores


THREADS = max(1, min(12, int(cpu_allowance() * 0.75)))
"""The caller and its helpers. More than 12 add nothing, and the program needs some cores for itself."""
