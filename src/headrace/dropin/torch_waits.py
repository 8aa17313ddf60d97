"""While Headrace is installed, PyTorch's device-wide waits come after a capture of ours, in which they would fail."""

import os
import sys
import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

from headrace.buckets.builder import before_capture
from headrace.device.calls import model_calls
from headrace.device.stream import no_capture

_WAITS = ("_cuda_synchronize", "_accelerator_synchronizeDevice", "_cuda_emptyCache", "_accelerator_emptyCache")
"""The public functions look these up at each call, so a program's `from torch.cuda import synchronize` is covered."""


class TorchWaits:
    """The functions of PyTorch that are replaced. It never imports PyTorch, and looks for it before each capture."""

    def __init__(self) -> None:
        self._is_on = False
        self._originals: dict[tuple[Any, str], Callable[..., Any]] = {}
        self._lock = threading.Lock()

    def install(self) -> None:
        self._is_on = True
        self.replace()

    def replace(self) -> None:
        native = sys.modules.get("torch._C")
        with self._lock:
            for name in _WAITS if self._is_on else ():
                if (native, name) not in self._originals and (original := getattr(native, name, None)) is not None:
                    self._originals[native, name] = original
                    setattr(native, name, _after_captures(original))

    def uninstall(self) -> None:
        with self._lock:
            self._is_on = False
            while self._originals:
                (native, name), original = self._originals.popitem()
                setattr(native, name, original)

    def after_fork(self) -> None:
        self._lock = threading.Lock()


def _after_captures(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def guarded(*arguments: Any, **keywords: Any) -> Any:
        if model_calls.are_on_this_thread():  # a capture may be waiting for a lock that this thread holds
            return original(*arguments, **keywords)
        with no_capture:
            return original(*arguments, **keywords)

    return guarded


torch_waits = TorchWaits()
before_capture.append(torch_waits.replace)
os.register_at_fork(after_in_child=torch_waits.after_fork)
