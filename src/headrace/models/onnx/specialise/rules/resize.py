"""Resize. With a fixed scale it only needs the last real row repeated; otherwise it becomes Gathers."""

from typing import Any

from headrace.models.onnx.specialise.fold import scaled
from headrace.models.onnx.specialise.graph import Graph
from headrace.models.onnx.specialise.masks import mask, positions, view
from headrace.models.onnx.specialise.moves import clamp, compact, repeat_last
from headrace.models.onnx.specialise.sizes import Size, Sym, at_bucket, less, maximum, plain, quotient
from headrace.models.onnx.specialise.step import Rule, Step
from headrace.models.onnx.specialise.tensors import FLOAT, INT64, NoRule, Tensor

_BY_SCALE = ("half_pixel", "pytorch_half_pixel", "asymmetric", "tf_half_pixel_for_nn")
_RESAMPLES = "resamples it"
_TIE = 1e-6  # a coordinate this close to a half counts as one


def _resize(step: Step) -> list[Tensor]:
    g, x, is_old = step.g, step[0], step.g.opset < 11
    transform = step.attribute("coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel")
    is_floored = (step.attribute("mode", "nearest"), step.attribute("nearest_mode")) == ("nearest", "floor")
    is_covered = not transform.startswith("tf_") or (transform in _BY_SCALE and is_floored)
    if not is_covered or step.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise NoRule("moves rows by a rule that is not covered")
    axes = [range(x.rank)[axis] for axis in step.attribute("axes") or range(x.rank)]
    sizes = step.sizes(3)
    scales: list[Any] = [None] * len(axes) if sizes else step.constants(1 if is_old else 2, "scales")
    dims, by_hand = list(x.dims), {}
    for axis, scale, size in zip(axes, scales, sizes or scales, strict=True):
        old = g.tied(plain(dims[axis]))
        if scale == 1 or (sizes and g.tied(size) == old):
            continue
        x = compact(g, x, [axis])
        new = dims[axis] = size if sizes else scaled(old, scale)
        g.depend([old, new], _RESAMPLES)
        g.require(less(0, new))
        # ONNX's shape inference multiplies in double precision, and an engine may fail where it disagrees.
        is_misjudged = not sizes and int(at_bucket(old) * scale) != at_bucket(new)
        if not isinstance(old, Sym) and not isinstance(new, Sym) and not (is_misjudged and _is_plain(step, transform)):
            continue
        if not _is_plain(step, transform):
            g.refuse([old, new], "has no mask rule for its filter or its coordinates")
        if not sizes and scale != int(scale):  # An engine copies an axis whose size stays the same.
            g.require(less(old, new) if scale > 1 else less(new, old))
        ratio = quotient(g.tied(new), old) if sizes else scale
        if not isinstance(ratio, int | float) or transform not in _BY_SCALE or (is_misjudged and g.opset >= 11):
            by_hand[axis] = scale
            continue
        g.require(transform != "pytorch_half_pixel" or less(1, new))
        if not _stays_inside(step, transform, ratio):
            x = repeat_last(g, x, axis)
    resized = [x.dims[axis] if axis in by_hand else dim for axis, dim in enumerate(dims)]
    if tuple(resized) != x.dims or not by_hand:
        if step.attribute("mode", "nearest") != "nearest":
            # An engine also reads the next row, with weight 0, on an image axis whose size stays the same.
            x = mask(g, x, [n for n in range(x.rank > 3, x.rank) if resized[n] == x.dims[n]], 0)
        step[0] = x
        if sizes:
            step[3] = g.constant([at_bucket(resized[axis]) for axis in axes])
        elif by_hand:
            step[2] = g.constant([1 if axis in by_hand else n for axis, n in zip(axes, scales, strict=True)], FLOAT)
        (x,) = step.emit(resized)
    for axis, scale in by_hand.items():
        x = _resample(step, x, axis, dims[axis], _coordinates(g, transform, x.dims[axis], dims[axis], scale))
    return [x]


def _is_plain(step: Step, transform: str) -> bool:
    is_filtered = step.attribute("antialias") or step.attribute("exclude_outside")
    return not is_filtered and transform in (*_BY_SCALE, "align_corners")


def _stays_inside(step: Step, transform: str, scale: float) -> bool:
    """Whether the last real output reads no row beyond the last real one."""
    if step.attribute("mode", "nearest") != "nearest" or scale != int(scale):
        return False
    rounding = step.attribute("nearest_mode", "floor" if step.g.opset < 11 else "round_prefer_floor")
    return bool(rounding == "floor" or (rounding != "ceil" and transform != "asymmetric"))


def _coordinates(g: Graph, transform: str, old: Size, new: Size, scale: float | None) -> Tensor:
    """Where each output lies in the input, in the same float32 steps as the engines take."""
    rows = positions(g, new, dtype=FLOAT)
    if transform == "align_corners":
        return g.math("Div", g.math("Mul", rows, old - 1), maximum(new - 1, 1))
    ratio = g.math("Div", new, g.number(old, FLOAT)) if scale is None else scale
    if transform == "asymmetric":
        return g.math("Div", rows, ratio)
    centres = g.math("Div", g.math("Add", rows, 0.5), ratio)
    if transform == "tf_half_pixel_for_nn":
        return centres
    centres = g.math("Sub", centres, 0.5)
    return centres if transform == "half_pixel" else g.math("Mul", centres, less(1, new))


def _resample(step: Step, x: Tensor, axis: int, new: Size, at: Tensor) -> Tensor:
    g, mode, last = step.g, step.attribute("mode", "nearest"), x.dims[axis] - 1

    def rows(index: Tensor) -> Tensor:
        return g.emit("Gather", [x, clamp(g, g.cast(index, INT64), 0, last)], x.resized(axis, new), axis=axis)

    below, rounding = g.math("Floor", at), step.attribute("nearest_mode", "round_prefer_floor")
    if mode == "nearest":
        if rounding in ("floor", "ceil"):
            return rows(g.math(rounding.capitalize(), at))
        half = 0.5 + {"round_prefer_floor": _TIE, "round_prefer_ceil": -_TIE}[rounding]
        return rows(g.math("Add", below, g.cast(g.math("Less", half, g.math("Sub", at, below)), FLOAT)))
    if not x.dtype.is_floating_point():
        g.refuse([x.dims[axis], new], "interpolates integers along it")
    fraction = view(g, g.math("Sub", at, below), [at_bucket(new), *[1] * (x.rank - 1 - axis)])
    total = None
    for offset, polynomial in _taps(mode, step.attribute("cubic_coeff_a", -0.75)).items():
        weight = g.constant(polynomial[0], FLOAT)
        for coefficient in polynomial[1:]:
            weight = g.math("Add", g.math("Mul", weight, fraction), coefficient)
        term = g.math("Mul", rows(g.math("Add", below, offset)), g.cast(weight, x.dtype))
        total = term if total is None else g.math("Add", total, term)
    assert total is not None
    return total


def _taps(mode: str, a: float) -> dict[int, list[float]]:
    """The weight of each neighbour, as a polynomial in the fraction, highest power first."""
    if mode == "linear":
        return {0: [-1, 1], 1: [1, 0]}
    if mode != "cubic":
        raise NoRule(f"has no mask rule for the mode {mode!r}")
    return {-1: [a, -2 * a, a, 0], 0: [a + 2, -a - 3, 0, 1], 1: [-a - 2, 2 * a + 3, -a, 0], 2: [-a, a, 0, 0]}


RULES: dict[str, Rule] = {"Resize": _resize, "Upsample": _resize}
