"""Finding and importing PyTorch without holding up the requests."""

import ctypes
import os
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from importlib import import_module, metadata
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from headrace.errors import EngineError

IMPORT_SECONDS = 1.0
"""About how long the import competes with the requests for the GIL."""
_MODULE = "headrace.backends.lowered.model"
_ready = threading.Event()


def version(package: str = "torch") -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def may_use_a_gpu() -> bool:
    return (found := version()) is not None and "+cpu" not in found


def is_imported() -> bool:
    return "torch" in sys.modules


def is_ready() -> bool:
    return _ready.is_set()


@cache
def import_in_background() -> Future[None]:
    done: Future[None] = Future()

    def load() -> None:
        try:
            if not is_imported() and (spec := find_spec("torch")) is not None:
                _load_libraries(spec)
                sys.meta_path.insert(0, _Patient(spec))
            import_module(_MODULE)
        except Exception as error:  # A broken install can raise anything.
            done.set_exception(EngineError(f"PyTorch could not be imported: {error}"))
        else:
            _ready.set()
            done.set_result(None)

    # It is no daemon, since ending the interpreter in the middle of this import can crash it.
    threading.Thread(target=load, name="headrace-import", daemon=False).start()
    return done


def _load_libraries(spec: ModuleSpec) -> None:
    """Python holds the GIL while it loads a library, and PyTorch's take seconds. A call through ctypes does not."""
    folder = Path(str(spec.origin)).with_name("lib")
    for name in ("libtorch_global_deps.so", "libtorch.so"):
        ctypes.CDLL(None).dlopen(bytes(folder / name), os.RTLD_NOW)


class _Patient:
    """Finds PyTorch for this thread, as a module whose missing names make other threads wait for the import.

    Libraries such as SciPy read `sys.modules["torch"].Tensor` once that module exists, which is seconds too early.
    """

    def __init__(self, spec: Any) -> None:
        self._spec, self._thread, self._module = spec, threading.current_thread(), ModuleType("torch")
        vars(self._module)["__getattr__"] = self._missing
        spec.loader.create_module = lambda _: self._module

    def find_spec(self, name: str, *_: object) -> Any:
        return self._spec if name == "torch" and threading.current_thread() is self._thread else None

    def _missing(self, name: str) -> object:
        waits = threading.current_thread() is not self._thread and not name.startswith("__")
        if waits and name in vars(import_module("torch")):
            return vars(self._module)[name]
        raise AttributeError(f"module 'torch' has no attribute {name!r}")


os.register_at_fork(after_in_child=import_in_background.cache_clear)
