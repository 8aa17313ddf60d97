"""What the engines add to the keys of a machine and of a model. Nothing here imports one."""

import sys
from contextlib import suppress
from typing import Any

from headrace.backends.migraphx import hardware, library
from headrace.drivers.protocol import Driver
from headrace.errors import DeviceError

ENGINE_PACKAGES = "onnxruntime onnxruntime-gpu onnxruntime-migraphx torch triton"
PROGRAMS_DEPEND_ON = ("kind", "device", "hip", "migraphx")
"""The entries of a machine that must match for its compiled programs to serve on another."""


def compiler(driver: Driver, machine: dict[str, Any]) -> dict[str, str]:
    """The entries that say what compiles programs here, and for which GPU."""
    found = {}
    with suppress(DeviceError):
        loaded = library.load()
        found["migraphx"] = "{}.{}.{}+{:.12}".format(*loaded.version, loaded.build)
    if "hip" in machine:  # many AMD GPUs share a name
        found["device"] = ", ".join(map(str, hardware.identity(driver)[:3]))
    return found


def imported_version() -> str | None:
    """ONNX Runtime's, if it is in use. A build from source has no metadata that gives it."""
    return getattr(sys.modules.get("onnxruntime"), "__version__", None)


def outline(model: Any) -> list[Any]:
    """A PyTorch model's name, and the names, shapes and types of its weights."""
    model = getattr(model, "_orig_mod", model)
    state = getattr(model, "state_dict", {})
    tensors = (state() if callable(state) and not isinstance(model, type) else state) or {}
    weights = tensors.items() if isinstance(tensors, dict) else ()
    described = [(name, list(t.shape), str(t.dtype)) for name, t in weights if hasattr(t, "shape")]
    return [getattr(model, "__qualname__", type(model).__qualname__), described]
