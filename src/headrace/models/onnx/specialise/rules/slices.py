"""Operators that cut an axis, or join or extend it."""

from itertools import accumulate
from typing import Any

import onnx_ir as ir

from headrace.models.onnx.specialise.graph import Graph
from headrace.models.onnx.specialise.masks import choose, mask, positions, view
from headrace.models.onnx.specialise.moves import align, clamp, compact, cut, take
from headrace.models.onnx.specialise.sizes import (
    Size,
    Sym,
    at_bucket,
    at_most,
    equal,
    less,
    linear,
    maximum,
    minimum,
    plain,
)
from headrace.models.onnx.specialise.step import Rule, Step
from headrace.models.onnx.specialise.tensors import NoRule, Op, Rejected, Tensor

_TO_THE_END = 2**31 - 1


def _is_static(*sizes: Size) -> bool:
    return not any(isinstance(size, Sym) for size in sizes)


def _window(g: Graph, dim: Size, start: Size, end: Size, stride: int) -> tuple[Size, Size]:
    """The first row and the number of rows."""
    if isinstance(end, int) and stride < 0 and end >= _TO_THE_END:
        raise Rejected("slices backwards to the far end")
    if isinstance(end, Sym) and stride > 0 and max(map(abs, linear(end)[1].values())) >= _TO_THE_END:
        end = maximum(end + dim * less(end, 0), 0)  # It crops some sizes from the back, and others not at all.
    start, end = (at + dim if g.decide(less(at, 0), "slices it") else at for at in (start, end))
    if stride > 0:  # A start beyond the end leaves no rows, so it needs no limit of its own.
        start = maximum(start, 0)
        distance = minimum(maximum(end, 0), dim) - start
    else:
        start = minimum(maximum(start, 0), dim - 1)
        distance = start - maximum(end, -1)
    if not g.decide(less(0, distance), "slices it"):
        return 0, 0
    return start, (distance - 1) // abs(stride) + 1


def _reaches_the_end(g: Graph, dim: Size, end: Size) -> bool:
    """Exporters slice an axis to a size that they know to be its own, such as a mask to the length of the keys."""
    if isinstance(dim, Sym) and isinstance(end, Sym) and dim.sample == end.sample:
        is_chance = dim.op == end.op == "input" and not g.are_namesakes(dim.members | end.members)
        is_chance |= dim.members == end.members  # A crop back from a multiple leaves some sizes as they are.
        if dim == end or ({dim.op, end.op} <= {"input", "sum"} and not is_chance):
            g.equate(dim, end)
            return True
    return at_most(dim, end) == 1 or (isinstance(end, int) and end >= _TO_THE_END)


def _slice(step: Step) -> list[Tensor]:
    g, x = step.g, step[0]
    starts, ends = step.sizes(1, "starts"), step.sizes(2, "ends")
    axes = [range(x.rank)[axis] for axis in step.constants(3, "axes") or range(len(starts))]
    strides, dims = step.constants(4) or [1] * len(starts), list(x.dims)
    is_static = _is_static(*starts, *ends, *(dims[axis] for axis in axes))
    for axis, start, end, stride in zip(axes, starts, ends, strides, strict=True):
        dim = g.tied(plain(dims[axis]))
        if start == 0 and stride == 1 and _reaches_the_end(g, dim, g.tied(end)):
            continue
        g.depend([dim, start, end], "slices it")
        first, dims[axis] = _window(g, dim, g.tied(start), g.tied(end), stride)
        if not is_static:
            x = cut(g, compact(g, x, [axis]), axis, first, dims[axis], stride)
    return step.emit(dims) if is_static else [x]


def split(g: Graph, x: Tensor, axis: int, lengths: list[Size]) -> list[Tensor]:
    g.depend([x.dims[axis], *lengths], "slices it")
    g.equate(x.dims[axis], sum(lengths))
    return [cut(g, x, axis, at, n) for at, n in zip(accumulate(lengths, initial=0), lengths, strict=False)]


def _split(step: Step) -> list[Tensor]:
    g, axis, count = step.g, step.axis(0), len(step.node.outputs)
    x = step.compacted(0, axis)
    dim, lengths = x.dims[axis], step.sizes(1, "split")
    g.depend([dim], "slices it")
    if not lengths:
        if step.attribute("num_outputs") is None:
            g.require(equal(dim % count, 0))
        each = (dim + (count - 1)) // count
        lengths = [*[each] * (count - 1), dim - each * (count - 1)]
        g.require(at_most(1, lengths[-1]))
    if not _is_static(dim, *lengths):
        return split(g, x, axis, lengths)
    g.equate(dim, sum(lengths))
    return step.emit(*(x.resized(axis, length) for length in lengths))


def concatenate(g: Graph, pieces: list[Tensor], axis: int, name: str | None = None) -> Tensor:
    labels = [None if each == axis else each for each in range(pieces[0].rank)]
    pieces, common = align(g, [compact(g, piece, [axis]) for piece in pieces], [labels] * len(pieces))
    pieces = [piece for piece in pieces if piece.dims[axis] != 0] or pieces[:1]
    if len(pieces) == 1:
        return pieces[0]
    lengths = [piece.dims[axis] for piece in pieces]
    g.depend(lengths, "concatenates along it")
    total, op = sum(lengths), Op("Concat", pieces, [ir.AttrInt64("axis", axis)], name=name)
    (joined,) = g.add(op, [(pieces[0].dtype, [common.get(each, total) for each in range(len(labels))])])
    if _is_static(*lengths[:-1]):
        return joined
    index = rows = positions(g, total)
    for end, length in zip(accumulate(lengths[:-1]), lengths, strict=False):
        if isinstance(length, Sym):  # Rows after this piece skip its padding.
            index = g.math("Where", g.math("Less", rows, end), index, g.math("Add", index, length.bucket - length))
    return take(g, joined, axis, index, total)


def _concat(step: Step) -> list[Tensor]:
    return [concatenate(step.g, [step[index] for index in step.given()], step.axis(0), step.node.name)]


def pad_axis(g: Graph, x: Tensor, axis: int, before: Size, after: Size, value: Any, mode: str = "constant") -> Tensor:
    """Pad by amounts that may depend on the request, or be negative."""
    dim = x.dims[axis]
    length = dim + before + after
    index = positions(g, length)
    index = index if before == 0 else g.math("Sub", index, before)
    if mode != "constant":
        for amount in (before, after):  # Engines differ beyond one reflection, and where they crop too.
            g.require(at_most(0, amount))
            g.require(mode == "edge" or at_most(amount, dim - (mode == "reflect")))
    is_early, is_in_time = g.math("Less", index, 0), g.math("Less", index, dim)
    if mode in ("reflect", "wrap"):
        if mode == "reflect":
            early, late = g.math("Sub", 0, index), g.math("Sub", 2 * dim - 2, index)
        else:
            early, late = g.math("Add", index, dim), g.math("Sub", index, dim)
        index = g.math("Where", is_early, early, g.math("Where", is_in_time, index, late))
        return take(g, x, axis, index, length)
    result = g.emit("Gather", [x, clamp(g, index, 0, dim - 1)], x.resized(axis, length), axis=axis)
    if mode == "edge":
        return result
    if mode != "constant":
        raise NoRule(f"has no mask rule for the mode {mode!r}")
    rows = positions(g, length, x.rank - 1 - axis)
    inside = g.math("And", g.math("Less", before - 1, rows), g.math("Less", rows, dim + before))
    return choose(g, inside, result, value)


def _pad(step: Step) -> list[Tensor]:
    g, x, mode, pads = step.g, step[0], step.attribute("mode", "constant"), step.sizes(1, "pads")
    axes = [range(x.rank)[axis] for axis in step.constants(3) or range(x.rank)]
    value = step.attribute("value", 0)
    if step.has(2) and step[2].shape != (0,):
        known = step[2].read()
        value = step[2] if known is None or step[2].carried() else known.item()
    dims, masked = list(x.dims), []
    for n, (axis, before, after) in enumerate(zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True)):
        if before == 0 and after == 0:
            continue
        x, dim = compact(g, x, [axis]), plain(dims[axis])
        dims[axis] = dim + before + after
        g.depend([dim, before, after], "pads it")
        g.require(less(0, dim + minimum(before, 0) + minimum(after, 0)))
        if _is_static(dim, before, after):
            continue
        if mode == "constant" and _is_static(before) and at_bucket(after) >= 0 and at_most(0, after) == 1:
            masked += [axis] * (after != 0)
            pads[n + len(axes)] = at_bucket(after)
        else:
            x = pad_axis(g, x, axis, before, after, value, mode)
            pads[n] = pads[n + len(axes)] = 0
    step[0] = mask(g, x, masked, value)
    if not any(pads):
        return [view(g, step[0], dims)]
    if step.has(1):
        step[1] = g.constant(pads)
        if step.has(3):
            step[3] = g.constant(axes)
        return step.emit(dims)
    return step.emit(dims, attributes={"pads": pads})


RULES: dict[str, Rule] = {"Concat": _concat, "Pad": _pad, "Slice": _slice, "Split": _split}
