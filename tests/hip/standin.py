"""AMD's real HIP runtime with no AMD GPU, over the CPU stand-in in hsa/.

    python -m tests.hip.standin                          # pytest -m hip, on two devices with injected delay
    python -m tests.hip.standin tests/device -k pinned   # further arguments go to pytest

`make test` installs conda-forge's `hip-runtime-amd` at ROCM, and test_standin.py then runs the first command.
A test marked `hip` runs wherever there is a HIP device, and is deselected elsewhere. One that is also marked `standin`
runs only here. `tests.watched.open_device("hip")` and `open_device("hip:1")` give the devices.

A test library compiles against `ROCM / "include"` and `ROCM / "lib"`. Device memory is ordinary memory here. The
driver refuses to capture a host function, so such a library makes its own kernels with

    extern "C" void standin_define_kernel(void* address, void (*kernel)(void*), void* argument);

after which `hipMemsetAsync(address, 0, 1, stream)` calls `kernel(argument)` in the stream's order, in a graph too.
The address is a byte from hipMalloc, and the kernel must not call HIP.
"""

import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[2]
ROCM = Path(os.environ.get("STANDIN_ROCM") or Path(sys.prefix, "rocm"))
WITHOUT_HIP_TESTS = ("tests/engines/torch/", "tests/ray/")
"""Slow to import, so not collected here. tests/conftest.py refuses a `hip` test in them."""
_SOURCES = Path(__file__).with_name("hsa")
_SONAME = "libhsa-runtime64.so.1"
_process = ctypes.CDLL(None)
_Kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

ACTIVE = hasattr(_process, "standin_counts")
"""Whether this process runs on the stand-in."""


def missing():
    """What the stand-in needs and this machine lacks, if anything."""
    needs = {
        f"conda-forge's hip-runtime-amd in {ROCM}": (ROCM / "lib/libamdhip64.so").exists(),
        "rocm-bindings-hip": find_spec("rocm"),
        "a C++ compiler": shutil.which("c++"),
    }
    return " and ".join(need for need, is_there in needs.items() if not is_there)


def build():
    """The library, compiled once for each state of its sources."""
    sources = sorted(_SOURCES.iterdir())
    state = hashlib.sha256(b"".join([bytes(ROCM), *map(Path.read_bytes, sources)])).hexdigest()[:12]
    library = ROOT / "build" / f"standin-{state}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")
        whole = "".join(f'#include "{source}"\n' for source in sources if source.suffix == ".cpp")  # thrice as quick
        compiler = ["c++", "-std=c++20", "-Wall", "-shared", "-fPIC", "-pthread", "-isystem", ROCM / "include"]
        # It loads first, so it must bring the newer libstdc++ that HIP needs.
        linker = [f"-Wl,-soname,{_SONAME},--version-script,{_SOURCES / 'exports.map'},-rpath,{ROCM / 'lib'}"]
        subprocess.run([*compiler, *linker, "-o", unfinished, "-x", "c++", "-"], input=whole, text=True, check=True)
        unfinished.replace(library)
    return library


def environment(gpus=2, delay_us=200):
    """For a process that is to run on the stand-in. Each kernel and copy starts `delay_us` late."""
    settings = {"LD_PRELOAD": build(), "ROCM_PATH": ROCM, "STANDIN_GPUS": gpus, "STANDIN_DELAY_US": delay_us}
    return os.environ | {name: str(value) for name, value in settings.items()}


def pytest_command(*arguments):
    return [
        sys.executable,
        "-m",
        "pytest",
        "-m",
        "hip",
        *(f"--ignore={path}" for path in WITHOUT_HIP_TESTS),
        *arguments,
    ]


def counts():
    """What has reached the HSA layer so far. Copies and allocations count bytes."""
    _process.standin_counts.restype = ctypes.c_char_p
    lines = _process.standin_counts().decode().splitlines()
    return Counter({name: int(total) for name, total in (line.split("=") for line in lines)})


@contextmanager
def counting():
    """Yields a counter that holds, after the block, what reached the HSA layer in it."""
    before, made = counts(), Counter()
    yield made
    made.update(counts() - before)


@contextmanager
def stalled(stream):
    """The stream's later work, and that of any stream on the same hardware queue, runs only after the block."""
    gate, trigger = threading.Event(), stream.device.empty(1, "u1")
    kernel = _Kernel(lambda _: gate.wait(20))
    _process.standin_define_kernel(ctypes.c_void_p(trigger.address), kernel, None)
    stream.device.driver.fill(trigger.address, b"\0", 1, stream.handle)
    passed = stream.record()
    try:
        yield passed
    finally:
        gate.set()
        passed.synchronize()
        _process.standin_define_kernel(ctypes.c_void_p(trigger.address), None, None)


if __name__ == "__main__":
    if lacking := missing():
        sys.exit(f"The HIP stand-in needs {lacking}.")
    os.execve(sys.executable, pytest_command(*sys.argv[1:]), environment())
