"""Programs, compiled once for each set of shapes and then loaded from .mxr files."""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar
from weakref import WeakValueDictionary

from headrace.backends.folder import PrivateFolder
from headrace.backends.migraphx.hardware import identity, with_current
from headrace.backends.migraphx.library import Library, Owned
from headrace.backends.migraphx.model import Model, Shapes
from headrace.backends.migraphx.program import Program
from headrace.backends.migraphx.settings import Settings
from headrace.device.device import Device
from headrace.device.stream import no_capture
from headrace.errors import EngineError
from headrace.fingerprints import file_digest, key_of_text
from headrace.writing import draft_in

T = TypeVar("T")
MOST_PRIVATE_BYTES = 4 << 30
log = logging.getLogger("headrace")


class Store:
    """A file's name is its key and then its checksum: MIGraphX would load a program with damaged weights."""

    def __init__(self, library: Library, settings: Settings, device: Device) -> None:
        self._library, self._settings, self._driver = library, settings, device.driver
        self._hardware = identity(device.driver)
        self._private = PrivateFolder()
        self._folders = [folder for folder in (settings.mxr_dir, self._private.path) if folder is not None]
        self._making: WeakValueDictionary[Shapes, threading.Lock] = WeakValueDictionary()
        self._lock = threading.Lock()

    def program(self, model: Model, shapes: Shapes) -> Program:
        """A new one each time, since a program has one scratch area."""
        with self._lock:
            making = self._making.setdefault(shapes, threading.Lock())
        with making:
            key = self._key(model, shapes)
            if (handle := self._load(key)) is None:
                handle = self._on_device(lambda: self._compile(model, shapes))
                self._save(handle, key)
        with handle.destroyed_on_error():
            return Program(self._library, handle, dict(shapes), model.outputs)

    def _key(self, model: Model, shapes: Shapes) -> str:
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

    def _compile(self, model: Model, shapes: Shapes) -> Owned:
        library, settings = self._library, self._settings
        program = model.parse(shapes)
        if settings.fp16 or settings.bf16:
            library.call("quantize_fp16" if settings.fp16 else "quantize_bf16", program)
        options = library.create("compile_options")
        library.call("compile_options_set_offload_copy", options, False)
        library.call("compile_options_set_fast_math", options, False)  # it would also narrow 64-bit types
        library.call("compile_options_set_exhaustive_tune_flag", options, settings.exhaustive_tune)
        with program.destroyed_on_error():
            library.call("program_compile", program, library.create("target", settings.target.encode()), options)
        return program

    def _load(self, key: str) -> Owned | None:
        for path in [path for folder in self._folders for path in folder.glob(f"{key}-*.mxr")]:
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

    def _write(self, program: Owned, path: Path) -> None:
        self._library.call("save", program, os.fsencode(path), self._library.create("file_options"))

    def _save(self, program: Owned, key: str) -> None:
        for folder in self._folders:
            try:
                if folder is self._settings.mxr_dir:
                    folder.mkdir(parents=True, exist_ok=True)
                with draft_in(folder) as draft:
                    self._on_device(partial(self._write, program, draft))
                    draft.replace(folder / _name(key, draft))
                break
            except (OSError, EngineError) as error:
                log.warning("A compiled program could not be saved in %r: %s", str(folder), str(error))
        self._trim()

    def _trim(self) -> None:
        """Every file holds the weights."""
        with suppress(OSError):  # another thread is at it
            files = sorted(self._private.path.glob("*.mxr"), key=lambda path: path.stat().st_mtime_ns)
            while len(files) > 1 and sum(path.stat().st_size for path in files) > MOST_PRIVATE_BYTES:
                files.pop(0).unlink()

    def close(self) -> None:
        self._private.remove()


def _name(key: str, path: Path) -> str:
    return f"{key}-{file_digest(path)[:32]}.mxr"
