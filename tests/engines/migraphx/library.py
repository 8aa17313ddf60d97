"""Builds the test library in fake/ as any version of MIGraphX, and reads what it has done."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

_SOURCES = Path(__file__).with_name("fake")
_BUILD = Path(__file__).parents[3] / "build"
_STATE = tempfile.TemporaryDirectory(prefix="fake-migraphx-")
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
    """The log and the switches start afresh, for this process and for its workers."""

    def __init__(self, version):
        self.prefix = build(version)
        self._library = ctypes.CDLL(str(self.prefix / "lib/libmigraphx_c.so.3"))
        os.environ["FAKE_MIGRAPHX_STATE"] = _STATE.name
        self._log = Path(_STATE.name, "log")
        self._log.touch()
        self._start = self._log.stat().st_size

    @property
    def live_programs(self):
        """In this process."""
        return ctypes.c_int.in_dll(self._library, "fake_live_programs").value

    @contextmanager
    def setting(self, name):
        (switch := Path(_STATE.name, name)).touch()
        try:
            yield
        finally:
            switch.unlink(missing_ok=True)

    def deeds(self, kind=None):
        """Each as a dict of numbers, with its `kind`."""
        found = []
        for line in self._log.read_text()[self._start :].split("\n")[:-1]:
            first, *pairs = line.split()
            found.append({"kind": first} | {key: int(value) for key, value in (p.split("=") for p in pairs)})
        return [deed for deed in found if kind in (None, deed["kind"])]

    def counts(self, *kinds):
        counted = Counter(deed["kind"] for deed in self.deeds())
        return [counted[kind] for kind in kinds]
