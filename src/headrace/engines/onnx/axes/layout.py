"""Rules for operators that create, select or move elements without computing on them."""

from functools import reduce
from itertools import accumulate

import numpy as np

from headrace.engines.onnx.axes.dims import Dim, factors, product, symbols
from headrace.engines.onnx.axes.reshape import reshape
from headrace.engines.onnx.axes.step import CannotJudge, Rule, Step, Tensor, from_proto

_TO_THE_END = 2**31 - 1


def _constant(step: Step) -> list[Tensor]:
    name = step.node.attribute[0].name
    if name == "value":
        return [from_proto(step.node.attribute[0].t)]
    if name == "sparse_value":
        return [Tensor(list(step.attribute(name).dims))]
    values = np.array(step.attribute(name), object)
    return [Tensor(values.shape, values)]


def _shape(step: Step) -> list[Tensor]:
    dims = step.shape_only(0)[step.attribute("start") : step.attribute("end")]
    return [Tensor([len(dims)], np.array(dims, object))]


def _size(step: Step) -> list[Tensor]:
    return [Tensor([], np.array(product(factors(*step.shape_only(0))), object))]


def _constant_of_shape(step: Step) -> list[Tensor]:
    shape = [step.or_computed(size) for size in step.sizes(0)]
    fill = step.attribute("value")
    value = None if fill is None else next(iter(from_proto(fill).carried()), None)
    return [step.fold(shape, lambda _: np.full(shape, value, object))]


def _range(step: Step) -> list[Tensor]:
    (start,), (limit,), (delta,) = (step.numbers(index) or [] for index in range(3))
    if all(isinstance(number, int) for number in (start, limit, delta)):
        return [Tensor([len(range(start, limit, delta))])]
    if (start, delta, limit) != (0, 1, None):
        return [Tensor([step.groups.computed()])]
    step.block(step.sizes(1), "counts along it")
    return [Tensor([step.or_computed(step.sizes(1)[0])])]


def _expand(step: Step) -> list[Tensor]:
    shape = step.broadcast(step.shape(0), [step.or_computed(size) for size in step.sizes(1)])
    return [step.fold(shape, lambda values: np.broadcast_to(values, shape))]  # type: ignore[arg-type]


def _tile(step: Step) -> list[Tensor]:
    shape = []
    for dim, repeats in zip(step.shape(0), step.sizes(1), strict=True):
        if repeats != 1:
            step.block([dim], "repeats it")
        shape.append(product(factors(step.or_computed(repeats), dim)))
    return [Tensor(shape)]


def _flatten(step: Step) -> list[Tensor]:
    shape, axis = step.shape(0), step.attribute("axis", 1)
    return [Tensor([product(factors(*shape[:axis])), product(factors(*shape[axis:]))])]


def _squeeze(step: Step) -> list[Tensor]:
    shape = step.shape(0)
    axes = [range(len(shape))[axis] for axis in step.constants(1, "axes")]
    if not axes:
        if symbols(shape):
            step.block(shape, "drops it when its size is 1")
            raise CannotJudge
        axes = [axis for axis, dim in enumerate(shape) if dim == 1]
    step.block([shape[axis] for axis in axes], "drops it")
    kept = [dim for axis, dim in enumerate(shape) if axis not in axes]
    return [step.fold(kept, lambda values: values.reshape(kept))]


def _unsqueeze(step: Step) -> list[Tensor]:
    shape, axes = step.shape(0), step.constants(1, "axes")
    rank = len(shape) + len(axes)
    for axis in sorted(range(rank)[axis] for axis in axes):
        shape.insert(axis, 1)
    return [step.fold(shape, lambda values: values.reshape(shape))]


def _transpose(step: Step) -> list[Tensor]:
    shape = step.shape(0)
    order = step.attribute("perm") or range(len(shape))[::-1]
    return [step.fold([shape[axis] for axis in order], lambda values: values.transpose(order))]


def _concat(step: Step) -> list[Tensor]:
    axis = step.axis(0)
    columns = list(zip(*map(step.shape, step.given), strict=True))
    joined = columns.pop(axis)
    step.block(joined, "concatenates along it")
    shape = [reduce(step.match, column) for column in columns]
    shape.insert(axis, step.groups.computed() if symbols(joined) else sum(joined))
    return [step.fold(shape, lambda *parts: np.concatenate(parts, axis), step.given)]


def _split(step: Step) -> list[Tensor]:
    shape, axis, parts = step.shape(0), step.axis(0), len(step.node.output)
    whole = shape[axis]
    step.block([whole], "splits it")
    lengths = step.numbers(1, "split") or [None] * parts
    if isinstance(whole, int) and not step.numbers(1, "split"):
        longest = -(-whole // parts)
        lengths = [longest] * (parts - 1) + [whole - longest * (parts - 1)]
    shapes = [[*shape[:axis], step.or_computed(length), *shape[axis + 1 :]] for length in lengths]
    if None in lengths:
        return [Tensor(part) for part in shapes]
    windows = (range(end - length, end) for end, length in zip(accumulate(lengths), lengths, strict=True))
    return [_take(step, part, window, axis) for part, window in zip(shapes, windows, strict=True)]


def _take(step: Step, shape: list[Dim], indices: range | list[int], axis: int) -> Tensor:
    return step.fold(shape, lambda values: values.take(np.array(indices, np.int64), axis).reshape(shape))


def _slice(step: Step) -> list[Tensor]:
    shape = step.shape(0)
    starts, ends = step.numbers(1, "starts") or [], step.numbers(2, "ends") or []
    axes = step.constants(3, "axes") or range(len(starts))
    strides = step.numbers(4) or [1] * len(starts)
    window = [slice(None)] * len(shape)
    for axis, start, end, stride in zip(axes, starts, ends, strides, strict=True):
        dim, known = shape[axis], None not in (start, end, stride)
        if known and (start, stride) == (0, 1) and end >= _TO_THE_END:
            continue
        # Going backwards, engines clamp bounds that are out of range differently from Python.
        if known and isinstance(dim, int) and (stride > 0 or (start >= -dim and end < _TO_THE_END)):
            window[axis] = slice(start, end, stride)
            shape[axis] = len(range(dim)[window[axis]])
        else:
            step.block([dim], "slices it")
            shape[axis] = step.groups.computed()
    return [step.fold(shape, lambda values: values[tuple(window)])]


def _gather(step: Step) -> list[Tensor]:
    data, axis, indices = step.shape(0), step.axis(0), step.shape(1)
    step.block([data[axis]], "gathers along it")
    shape = data[:axis] + indices + data[axis + 1 :]
    try:
        return [_take(step, shape, step.constants(1), axis)]
    except CannotJudge:
        return [Tensor(shape)]


def _gather_elements(step: Step) -> list[Tensor]:
    for axis, (dim, index_dim) in enumerate(zip(step.shape(0), step.shape(1), strict=True)):
        if axis == step.axis(0):
            step.block([dim], "gathers along it")
        else:
            step.match(dim, index_dim)
    return [Tensor(step.shape(1))]


def _scatter(step: Step) -> list[Tensor]:
    step.block(step.shape(0), "scatters into it")
    return [Tensor(step.shape(0))]


def _pad(step: Step) -> list[Tensor]:
    shape, pads = step.shape(0), step.numbers(1, "pads") or []
    axes = step.constants(3) or range(len(shape))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        dim = shape[axis]
        if isinstance(dim, int) and None not in (before, after):
            shape[axis] = dim + before + after
        elif (before, after) != (0, 0):
            shape[axis] = step.resized(dim, "pads it")
    return [Tensor(shape)]


def _move_blocks(step: Step) -> list[Tensor]:
    batch, *image = step.shape(0)
    side = step.attribute("blocksize")
    outward = step.node.op_type == "DepthToSpace"
    shape = [batch]
    for dim, factor, grows in zip(image, (side * side, side, side), (not outward, outward, outward), strict=True):
        if isinstance(dim, int):
            shape.append(dim * factor if grows else dim // factor)
        else:
            shape.append(step.resized(dim, "moves blocks along it"))
    return [Tensor(shape)]


RULES: dict[str, Rule] = {
    "Concat": _concat,
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _move_blocks,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "Pad": _pad,
    "Range": _range,
    "Reshape": reshape,
    "ScatterElements": _scatter,
    "ScatterND": _scatter,
    "Shape": _shape,
    "Size": _size,
    "Slice": _slice,
    "SpaceToDepth": _move_blocks,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
