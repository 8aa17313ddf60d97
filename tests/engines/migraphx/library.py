"""Builds the test library in fake/ as any version of MIGraphX, and reads what it has done."""

import ctypes
import hashlib
import os
import subprocess
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

_SOURCES = Path(__file__).with_name("fake")
_BUILD = Path(__file__).parents[3] / "build"
LATEST = 2016000


def _made(path, *command, source=None):
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_name(f"{os.getpid()}.part")
        subprocess.run([*command, "-fPIC", "-o", unfinished], input=source, text=True, check=True)
        unfinished.replace(path)
    return path


def build(version):
    """A prefix laid out as ROCm's, in which the C library needs a libmigraphx.so.N that holds only its version."""
    state = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(_SOURCES.iterdir())))).hexdigest()[:12]
    root = _BUILD / f"migraphx-{state}"
    code = _made(root / "api.o", "c++", "-std=c++17", "-Wall", "-c", _SOURCES / "api.cpp")
    prefix, name = root / str(version), f"libmigraphx.so.{version}"
    source = f"extern const int fake_version = {version};"
    core = _made(prefix / "lib" / name, "c++", "-shared", f"-Wl,-soname,{name}", "-xc++", "-", source=source)
    _made(prefix / "lib/libmigraphx_c.so.3", "c++", "-shared", code, core, "-ldl", "-Wl,-rpath,$ORIGIN")
    return prefix


class Fake:
    def __init__(self, version):
        self.prefix = build(version)
        self._library = ctypes.CDLL(str(self.prefix / "lib/libmigraphx_c.so.3"))
        self._library.fake_take_log.restype = ctypes.c_char_p
        self._library.fake_take_log()
        self._log = []

    def variable(self, name):
        return ctypes.c_int.in_dll(self._library, f"fake_{name}")

    @contextmanager
    def setting(self, name, value=1):
        self.variable(name).value = value
        try:
            yield
        finally:
            self.variable(name).value = 0

    def deeds(self, kind=None):
        """Each as a dict of numbers, with its `kind`."""
        for line in self._library.fake_take_log().decode().splitlines():
            first, *pairs = line.split()
            self._log.append({"kind": first} | {key: int(value) for key, value in (p.split("=") for p in pairs)})
        return [deed for deed in self._log if kind in (None, deed["kind"])]

    def counts(self, *kinds):
        counted = Counter(deed["kind"] for deed in self.deeds())
        return [counted[kind] for kind in kinds]
