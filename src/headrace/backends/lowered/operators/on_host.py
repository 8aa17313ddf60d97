"""Shape arithmetic in NumPy, where it costs a microsecond or two.

Each takes the attributes of its namesake in the table. That one serves, on the CPU, for every other operator whose
inputs are all on the host, and where one of these returns NotImplemented.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from headrace.backends.lowered.operators.layout import ranges, reshaped, squeezed, unsqueezed
from headrace.backends.lowered.operators.table import Ints, ints
from headrace.models.onnx.load import DTYPES
from headrace.shapes.specs import Array

_ZERO = np.float32(0)


def _slice(x: Array, starts: Ints, ends: Ints, axes: Ints = None, steps: Ints = None) -> Any:
    for axis, kept in ranges(x.shape, starts, ends, axes, steps):
        x = x.take(np.arange(kept.start, kept.stop, kept.step), axis)
    return x


def _divide(a: Array, b: Array) -> Any:
    return a // b if a.dtype.kind == "i" and (a >= 0).all() and (b > 0).all() else NotImplemented


def _range(start: Array, limit: Array, delta: Array) -> Any:
    is_whole = start.dtype.kind == "i"
    return np.arange(start.item(), limit.item(), delta.item(), dtype=start.dtype) if is_whole else NotImplemented


ON_HOST: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Cast": lambda x, to: x.astype(DTYPES[to]),
    "Concat": lambda *parts, axis: np.concatenate(parts, axis) if all(x.size for x in parts) else NotImplemented,
    "ConstantOfShape": lambda shape, value=_ZERO: np.full(ints(shape), value.item(), value.dtype),
    "Div": _divide,
    "Equal": np.equal,
    "Gather": lambda x, indices, axis=0: x.take(indices, axis),
    "Greater": np.greater,
    "Less": np.less,
    "Mul": np.multiply,
    "Not": np.logical_not,
    "Range": _range,
    "Reshape": lambda x, shape, allowzero=0: x.reshape(reshaped(x.shape, shape, allowzero)),
    "Slice": _slice,
    "Squeeze": lambda x, axes=None: x.reshape(squeezed(x.shape, axes)),
    "Sub": np.subtract,
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Unsqueeze": lambda x, axes: x.reshape(unsqueezed(x.shape, axes)),
    "Where": np.where,
}
