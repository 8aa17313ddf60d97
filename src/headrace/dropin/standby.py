"""The client's own ONNX Runtime session, which is loaded only when something needs it."""

import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as OrtSession

from headrace.backends.ort.settings import AMD, CUDA
from headrace.device.stream import no_capture
from headrace.dropin.choice import Providers
from headrace.errors import ModelError
from headrace.fingerprints import changed_since, stamp
from headrace.models.onnx.load import read


class Standby:
    """What it takes to load that session later, as the client would have had it at first."""

    def __init__(self, model: str | bytes, copy_options: Callable[[], Any], providers: Providers) -> None:
        self._model, self._copy_options, self._providers = model, copy_options, providers
        self.stamp, self.time_ns = stamp(model), time.time_ns()
        self.session: Any = None
        self._locks: dict[int, threading.Lock] = {}
        """By process, since a thread of the parent may have held its lock at a fork."""
        self._kept: str | None = None
        if isinstance(model, str):  # programs delete temporary models once they are loaded
            self._kept = f"/proc/self/fd/{(file := os.open(model, os.O_RDONLY))}"
            weakref.finalize(self, os.close, file)

    def load(self) -> Any:
        if self.session is None:
            # Creating the provider waits for the whole device.
            with no_capture if {CUDA, *AMD} & self._providers.keys() else nullcontext():  # noqa: SIM117
                with self._locks.setdefault(os.getpid(), threading.Lock()):
                    if self.session is None:
                        self.session = OrtSession(self._source(), self._copy_options(), list(self._providers.items()))
        return self.session

    def _source(self) -> str | bytes:
        if self._kept is None:
            return self._model
        if is_unchanged(self._model, self.stamp, self.time_ns):
            return self._model
        if stamp(self._model) != self.stamp == stamp(self._kept):
            with open(self._kept, "rb") as file:
                return read(file.read())[0].content  # which refuses one with external weights
        raise ModelError(
            f"this request needs ONNX Runtime's own session, and {self._model!r} or its weights have changed since "
            "they were loaded; make a new session"
        )


def is_unchanged(model: str | bytes, loaded: object, loaded_ns: int) -> bool:
    """`loaded` is the model's stamp at `loaded_ns`."""
    if stamp(model) != loaded:
        return False
    return isinstance(model, bytes) or not changed_since(read(model)[0].weight_files, loaded_ns)
