"""Headrace keeps a GPU fed. Names load on first use, so importing it starts no engine and no GPU context."""

from importlib import import_module
from typing import TYPE_CHECKING

from headrace.errors import (
    BusyError,
    CaptureError,
    ClosedError,
    DeviceError,
    EngineError,
    HeadraceError,
    InputError,
    ModelError,
    OutOfMemoryError,
    RaceError,
)

if TYPE_CHECKING:
    from headrace.check.checker import check
    from headrace.check.timeline import trace
    from headrace.device.device import Device, copy
    from headrace.device.scratch import Scratch
    from headrace.device.stream import Event, Stream
    from headrace.device.tensor import Tensor
    from headrace.drivers import devices
    from headrace.dropin import install, uninstall
    from headrace.dropin.inference_session import InferenceSession
    from headrace.pipeline import Pipeline
    from headrace.serving.futures import Future
    from headrace.serving.state.state import State
    from headrace.session.session import Session
    from headrace.stored.plan import Plan
    from headrace.tune.tuner import tune

__all__ = [
    "BusyError",
    "CaptureError",
    "ClosedError",
    "Device",
    "DeviceError",
    "EngineError",
    "Event",
    "Future",
    "HeadraceError",
    "InferenceSession",
    "InputError",
    "ModelError",
    "OutOfMemoryError",
    "Pipeline",
    "Plan",
    "RaceError",
    "Scratch",
    "Session",
    "State",
    "Stream",
    "Tensor",
    "check",
    "copy",
    "devices",
    "install",
    "trace",
    "tune",
    "uninstall",
]

_HOMES = {
    "Device": "device.device",
    "Event": "device.stream",
    "Future": "serving.futures",
    "InferenceSession": "dropin.inference_session",
    "Pipeline": "pipeline",
    "Plan": "stored.plan",
    "Scratch": "device.scratch",
    "Session": "session.session",
    "State": "serving.state.state",
    "Stream": "device.stream",
    "Tensor": "device.tensor",
    "check": "check.checker",
    "copy": "device.device",
    "devices": "drivers",
    "install": "dropin",
    "trace": "check.timeline",
    "tune": "tune.tuner",
    "uninstall": "dropin",
}

# Loading a package sets its name here, but only once. So these two, which load nothing, do it now and give it up.
import_module("headrace.check")
import_module("headrace.tune")
globals().pop("check", None)
globals().pop("tune", None)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'headrace' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"headrace.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
