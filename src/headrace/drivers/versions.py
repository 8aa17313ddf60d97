"""The versions of a vendor's software under a driver."""

from contextlib import suppress
from functools import cache
from pathlib import Path

from headrace.drivers import rocm
from headrace.errors import DeviceError

_KERNEL_MODULES = {"cuda": "nvidia", "hip": "amdgpu"}


def versions(kind: str) -> dict[str, str]:
    found = {}
    if kind == "cuda":
        from cuda.bindings import runtime

        found["cuda"] = str(runtime.cudaDriverGetVersion()[1])
    elif kind == "hip":
        found["hip"] = rocm.load().version
    with suppress(KeyError, OSError):  # a container may hide it
        found["driver"] = Path("/sys/module", _KERNEL_MODULES[kind], "version").read_text().strip()
    return found


@cache
def describe_gpu(index: int) -> tuple[str, tuple[int, int]]:
    """An NVIDIA GPU's name and compute capability. This makes no context."""
    from cuda.bindings import runtime

    status, properties = runtime.cudaGetDeviceProperties(index)
    if status:
        raise DeviceError(f"cudaGetDeviceProperties failed on cuda:{index} with {status.name}")
    return properties.name.decode(), (properties.major, properties.minor)
