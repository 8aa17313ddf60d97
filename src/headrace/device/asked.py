"""The shape and type that a caller asks a tensor to have."""

import operator
from collections.abc import Sequence
from math import prod

import numpy as np
from numpy.typing import DTypeLike

from headrace.errors import InputError
from headrace.shapes.specs import DType, Shape, format_shape


def checked(shape: int | Sequence[int], dtype: DTypeLike) -> tuple[Shape, DType]:
    try:
        dims = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
        kind = np.dtype(dtype)
    except TypeError as error:
        raise InputError(f"cannot make a tensor of shape {shape!r} and type {dtype!r}: {error}") from error
    if min(dims, default=0) < 0 or prod(dims) * kind.itemsize >= 1 << 48:
        raise InputError(f"cannot make a tensor of shape {format_shape(dims)}")
    if kind.hasobject or kind.kind in "SUT" or not kind.isnative:
        raise InputError(f"a tensor holds numbers in the machine's byte order, not {kind}")
    return dims, kind
