"""Putting the subclass in the place of `onnxruntime.InferenceSession`, and taking it out again."""

import sys
from abc import ABCMeta
from functools import wraps
from types import ModuleType
from typing import Any

from headrace.device.device import Device
from headrace.dropin import inference_session
from headrace.dropin.choice import Wishes, check_wishes
from headrace.dropin.torch_waits import torch_waits

_ORIGINAL = inference_session.OrtSession  # type: ignore[attr-defined]


def _for_any_session(name: str) -> Any:
    """A subclass from before the swap may call `onnxruntime.InferenceSession.run(self, ...)`, and is not ours."""
    base = inference_session.InferenceSession
    ours, theirs = getattr(base, name), getattr(_ORIGINAL, name)

    @wraps(ours)
    def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return (ours if isinstance(self, base) else theirs)(self, *arguments, **keywords)

    return method


class InferenceSession(inference_session.InferenceSession, metaclass=ABCMeta):
    """What `onnxruntime.InferenceSession` is after `install`."""

    _wishes: Wishes | None = None
    __init__ = _for_any_session("__init__")
    run = _for_any_session("run")
    run_async = _for_any_session("run_async")

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        """Sessions that were made before the swap must still pass a client's `isinstance`."""
        return issubclass(other, _ORIGINAL) if cls is InferenceSession else NotImplemented


def install(device: str | Device | None = None, **keywords: Any) -> None:
    """From now on, `onnxruntime.InferenceSession` makes Headrace's sessions. Another call replaces these arguments.

    device: overrides the providers that clients ask for.
    keywords: those of `Session`, but for `engine`, `options`, `example`, `plan`, `merge` and `queue`. They apply to
        every model.
    """
    InferenceSession._wishes = check_wishes(device, **keywords)
    _replace(_ORIGINAL, InferenceSession)
    torch_waits.install()


def uninstall() -> None:
    """Undo `install`. Sessions that exist stay as they are."""
    InferenceSession._wishes = None  # for the subclasses and aliases that cannot be found
    _replace(InferenceSession, _ORIGINAL)
    torch_waits.uninstall()


def _replace(old: type, new: type) -> None:
    """In every module, since a client may have run `from onnxruntime import InferenceSession` already."""
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and name not in (__name__, _ORIGINAL.__module__):
            names = object.__getattribute__(module, "__dict__")  # a lazy module loads on any other access
            if names.get("InferenceSession") is old:
                names["InferenceSession"] = new
