"""Softmax and the normalisations. One that takes its statistics along a padded axis is written out in full."""

import math
from collections.abc import Sequence
from functools import partial

import onnx_ir as ir

from headrace.models.onnx.specialise.graph import Graph
from headrace.models.onnx.specialise.masks import expand, mask, padded_axes, true_mean, view
from headrace.models.onnx.specialise.moves import align, broadcast
from headrace.models.onnx.specialise.sizes import Size, plain
from headrace.models.onnx.specialise.step import Rule, Step
from headrace.models.onnx.specialise.tensors import FLOAT, NoRule, Tensor

_NORMALISES = "normalises along it"


def _along(step: Step, axes: Sequence[int], value: float) -> list[Tensor]:
    x = step[0]
    step.g.depend([x.dims[axis] for axis in axes], _NORMALISES)
    step[0] = mask(step.g, x, axes, value)
    return step.emit(x.dims)


def _softmax(step: Step) -> list[Tensor]:
    # Before opset 13, the input is flattened to two dimensions at the axis.
    axes = [step.axis(-1)] if step.g.opset >= 13 else range(step.axis(1), step[0].rank)
    (result,) = _along(step, axes, -math.inf)
    if step.node.op_type == "Softmax" and (padded := padded_axes(result.dims, axes)):
        result.fill = 0, padded
    return [result]


def _bias_softmax(step: Step) -> list[Tensor]:
    g, x, bias, axis = step.g, step[0], step[1], step.axis(1)
    if not padded_axes([*x.dims, *bias.dims]):
        return step.emit(x.dims)
    (x, bias), dims = broadcast(g, [x, bias])
    g.depend(dims[axis:], _NORMALISES)
    if not (padded := padded_axes(dims, range(axis, x.rank))):
        step[0], step[1] = x, bias
        return step.emit(dims)
    step[0], step[1] = mask(g, x, padded, -math.inf), mask(g, bias, range(axis - x.rank, 0), 0)
    (result,) = step.emit(dims)
    result.fill = 0, padded
    return [result]


def _quantized_softmax(step: Step) -> list[Tensor]:
    axis = step.axis(-1)
    step.g.refuse(step[0].dims[axis : axis + 1 if step.attribute("opset") >= 13 else None], "has no integer for -inf")
    return step.emit(step[0].dims)


def _mean(g: Graph, x: Tensor, axes: Sequence[int]) -> Tensor:
    dims = [1 if axis in axes else dim for axis, dim in enumerate(x.dims)]
    if g.opset >= 18:
        mean = g.emit("ReduceMean", [mask(g, x, axes, 0), g.constant(list(axes))], dims)
    else:
        mean = g.emit("ReduceMean", [mask(g, x, axes, 0)], dims, axes=list(axes))
    return true_mean(g, mean, [x.dims[axis] for axis in axes])


def _standardised(step: Step, x: Tensor, axes: Sequence[int], centres: bool = True) -> Tensor:
    g = step.g
    g.depend([x.dims[axis] for axis in axes], _NORMALISES)
    wide = x if x.dtype == ir.DataType.DOUBLE else g.cast(x, FLOAT)
    if centres:
        wide = g.math("Sub", wide, _mean(g, wide, axes))
    variance = g.math("Add", _mean(g, g.math("Mul", wide, wide), axes), step.attribute("epsilon", 1e-5))
    return g.cast(g.math("Div", wide, g.math("Sqrt", variance)), x.dtype)


def _affine(g: Graph, x: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    for op, parameter in zip(("Mul", "Add"), parameters, strict=False):
        x = g.math(op, g.cast(x, parameter.dtype), parameter)
    return [x]


def _layer_norm(step: Step, centres: bool) -> list[Tensor]:
    g, axis = step.g, step.axis(-1)
    (x, *parameters), dims = broadcast(g, [step[index] for index in step.given()])
    if padded_axes(x.dims[axis:]):
        return _affine(g, _standardised(step, x, range(axis, x.rank), centres), parameters)
    step.inputs = [x, *parameters]
    statistics = [*dims[:axis], *[1] * (x.rank - axis)]
    dtypes = [x.dtype if centres else parameters[0].dtype, ir.DataType(step.attribute("stash_type", 1))]
    return step.emit(dims, statistics, statistics, dtypes=dtypes)


def _skip_layer_norm(step: Step) -> list[Tensor]:
    x, skip = step[0], step[1]
    labels = [range(-x.rank, 0), range(-skip.rank, 0)]
    (step[0], step[1]), _ = align(step.g, [x, skip], labels, range(-x.rank, -2))
    dims = step[0].dims
    step.g.refuse(dims[-1:], "has a scale for each row")
    statistics = [*dims[:-1], 1]
    return step.emit(dims, statistics, statistics, dims, dtypes=[x.dtype, FLOAT, FLOAT, x.dtype])


def _by_channel(step: Step) -> list[Tensor]:
    """Instance and group normalisation."""
    g, x = step.g, step[0]
    g.refuse(x.dims[1:2], "has a scale for each row")
    step.fixed(1, 2)
    if not padded_axes(x.dims[2:]):
        return step.emit(x.dims)
    groups = step.attribute("num_groups", x.shape[1])
    grouped = view(g, x, [x.dims[0], groups, x.shape[1] // groups, *x.dims[2:]])
    parameters = [view(g, step[n], [groups, step[n].shape[0] // groups, *[1] * (x.rank - 2)]) for n in (1, 2)]
    (result,) = _affine(g, _standardised(step, grouped, range(2, grouped.rank)), parameters)
    return [view(g, result, x.dims)]


def _spread(g: Graph, x: Tensor, dim: Size) -> Tensor:
    """A vector of one repeated number can take any layout, so no rows need to move to meet it."""
    if x.rank != 1 or x.op is None or x.op.op_type != "Expand" or not (number := x.op.inputs[0]) or number.rank:
        return x
    g.equate(plain(x.dims[0]), plain(dim))
    return expand(g, number, [dim])


def _batch_norm(step: Step) -> list[Tensor]:
    if step.attribute("training_mode") or not step.attribute("spatial", 1) or len(step.node.outputs) > 1:
        raise NoRule("takes statistics from the batch")
    if step[0].rank > 1 and all(padded_axes(step[index].dims) for index in range(1, 5)):
        # Keras spells a layer normalisation so, with each row as a channel.
        labels: list[Sequence[int | None]] = [[None, 0, *[None] * (step[0].rank - 2)], *[[0]] * 4]
        parameters = [_spread(step.g, step[index], step[0].dims[1]) for index in range(1, 5)]
        step.inputs[:], _ = align(step.g, [step[0], *parameters], labels)
    else:
        step.g.refuse(step[0].dims[1:2], "has a scale for each row")
        step.fixed(1, 2, 3, 4)
    return step.emit(step[0].dims)


def _local_response(step: Step) -> list[Tensor]:
    step.compacted(0, 1)
    return _along(step, [1], 0)


RULES: dict[str, Rule] = {
    **dict.fromkeys(["Hardmax", "LogSoftmax", "Softmax"], _softmax),
    **dict.fromkeys(["GroupNormalization", "InstanceNormalization"], _by_channel),
    **dict.fromkeys(["RMSNormalization", "SimplifiedLayerNormalization"], partial(_layer_norm, centres=False)),
    "BatchNormalization": _batch_norm,
    "LayerNormalization": partial(_layer_norm, centres=True),
    "LpNormalization": lambda step: _along(step, [step.axis(-1)], 0),
    "LRN": _local_response,
    "com.microsoft.BiasSoftmax": _bias_softmax,
    "com.microsoft.QLinearSoftmax": _quantized_softmax,
    "com.microsoft.SkipLayerNormalization": _skip_layer_norm,
    "com.microsoft.SkipSimplifiedLayerNormalization": _skip_layer_norm,
}
