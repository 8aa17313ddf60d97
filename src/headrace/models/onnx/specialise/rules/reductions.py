"""Operators that reduce, sort or scan an axis. They see their identity value in its padding."""

from collections.abc import Callable
from functools import partial
from typing import Any

import onnx_ir as ir

from headrace.models.onnx.specialise.masks import highest, lowest, mask, true_mean
from headrace.models.onnx.specialise.sizes import Sym, at_bucket, at_most, plain
from headrace.models.onnx.specialise.step import Rule, Step
from headrace.models.onnx.specialise.tensors import INT64, Tensor

_IDENTITIES: dict[str, Callable[[ir.DataType], Any]] = {
    **dict.fromkeys(["L1", "L2", "LogSum", "Mean", "Sum", "SumSquare"], lambda dtype: 0),
    **dict.fromkeys(["LogSumExp", "Max"], lowest),
    "Min": highest,
    "Prod": lambda dtype: 1,
}


def _reduced(step: Step, axes: list[int], kind: str, dtype: ir.DataType | None = None) -> list[Tensor]:
    g, x, keeps = step.g, step[0], step.attribute("keepdims", 1)
    axes = sorted({range(x.rank)[axis] for axis in axes})
    reduced = [x.dims[axis] for axis in axes]
    g.depend(reduced, "reduces along it")
    if any(isinstance(dim, Sym) for dim in reduced):
        step[0] = mask(g, x, axes, _IDENTITIES[kind](x.dtype))
    dims = [1 if axis in axes else dim for axis, dim in enumerate(x.dims) if keeps or axis not in axes]
    (result,) = step.emit(dims, dtypes=[dtype or x.dtype])
    return [true_mean(g, result, reduced) if kind == "Mean" else result]


def _reduce(step: Step, kind: str) -> list[Tensor]:
    everything = [] if step.attribute("noop_with_empty_axes") else list(range(step[0].rank))
    return _reduced(step, step.constants(1, "axes") or everything, kind)


def _global_pool(step: Step, kind: str) -> list[Tensor]:
    return _reduced(step, list(range(2, step[0].rank)), kind)


def _quantized_global_pool(step: Step) -> list[Tensor]:
    x = step[0]
    axes = range(1, x.rank - 1) if step.attribute("channels_last") else range(2, x.rank)
    step.g.refuse([x.dims[axis] for axis in axes], "averages integers along it")
    return step.emit([1 if axis in axes else dim for axis, dim in enumerate(x.dims)])


def _arg_extreme(step: Step, kind: str) -> list[Tensor]:
    axis = step.axis(0)
    if step.attribute("select_last_index"):  # The padding would win a tie.
        step.g.refuse([step[0].dims[axis]], "takes the last of equal rows")
    step.compacted(0, axis)
    return _reduced(step, [axis], kind, INT64)


def _top_k(step: Step) -> list[Tensor]:
    g, axis = step.g, step.axis(-1)
    x, (k,) = step.compacted(0, axis), step.sizes(1, "k")
    g.depend([x.dims[axis], k], "sorts along it")
    if not step.attribute("sorted", 1):
        g.refuse([x.dims[axis], k], "returns rows in an order that depends on their number")
    g.require(at_most(k, x.dims[axis]))
    g.require(at_bucket(k) <= x.shape[axis])
    step[0] = mask(g, x, [axis], (lowest if step.attribute("largest", 1) else highest)(x.dtype))
    if step.has(1):
        step[1] = g.constant([at_bucket(k)])
    return step.emit(*[x.resized(axis, plain(k))] * 2, dtypes=[x.dtype, INT64])


def _scan(step: Step, identity: int) -> list[Tensor]:
    (axis,) = step.constants(1)
    x = step.compacted(0, axis)
    step.g.depend([x.dims[axis]], "scans along it")
    if step.attribute("reverse"):
        step[0] = mask(step.g, x, [axis], identity)
    return step.emit(x.dims)


RULES: dict[str, Rule] = {
    **{f"Reduce{kind}": partial(_reduce, kind=kind) for kind in _IDENTITIES},
    "ArgMax": partial(_arg_extreme, kind="Max"),
    "ArgMin": partial(_arg_extreme, kind="Min"),
    "CumProd": partial(_scan, identity=1),
    "CumSum": partial(_scan, identity=0),
    "GlobalAveragePool": partial(_global_pool, kind="Mean"),
    "GlobalLpPool": partial(_global_pool, kind="L2"),
    "GlobalMaxPool": partial(_global_pool, kind="Max"),
    "TopK": _top_k,
    "com.microsoft.QLinearGlobalAveragePool": _quantized_global_pool,
}
