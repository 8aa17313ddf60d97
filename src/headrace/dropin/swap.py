"""Putting the subclass in the place of `onnxruntime.InferenceSession`, and taking it out again."""

import sys
from abc import ABCMeta
from functools import wraps
from types import ModuleType
from typing import Any

from onnxruntime.capi.onnxruntime_inference_collection import IOBinding as OrtBinding

from headrace.dropin import binding, inference_session
from headrace.dropin.torch_waits import torch_waits
from headrace.dropin.wishes import Wishes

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
    run_with_iobinding = _for_any_session("run_with_iobinding")
    run_with_ort_values = _for_any_session("run_with_ort_values")

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        """Sessions that were made before the swap must still pass a client's `isinstance`."""
        return issubclass(other, _ORIGINAL) if cls is InferenceSession else NotImplemented


class IOBinding(binding.IOBinding, metaclass=ABCMeta):
    """What `onnxruntime.IOBinding` is after `install`, for clients that make theirs without `io_binding()`."""

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        return issubclass(other, OrtBinding) if cls is IOBinding else NotImplemented


def swap_in(wishes: Wishes) -> None:
    InferenceSession._wishes = wishes
    _replace(_ORIGINAL, InferenceSession)
    _replace(OrtBinding, IOBinding)
    torch_waits.install()


def swap_out() -> None:
    InferenceSession._wishes = None  # for the subclasses and aliases that cannot be found
    _replace(InferenceSession, _ORIGINAL)
    _replace(IOBinding, OrtBinding)
    torch_waits.uninstall()


def unmatched_patterns() -> list[str]:
    """Those of the last `install(models=...)` that no model's file has matched."""
    return [] if (wishes := InferenceSession._wishes) is None else wishes.unmatched


def _replace(old: type, new: type) -> None:
    """In every module, since a client may have run `from onnxruntime import InferenceSession` already."""
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and name not in (__name__, _ORIGINAL.__module__):
            names = object.__getattribute__(module, "__dict__")  # a lazy module loads on any other access
            if names.get(old.__name__) is old:
                names[old.__name__] = new
