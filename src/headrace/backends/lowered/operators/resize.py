"""Resize. Where each result comes from is worked out on the host, one axis at a time, in ONNX Runtime's float32."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from headrace.backends.lowered.operators.table import Ints, along, axis_of, highest, ints, lowers, lowest, widened
from headrace.backends.lowered.run import Run, require
from headrace.shapes.specs import Array

_F = np.float32
_TIE = 1e-6
"""How near to halfway between two elements counts as halfway."""


class _Axis(NamedTuple):
    """How one axis is resized."""

    old: int
    new: int
    scale: float
    start: float
    end: float
    transformation: str


@lru_cache(1024)
def _coordinates(axis: _Axis) -> Any:
    """The place in the input of each element of the result."""
    old, new, scale, start, end = map(_F, axis[:5])
    x, half = np.arange(axis.new, dtype=_F), _F(0.5)
    match axis.transformation:
        case "asymmetric":
            return x / scale
        case "align_corners":
            return x * (old - 1) / (new - 1) if new > 1 else x * 0
        case "tf_half_pixel_for_nn":
            return (x + half) / scale
        case "tf_crop_and_resize" if new > 1:
            return start * (old - 1) + x * (end - start) * (old - 1) / (new - 1)
        case "tf_crop_and_resize":
            return x + half * (start + end) * (old - 1)
        case "half_pixel_symmetric":
            return old / 2 * (1 - new / (scale * old)) + (x + half) / scale - half
        case "pytorch_half_pixel" if new <= 1:
            return x * 0
    return (x + half) / scale - half


@lru_cache(1024)
def _nearest(axis: _Axis, rounding: str) -> Any:
    x = _coordinates(axis).astype(np.float64)
    ways = {"floor": np.floor(x), "ceil": np.ceil(x), "round_prefer_ceil": np.floor(x + 0.5 + _TIE)}
    return ways.get(rounding, np.ceil(x - 0.5 - _TIE)).astype(np.int64).clip(0, axis.old - 1)


@lru_cache(1024)
def _taps(axis: _Axis, mode: str, a: float, antialias: int, exclude_outside: int) -> tuple[Any, Any]:
    """The elements that each result mixes, and their weights."""
    x = _coordinates(axis).astype(np.float64)[:, None]
    if mode == "linear" and not antialias:
        x = x.clip(0, axis.old - 1)
    stretch = max(1 / axis.scale, 1) if antialias else 1
    reach = math.ceil(stretch * (1 if mode == "linear" else 2))
    places = np.floor(x).astype(np.int64) + np.arange(1 - reach, reach + 1)
    d = np.abs(places - x) / stretch
    if mode == "linear":
        weights = np.maximum(1 - d, 0)
    else:
        weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a * (d < 2))
    if exclude_outside:
        weights = weights * ((places >= 0) & (places < axis.old))
    total = weights.sum(1, keepdims=True)
    return places.clip(0, axis.old - 1), weights / np.where(total == 0, 1, total)


def _sizes(
    shape: Sequence[int], axes: list[int], scales: Array | None, sizes: Ints, policy: str
) -> list[tuple[int, float]]:
    """The new size and the scale of each of these axes."""
    old, new = np.array([shape[axis] for axis in axes], _F), ints(sizes)
    if scales is not None and scales.size:
        require(not new and scales.shape == old.shape and (scales > 0).all(), "it needs a positive scale for each axis")
        return list(zip((old * scales).astype(np.int64).tolist(), scales.tolist(), strict=True))
    require(len(new) == len(axes), "it needs a size or a scale for each axis")
    ratios = np.where(old == 0, _F(1), np.array(new, _F) / old)
    if policy != "stretch":
        ratios[:] = ratios.min() if policy == "not_larger" else ratios.max()
        new = np.floor(ratios * old + 0.5).astype(np.int64).tolist()
    return list(zip(new, ratios.tolist(), strict=True))


def _native(x: Tensor, changed: dict[int, _Axis], mode: str, rounding: str) -> Tensor | None:
    """An image through PyTorch's own kernel, where that takes the same elements."""
    if x.ndim != 4 or not x.is_floating_point() or min(changed) < 2:
        return None
    size, axes = [changed[axis].new if axis in changed else x.shape[axis] for axis in (2, 3)], changed.values()
    if mode == "nearest":
        # With any other factor, the kernel's own rounding might pick a neighbour.
        doubles = all(a.new % a.old == 0 and (a.new // a.old).bit_count() == 1 for a in axes)
        if doubles and all((_nearest(a, rounding) == np.arange(a.new) * a.old // a.new).all() for a in axes):
            return functional.interpolate(x, size, mode="nearest")
    elif mode == "linear":
        for corners, name in ((False, "half_pixel"), (True, "align_corners")):
            usual = [a._replace(scale=a.new / a.old, transformation=name) for a in axes]
            if all(np.array_equal(_coordinates(a), _coordinates(b)) for a, b in zip(axes, usual, strict=True)):
                return functional.interpolate(x, size, mode="bilinear", align_corners=corners)
    return None


@lowers("Resize", host=(1, 2, 3), grows=True)
def resize(
    run: Run,
    x: Tensor,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Ints = None,
    *,
    antialias: int = 0,
    axes: Ints = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    chosen = [axis_of(axis, x.ndim) for axis in ints(axes) or range(x.ndim)]
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    box = roi.reshape(2, -1).T.tolist() if crops and roi is not None else [(0, 1)] * len(chosen)
    targets = _sizes(x.shape, chosen, scales, sizes, keep_aspect_ratio_policy)
    changed = {
        axis: _Axis(x.shape[axis], new, scale, start, end, coordinate_transformation_mode)
        for axis, (new, scale), (start, end) in zip(chosen, targets, box, strict=True)
        if scale != 1 or new != x.shape[axis]
    }
    mixes_rows = x.ndim > 3 and (0 in changed or (1 in changed and (x.ndim > 4 or 3 in changed)))
    require(mode == "nearest" or not mixes_rows, "ONNX Runtime interpolates along neither the batch nor the channels")
    shape = [changed[axis].new if axis in changed else size for axis, size in enumerate(x.shape)]
    if shape == list(x.shape):  # ONNX Runtime then copies, whatever the scales and the region say.
        return x
    if 0 in shape:
        return x.new_zeros(shape)
    require(x.numel(), "an empty input cannot grow")
    if not antialias and not crops and (y := _native(x, changed, mode, nearest_mode)) is not None:
        return y
    y = x if mode == "nearest" else widened(x) if x.is_floating_point() else x.float()
    rounds = antialias and not x.is_floating_point()  # ONNX Runtime then rounds after each axis, from the last.
    for axis, how in sorted(changed.items(), reverse=True) if rounds else changed.items():
        if mode == "nearest":
            y = y.index_select(axis, run.tensor(_nearest(how, nearest_mode)))
        else:
            places, weights = _taps(how, mode, cubic_coeff_a, antialias, exclude_outside)
            mix = run.tensor(weights.ravel() if y.dtype == torch.float64 else weights.ravel().astype(_F))
            y = y.index_select(axis, run.tensor(places.ravel())) * along(mix, axis, x.ndim)
            y = y.unflatten(axis, places.shape).sum(axis + 1)
            y = (y + 0.5).floor().clamp(lowest(x.dtype), highest(x.dtype)) if rounds else y
    for axis, how in changed.items() if crops else ():
        outside = (_coordinates(how) < 0) | (_coordinates(how) > how.old - 1)
        y = y.masked_fill(along(run.tensor(outside), axis, x.ndim), extrapolation_value)
    return y.to(x.dtype)


@lowers("Upsample", host=(1,), grows=True)
def upsample(run: Run, x: Tensor, scales: Any, *, mode: str = "nearest") -> Tensor:
    require(((scales := np.asarray(scales, _F)) >= 1).all(), "it needs scales of at least 1")
    return resize(run, x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
