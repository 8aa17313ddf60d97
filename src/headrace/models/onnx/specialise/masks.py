"""Puts a known value into a tensor's padding. A mask selects and never multiplies, so NaN cannot leak."""

import math
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from headrace.models.onnx.specialise.counting import broadcast_counts, regrouped_counts
from headrace.models.onnx.specialise.graph import Graph
from headrace.models.onnx.specialise.sizes import Size, Sym, at_bucket, parts, product
from headrace.models.onnx.specialise.tensors import BOOL, FLOAT, INT64, NoRule, Tensor

_TYPES = ir.DataType
_SELECTABLE = {FLOAT, _TYPES.FLOAT16, _TYPES.DOUBLE, _TYPES.INT32, INT64, _TYPES.UINT8}
_WIDER = {
    **dict.fromkeys([_TYPES.INT8, _TYPES.INT16, _TYPES.UINT16], _TYPES.INT32),
    **dict.fromkeys([_TYPES.UINT32, _TYPES.UINT64], INT64),
    _TYPES.BFLOAT16: FLOAT,
}
_FIRST_OPSET = 9  # which added Where, and comparisons of integers


def lowest(dtype: ir.DataType) -> Any:
    return -math.inf if dtype.is_floating_point() else 0 if dtype == BOOL else int(np.iinfo(dtype.numpy()).min)


def highest(dtype: ir.DataType) -> Any:
    return math.inf if dtype.is_floating_point() else 1 if dtype == BOOL else int(np.iinfo(dtype.numpy()).max)


def positions(g: Graph, dim: Size, trailing: int = 0, dtype: ir.DataType = INT64) -> Tensor:
    """0, 1, 2... over the whole allocation of a dimension, followed by axes of size 1."""
    if g.opset < _FIRST_OPSET:
        g.refuse([dim], f"needs a mask, which opset {g.opset} cannot express")
    return g.constant(np.arange(at_bucket(dim)).reshape(-1, *[1] * trailing), dtype)


def view(g: Graph, x: Tensor, dims: Sequence[Size]) -> Tensor:
    """The same elements in the same order."""
    if tuple(dims) == x.dims:
        return x
    shape = [at_bucket(dim) for dim in dims]
    if 0 in shape and not g.studying:
        raise NoRule("reshapes an empty tensor")
    result = g.emit("Reshape", [x, g.constant(shape)], dims)
    result.counts = regrouped_counts(x, dims)
    return result


def expand(g: Graph, x: Tensor, dims: Sequence[Size]) -> Tensor:
    result = g.emit("Expand", [x, g.constant([at_bucket(dim) for dim in dims])], dims)
    result.counts = None if x.counts is None else broadcast_counts(x, len(dims))
    return result


def is_real(g: Graph, dims: Sequence[Size], axes: Iterable[int]) -> Tensor:
    """True outside the padding of these axes. It broadcasts against `dims`."""
    each = [_is_real_along(g, g.tied(dims[axis]), len(dims) - 1 - axis) for axis in sorted(axes)]
    return reduce(lambda first, second: g.math("And", first, second), each)


def _is_real_along(g: Graph, dim: Size, trailing: int) -> Tensor:
    key = "is real", dim, trailing
    if key not in g.memo:
        if len(inner := parts(dim)) == 1:
            g.memo[key] = g.math("Less", positions(g, dim, trailing), dim)
        else:
            grid = expand(g, is_real(g, inner, padded_axes(inner)), inner)
            g.memo[key] = view(g, grid, [at_bucket(dim), *[1] * trailing])
    tensor: Tensor = g.memo[key]
    return tensor


def padded_axes(dims: Sequence[Size], axes: Iterable[int] | None = None) -> frozenset[int]:
    chosen = range(len(dims)) if axes is None else axes
    return frozenset(axis % len(dims) for axis in chosen if isinstance(dims[axis], Sym))


def mask(g: Graph, x: Tensor, axes: Iterable[int] | None, value: Any) -> Tensor:
    """`x` with `value`, a number or a scalar tensor, in the padding of these axes (None for all of them)."""
    wanted = padded_axes(x.dims, axes)
    held = x.fill[1] if x.fill is not None and x.fill[0] == value else frozenset()
    if wanted <= held:
        return x
    key = "mask", x, wanted, value
    if key not in g.memo:
        result = g.memo[key] = choose(g, is_real(g, x.dims, wanted - held), x, value)
        assert result.op is not None
        result.known_dims, result.fill, result.op.is_mask = x.dims, (value, wanted | held), True
    tensor: Tensor = g.memo[key]
    return tensor


def choose(g: Graph, condition: Tensor, x: Tensor, value: Any) -> Tensor:
    """Where(condition, x, value), in operators that every engine has for the type."""
    other = value if isinstance(value, Tensor) else g.constant(value, x.dtype)
    if x.dtype in _SELECTABLE:
        return g.math("Where", condition, x, other)
    if x.dtype == BOOL:
        kept = g.math("And", x, condition)
        return kept if value == 0 else g.math("Or", kept, g.math("And", other, g.math("Not", condition)))
    if x.dtype not in _WIDER:
        raise NoRule(f"needs a mask on {x.dtype.name.lower()} values")
    wide = _WIDER[x.dtype]
    return g.cast(g.math("Where", condition, g.cast(x, wide), g.cast(other, wide)), x.dtype)


def true_mean(g: Graph, mean: Tensor, dims: Sequence[Size]) -> Tensor:
    """Correct a mean over these dimensions that counted their zeroed padding. A sum could overflow in fp16."""
    count = g.tied(product(dims))
    if not any(isinstance(dim, Sym) for dim in dims):
        return mean
    if not mean.dtype.is_floating_point():
        g.refuse(dims, "averages integers along it")
    wide = _TYPES.DOUBLE if mean.dtype == _TYPES.DOUBLE else FLOAT
    ratio = g.math("Div", at_bucket(count), g.number(count, wide))
    return g.cast(g.math("Mul", g.cast(mean, wide), ratio), mean.dtype)
