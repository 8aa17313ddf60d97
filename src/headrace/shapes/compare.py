"""Whether two results are the same but for rounding. Every check of a route, a padding or a plan uses this.

Rounding is judged against the size of a result's ordinary values. Models also write sentinels, such as -1e9 behind a
mask, and put large coordinates beside small scores. Neither may widen the tolerance for the rest.
"""

import math
from collections.abc import Mapping

import numpy as np

from headrace.shapes.specs import Array

_TOLERANCE_BY_ITEMSIZE = {1: 0.0, 2: 1e-2, 4: 1e-4, 8: 1e-9}
_LOOSEST = 0.1
OTHER_KERNELS = 100
"""The slack between two runs that may choose kernels that round differently."""
_LEAST_SENTINEL, _GAP = 100, 30
"""A sentinel is at least this large, and this many times larger than the largest ordinary value."""
_MOST_NOISE = 3
"""Times the difference between two of the engine's own answers."""
_MOST_FLIPPED = 0.01
_LEAST_SLICE = 8
"""Fewer values than this say too little about the size of their kind."""


def is_exact(array: Array) -> bool:
    return array.dtype.kind in "biu"


def difference(actual: Array, expected: Array) -> float:
    """The largest difference as a share of the ordinary values' size; infinite if shapes or NaNs differ."""
    if actual.shape != expected.shape:
        return math.inf
    if actual.tobytes() == expected.tobytes():
        return 0.0
    wide: type = np.float32 if expected.itemsize <= 4 and not is_exact(expected) else np.float64
    left: Array = actual.astype(wide)
    right: Array = expected.astype(wide)
    if not (finite := np.isfinite(right)).all():
        if not np.array_equal(left[~finite], right[~finite], equal_nan=True):
            return math.inf
        left, right = np.where(finite, left, 0), np.where(finite, right, 0)
    if not np.isfinite(left).all():
        return math.inf
    with np.errstate(over="ignore"):
        errors, sizes = np.abs(left - right), np.abs(right)
        return float((errors / np.maximum(sizes, _scale(sizes, errors))).max())


def _scale(sizes: Array, errors: Array) -> Array | float:
    """For each element, the size of the ordinary values that are near it."""
    if (largest := float(sizes.max())) <= 1:
        return max(largest, 1e-30)
    if largest >= _LEAST_SENTINEL:
        # A large value that shows no rounding is no evidence of any.
        sizes = np.where((sizes >= _LEAST_SENTINEL) & (errors == 0), 0, sizes)
        steps = np.unique(
            np.append(sizes[sizes >= _LEAST_SENTINEL], sizes.max(where=sizes < _LEAST_SENTINEL, initial=0))
        )
        if (gaps := np.flatnonzero((steps[1:] / _GAP >= steps[:-1]) & (steps[:-1] > 0))).size:
            sizes = np.where(sizes > steps[gaps[0]], 0, sizes)
    scale: Array = np.maximum(sizes.max(), 1e-30)
    for axis, length in enumerate(sizes.shape):
        if length > 1 and sizes.size >= length * _LEAST_SLICE:
            others = tuple(other for other in range(sizes.ndim) if other != axis)
            scale = np.minimum(scale, np.maximum(sizes.max(others, keepdims=True), 1))
    return scale


def agree(actual: Array, expected: Array, slack: float = 1) -> bool:
    if is_exact(expected):
        return np.array_equal(actual, expected)
    tolerance = min(_TOLERANCE_BY_ITEMSIZE[expected.dtype.itemsize] * slack, _LOOSEST)
    return _is_plainly_within(actual, expected, tolerance) or difference(actual, expected) <= tolerance


def _is_plainly_within(actual: Array, expected: Array, tolerance: float) -> bool:
    """A short cut for large results, with no sentinel, whose worst error is small beside the least possible scale."""
    if actual.shape != expected.shape or not actual.dtype == expected.dtype == np.float32 or not expected.size:
        return False
    if not (largest := max(expected.max(), -expected.min())) < _LEAST_SENTINEL:
        return False
    errors = actual - expected
    return bool(max(errors.max(), -errors.min()) <= tolerance * min(largest, 1))


def is_near(actual: Array, first: Array, second: Array) -> bool:
    """Whether it is about as close to two right answers as they are to each other."""
    if agree(actual, first, OTHER_KERNELS) or agree(actual, second, OTHER_KERNELS):
        return True
    if not actual.shape == first.shape == second.shape:
        return False
    if is_exact(first):
        return bool((actual != first).sum() <= _MOST_NOISE * (second != first).sum())
    return difference(actual, first) <= _MOST_NOISE * difference(second, first) < np.inf


def is_mostly_near(actual: Array, expected: Array) -> bool:
    """For labels, a few of which rounding may flip."""
    if actual.shape != expected.shape or np.isnan(actual).any():
        return False
    return bool((~np.isclose(actual, expected, 1e-2, 1e-2)).sum() <= _MOST_FLIPPED * expected.size)


def blind_output(one: Mapping[str, Array], other: Mapping[str, Array]) -> str | None:
    """Given results for two different inputs, an output whose agreement in an experiment would show nothing.

    A label or a saturated value stays the same under an error that changes it on the next request.
    """
    for name, array in one.items():
        if is_exact(array) or agree(other[name], array):
            return name
    return None


def poison(expected: Array) -> Array:
    """Values that differ from these in every element, to fill an output with before the run that must write it."""
    if is_exact(expected):
        return np.asarray(~expected)
    poisoned = np.full(expected.shape, np.nan, expected.dtype)
    poisoned[np.isnan(expected)] = 0
    return poisoned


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
