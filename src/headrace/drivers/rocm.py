"""Finding AMD's HIP runtime and its GPUs."""

import ctypes
import os
from functools import cache
from typing import Any, NamedTuple

from headrace.errors import DeviceError

_OLDEST = 6
_started_in: int | None = None


class Rocm(NamedTuple):
    """The HIP runtime that was found, loaded."""

    bindings: Any
    library: ctypes.CDLL
    """The same runtime, for the calls to which the bindings cannot pass an argument."""
    path: str
    version: str


def load() -> Rocm:
    """The runtime, or an error that says what is missing."""
    try:
        from rocm.bindings import hip
        from rocm.bindings.util.paths import get_library_path
    except ImportError as error:
        raise DeviceError("rocm-bindings-hip is not installed; install Headrace with its `rocm` extra") from error
    return _open(hip, get_library_path)


@cache
def _open(bindings: Any, find: Any) -> Rocm:
    path = os.fsdecode(find("amdhip64"))
    fix = f"install ROCm {_OLDEST} or later, and set ROCM_PATH if it is not in /opt/rocm"
    try:
        library = ctypes.CDLL(path)
    except OSError as error:
        raise DeviceError(f"the HIP runtime cannot be loaded ({error}); {fix}") from error
    status, number = bindings.hipRuntimeGetVersion()
    if status:
        raise _no_gpu(status)
    major, minor, patch = number // 10**7, number // 10**5 % 100, number % 10**5
    if major < _OLDEST:  # ROCm 6 renumbered the memory types, among much else
        raise DeviceError(f"{path} is from ROCm {major}.{minor}, which is too old; {fix}")
    return Rocm(bindings, library, path, f"{major}.{minor}.{patch}")


def count_devices() -> int:
    """The number of AMD GPUs, or an error that says why there is none."""
    global _started_in
    if _started_in not in (None, os.getpid()):  # the runtime would wait for threads that the child lacks
        raise DeviceError("HIP cannot start in a process forked after its use; start workers with 'spawn'")
    status, count = load().bindings.hipGetDeviceCount()
    if status:
        raise _no_gpu(status)
    _started_in = os.getpid()
    return int(count)


def _no_gpu(status: Any) -> DeviceError:
    return DeviceError(
        f"no usable AMD GPU ({status.name}); ROCm needs the amdgpu driver, and access to /dev/kfd and /dev/dri, "
        "which the `render` group usually gives"
    )
