"""The versions of a vendor's software under a driver."""

from contextlib import suppress
from pathlib import Path

from headrace.drivers import rocm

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
