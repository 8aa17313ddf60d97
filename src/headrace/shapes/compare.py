"""Whether two results are the same but for rounding."""

import math
from collections.abc import Mapping

import numpy as np

from headrace.shapes.specs import Array

_TOLERANCE_BY_ITEMSIZE = {1: 0.0, 2: 1e-2, 4: 1e-4, 8: 1e-9}
_LOOSEST = 0.1
OTHER_KERNELS = 100
"""The slack between two runs that may choose kernels that round differently."""


def is_exact(array: Array) -> bool:
    return array.dtype.kind in "biu"


def difference(actual: Array, expected: Array) -> float:
    """The largest difference as a share of the largest expected magnitude; infinite if shapes or NaNs differ."""
    if actual.shape != expected.shape:
        return math.inf
    if actual.tobytes() == expected.tobytes():
        return 0.0
    left, right = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(right)
    if not np.array_equal(left[~finite], right[~finite], equal_nan=True) or not np.isfinite(left[finite]).all():
        return math.inf
    largest = np.abs(left[finite] - right[finite]).max(initial=0)
    return float(largest / max(np.abs(right[finite]).max(initial=0), 1e-30))


def agree(actual: Array, expected: Array, slack: float = 1) -> bool:
    if is_exact(expected):
        return np.array_equal(actual, expected)
    return difference(actual, expected) <= min(_TOLERANCE_BY_ITEMSIZE[expected.dtype.itemsize] * slack, _LOOSEST)


def moved_axes(
    exact: Mapping[str, Array], padded: Mapping[str, Array]
) -> dict[tuple[str, int], tuple[int, int]] | None:
    """The output axes whose size changed, with both sizes; None if a rank changed."""
    if any(array.ndim != padded[name].ndim for name, array in exact.items()):
        return None
    return {
        (name, axis): sizes
        for name, array in exact.items()
        for axis, sizes in enumerate(zip(array.shape, padded[name].shape, strict=True))
        if sizes[0] != sizes[1]
    }


def variant(array: Array) -> Array:
    """Other values that are valid wherever these were: an index shrinks, and a divisor stays clear of zero."""
    if array.dtype.kind == "b":
        return np.asarray(~array)
    if is_exact(array):
        return np.asarray(np.sign(array))
    return np.asarray(array.astype(np.float32) * 0.5 + 0.25).astype(array.dtype)
