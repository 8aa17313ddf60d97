"""Programs, compiled once for each set of shapes and then loaded from their saved form.

That form holds the weights, so it reaches a disk only in `mxr_dir`. Otherwise it is kept in memory. MIGraphX saves and
loads only by path, so it is then given that of an anonymous file.
"""

import logging
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar
from weakref import WeakValueDictionary

from headrace.backends.migraphx.compiles import Compiles
from headrace.backends.migraphx.hardware import identity, with_current
from headrace.backends.migraphx.library import Library, Owned
from headrace.backends.migraphx.model import Model, Shapes
from headrace.backends.migraphx.program import Program
from headrace.backends.migraphx.settings import Settings
from headrace.device.device import Device
from headrace.device.stream import no_capture
from headrace.drivers.memory_file import anonymous_file
from headrace.errors import EngineError
from headrace.fingerprints import file_digest, key_of_text
from headrace.shapes.specs import Array
from headrace.writing import draft_in

T = TypeVar("T")
MOST_BYTES_IN_MEMORY = 1 << 30
"""The latest program is kept even if it is larger, since each lane loads it."""
log = logging.getLogger("headrace")


class Store:
    """One session's source of programs: memory, then `mxr_dir`, then the compiler."""

    def __init__(self, library: Library, settings: Settings, device: Device) -> None:
        self._library, self._settings, self._driver = library, settings, device.driver
        self._hardware = identity(device.driver)
        self.compiles = Compiles(library, settings, device.driver)
        self._in_memory: dict[str, bytes] = {}
        """The least recently used first."""
        self._closed = False
        self._making: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        self._lock = threading.Lock()

    def program(self, model: Model, shapes: Shapes, trial: Mapping[str, Array] | None = None) -> Program:
        """A new one each time, since a program has one scratch area. A compile ends with a run of the `trial`."""
        key = self.key(model, shapes)
        with self._lock:
            making = self._making.setdefault(key, threading.Lock())
        with making:
            if (handle := self._load_from_memory(key) or self._load_from_folder(key)) is None:
                saved = self.compiles.run(model, shapes, trial)
                if not self._save_in_folder(saved, key):
                    self._keep(key, saved)
                handle = self._load(saved)
        with handle.destroyed_on_error():
            return Program(self._library, handle, dict(shapes), model.outputs)

    def holds(self, key: str) -> bool:
        return key in self._in_memory or bool(self._files(key))

    def _files(self, key: str) -> list[Path]:
        return list(folder.glob(f"{key}-*.mxr")) if (folder := self._settings.mxr_dir) else []

    def key(self, model: Model, shapes: Shapes) -> str:
        library, settings = self._library, self._settings
        environment = sorted(i for i in os.environ.items() if i[0].startswith("MIGRAPHX_") and i[0] != "MIGRAPHX_PATH")
        options = settings.target, settings.fp16, settings.bf16, settings.exhaustive_tune, environment
        parts = model.digest, shapes, options, self._hardware, library.version, library.build
        return key_of_text(ascii(parts))

    def _on_device(self, make: Callable[[], T]) -> T:
        """MIGraphX waits for the whole device, which fails during a capture. Only a second try holds those off."""
        try:
            return with_current(self._driver, make)
        except EngineError:
            with no_capture:
                return with_current(self._driver, make)

    def _load(self, saved: bytes) -> Owned:
        with anonymous_file(saved) as path:
            return self._on_device(partial(self._read, path))

    def _load_from_memory(self, key: str) -> Owned | None:
        with self._lock:
            if (saved := self._in_memory.get(key)) is None:
                return None
        self._keep(key, saved)
        return self._load(saved)

    def _load_from_folder(self, key: str) -> Owned | None:
        for path in self._files(key):
            try:
                if path.name == _name(key, path):
                    with suppress(OSError):
                        os.utime(path)
                    return self._on_device(partial(self._read, path))
            except (OSError, EngineError) as error:
                log.warning("%r did not load, so its program is compiled again: %s", str(path), str(error))
                continue  # the file may be sound, and the GPU full
            log.warning("%r is damaged, so its program is compiled again.", str(path))
            with suppress(OSError):
                path.unlink()
        return None

    def _read(self, path: Path) -> Owned:
        return self._library.own("program", "load", os.fsencode(path), self._library.create("file_options"))

    def _save_in_folder(self, saved: bytes, key: str) -> bool:
        if (folder := self._settings.mxr_dir) is None:
            return False
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with draft_in(folder) as draft:
                draft.write_bytes(saved)
                draft.replace(folder / _name(key, draft))
        except OSError as error:
            log.warning("A compiled program could not be saved in %r: %s", str(folder), str(error))
            return False
        return True

    def _keep(self, key: str, saved: bytes) -> None:
        with self._lock:
            kept = self._in_memory
            if not self._closed:  # a compile may end after the session
                kept[key] = kept.pop(key, saved)
            while len(kept) > 1 and sum(map(len, kept.values())) > MOST_BYTES_IN_MEMORY:
                del kept[next(iter(kept))]

    def close(self) -> None:
        self.compiles.stop()
        with self._lock:
            self._closed = True
            self._in_memory.clear()


def _name(key: str, path: Path) -> str:
    """It ends in a checksum, because MIGraphX would load a program with damaged weights."""
    return f"{key}-{file_digest(path)[:32]}.mxr"
