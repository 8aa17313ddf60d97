"""Operators that read sizes, or make a tensor from them."""

from typing import Any

import numpy as np
import onnx_ir as ir

from headrace.models.onnx.specialise.fold import whole
from headrace.models.onnx.specialise.masks import choose, expand, positions
from headrace.models.onnx.specialise.moves import conform
from headrace.models.onnx.specialise.sizes import (
    Size,
    Sym,
    apply,
    at_bucket,
    at_most,
    at_sample,
    equal,
    is_integer,
    maximum,
    merged,
    plain,
    product,
)
from headrace.models.onnx.specialise.step import AS_NUMBER, Rule, Step
from headrace.models.onnx.specialise.tensors import FLOAT, INT64, LARGEST_READ, Counts, NoRule, Tensor


def _shape(step: Step) -> list[Tensor]:
    return [step.g.constant([*map(plain, step[0].dims[step.attribute("start", 0) : step.attribute("end")])])]


def _dimensions(step: Step, index: int) -> list[Size]:
    dims = step.sizes(index)
    for dim in dims:
        step.g.require(at_most(0, dim))
    return dims


def _constant_of_shape(step: Step) -> list[Tensor]:
    g, dims, value = step.g, _dimensions(step, 0), step.attribute("value")
    scalar = g.constant(0, FLOAT) if value is None else g.constant(value.numpy().reshape(()), value.dtype)
    if not any(isinstance(dim, Sym) for dim in dims) and product(dims) in range(LARGEST_READ + 1):
        return [g.constant(np.broadcast_to(np.asarray(scalar.data), [*map(at_bucket, dims)]), scalar.dtype)]
    return [expand(g, scalar, dims)]


def _counted(step: Step, values: Any, dims: list[Size], dtype: ir.DataType) -> Tensor:
    """A constant at the bucket's size, whose corner is right at every size."""
    g = step.g
    constant = g.constant(values, dtype)
    if not any(isinstance(dim, Sym) for dim in dims):
        return constant
    for dim in dims:
        if isinstance(dim, Sym):
            g.allocate(dim)
    result = Tensor(dtype, tuple(dims), allocated=constant)
    g.ranges[result] = g.where
    return result


def _range(step: Step) -> list[Tensor]:
    g, dtype = step.g, step[0].dtype
    (start,), (limit,), (delta,) = (map(whole, each) for each in (step.sizes(0), step.sizes(1), step.constants(2)))
    if all(map(is_integer, (start, limit, delta))):
        count = maximum(-((start - limit) // delta) if delta > 0 else -((limit - start) // -delta), 0)
    elif isinstance(start, Sym):
        raise NoRule("counts from it in fractions")
    else:
        distance = apply("-", limit, start)
        count, rounded = (apply("ceil", apply("/", each, delta)) for each in (distance, apply("float32", distance)))
        if not isinstance(count, Sym):
            count = max(count, 0)
        elif dtype == FLOAT:  # Engines subtract in either precision.
            g.require(equal(count, rounded))
        # Engines add up the steps, and round at each.
        terms = np.array([start, *[delta] * at_bucket(count)][:-1], dtype.numpy())
        return [_counted(step, np.cumsum(terms, dtype=dtype.numpy()), [count], dtype)]
    steps = np.arange(at_bucket(count)) * delta
    if isinstance(start, Sym):
        g.depend([start], AS_NUMBER)
        result = g.math("Add", _counted(step, steps, [count], dtype), start)
    else:
        result = _counted(step, start + steps, [count], dtype)
    if not dtype.is_floating_point() and result.data is None:
        result.counts = Counts(start, (delta,))
    return [result]


def _eye_like(step: Step) -> list[Tensor]:
    values = np.eye(step[0].shape[0], step[0].shape[1], k=step.attribute("k", 0))
    return [_counted(step, values, [*map(plain, step[0].dims)], ir.DataType(step.attribute("dtype", step[0].dtype)))]


def _expand(step: Step) -> list[Tensor]:
    g, x, target = step.g, step[0], _dimensions(step, 1)
    target = [1] * (x.rank - len(target)) + target
    for axis in range(-x.rank, 0):
        have, wanted = x.dims[axis], target[axis]
        if wanted != 1 and have != 1 and at_sample(have) == 1 and at_sample(wanted) != 1:
            x = conform(g, x, axis % x.rank, 1)
        elif have != 1:
            g.equate(wanted, 1 if wanted == 1 or at_sample(wanted) == 1 != at_sample(have) else plain(have))
            target[axis] = have
    return [x if tuple(target) == x.dims else expand(g, x, target)]


def _tile(step: Step) -> list[Tensor]:
    x, repeats = step[0], _dimensions(step, 1)
    step.g.depend([dim for dim, count in zip(x.dims, repeats, strict=True) if count != 1], "repeats it")
    step[1] = step.g.constant([at_bucket(count) for count in repeats])
    return step.emit([merged([count, dim]) for count, dim in zip(repeats, x.dims, strict=True)])


def _trilu(step: Step) -> list[Tensor]:
    g, x = step.g, step.compacted(0, -2, -1)
    g.depend(x.dims[-2:], "masks by position along it")
    if not step.has(1) or not step[1].carried():
        return step.emit(x.dims)
    (diagonal,) = step.sizes(1)  # which a GPU's own operator would read on the host
    offsets = g.math("Sub", positions(g, x.dims[-1]), positions(g, x.dims[-2], 1))
    ends = (diagonal - 1, offsets) if step.attribute("upper", 1) else (offsets, diagonal + 1)
    result = choose(g, g.math("Less", *ends), x, 0)
    result.known_dims = x.dims
    return [result]


RULES: dict[str, Rule] = {
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "EyeLike": _eye_like,
    "Range": _range,
    "Shape": _shape,
    "Size": lambda step: [step.g.constant(product(step[0].dims), INT64)],
    "Tile": _tile,
    "Trilu": _trilu,
}
