"""What tells one model, or one machine, from another."""

import os
import platform
import time
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from headrace.backends import is_code
from headrace.backends.identity import ENGINE_PACKAGES, compiler, outline
from headrace.device.device import Device
from headrace.drivers.versions import versions
from headrace.errors import InputError, ModelError
from headrace.fingerprints import file_identity, key_of, stamp
from headrace.stored import bundle, digests

IN_PYTHON = "python-"
"""Starts the digest of a model whose code cannot be read. Such a digest catches a mix-up, and keys no cache entry."""
_PACKAGES = f"headrace numpy onnx {ENGINE_PACKAGES} cuda-bindings"
_PACKAGES += " nvidia-cudnn-cu13 nvidia-cublas nvidia-cuda-runtime rocm-bindings-hip"


def model_digest(model: Any, memo: digests.Memo | None = None) -> str:
    if isinstance(model, str | os.PathLike):
        return bundle.read_plan(Path(model)).model if bundle.is_bundle(model) else digests.of_file(Path(model), memo)
    if is_code(model):
        return IN_PYTHON + key_of(outline(model))
    return digests.of_bytes(content(model))


def model_size(model: Any) -> int | None:
    """The number that its digest starts with, if it is a file or bytes."""
    if isinstance(model, str | os.PathLike):
        with suppress(OSError, ValueError):
            return os.stat(model).st_size
    return len(model) if isinstance(model, bytes) else None


class Loaded:
    """A model that an engine is about to load. It can be hashed later, unless its files change meanwhile."""

    def __init__(self, model: Any, digest: str | None = None, origin: Path | None = None) -> None:
        self.model, self._digest, self._since_ns = model, digest, time.time_ns()
        self._path = Path(model).absolute() if isinstance(model, str | os.PathLike) else None
        self.label = str(origin or self._path or "a model in memory")
        self._identity = self._identify()
        self._stamp: object = None

    def _identify(self) -> object:
        with suppress(OSError, ValueError):
            return self._path and file_identity(self._path)
        return None

    def seal(self) -> None:
        """Before the caller goes on, and can rewrite a small file within one tick of the clock."""
        self._stamp = stamp(self._path)

    def digest(self, memo: digests.Memo) -> str:
        if self._digest is not None or self._path is None:
            return self._digest or model_digest(self.model)
        digest = digests.of_file(self._path, memo, self._since_ns)
        if (self._identify(), stamp(self._path)) != (self._identity, self._stamp):
            raise ModelError(f"{self.label!r} has changed since it was loaded")
        return digest


def content(model: Any) -> bytes:
    """Of an ONNX model in memory."""
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if not hasattr(model, "SerializeToString"):
        raise InputError(f"a model is a path, bytes or an onnx.ModelProto, not {type(model).__name__}")
    return bytes(model.SerializeToString())


def machine(device: str | Device) -> dict[str, Any]:
    driver = Device(device).driver
    name = f"{platform.machine()} CPU" if driver.is_host else driver.description
    found = {"kind": driver.kind, "device": name, "cores": os.cpu_count(), **versions(driver.kind), **_packages()}
    return found | compiler(driver, found)


@cache
def _packages() -> dict[str, str]:
    """Those installed, and not only those imported, so that every process on a machine says the same."""
    found = {}
    for name in _PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found
