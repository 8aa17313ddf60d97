"""A wait in the middle of a session's destruction.

A run that failed or did not wait leaves pinned tables behind. A dying session frees them in a callback on its stream,
and then lets go of the pinned arena. If the callback comes last it destroys the arena, which the driver forbids there,
and the process aborts. Between those two steps the session lets go of its initializers, so we give it one, the anchor,
whose release waits for the stream.
"""

import atexit
import ctypes
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import onnx

from headrace.backends.ort.releases import from_dlpack
from headrace.errors import HeadraceError

NAME = "headrace.anchor"
_sessions: weakref.WeakSet[Any] = weakref.WeakSet()


def with_anchor(model: onnx.ModelProto) -> bytes:
    """Serialised messages merge when joined. It is an output so that the optimiser keeps it."""
    graph = onnx.GraphProto(
        initializer=[onnx.numpy_helper.from_array(np.zeros(1, np.float32), NAME)],
        output=[onnx.helper.make_tensor_value_info(NAME, onnx.TensorProto.FLOAT, [1])],
    )
    return bytes(model.SerializeToString() + onnx.ModelProto(graph=graph).SerializeToString())


def create_anchored(create: Callable[[], Any], options: Any, wait: Callable[[], None]) -> Any:
    """`create` makes a session with `options`, from a model that has the anchor."""
    array = np.zeros(1, np.float32)
    weakref.finalize(array, _quietly, wait).atexit = False
    value = from_dlpack(array)
    options.add_initializer(NAME, value)
    session = create()
    session._model_bytes = None  # its copy of the file serves only a fallback that we turn off
    _sessions.add(session)
    return session


def _quietly(wait: Callable[[], None]) -> None:
    with suppress(HeadraceError):  # after a fatal error no callback runs
        wait()


@atexit.register
def _keep_survivors() -> None:
    """Once the interpreter is shutting down no anchor would be released, so these are left to the system."""
    for session in list(_sessions):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))
