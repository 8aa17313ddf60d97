"""Operators that read or write at indices. An index in the padding may be anything, so it is masked."""

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from headrace.models.onnx.specialise.counting import broadcast_counts, counts_of, span
from headrace.models.onnx.specialise.graph import Graph
from headrace.models.onnx.specialise.masks import choose, expand, is_real, mask, padded_axes
from headrace.models.onnx.specialise.moves import align, broadcast, compact, cut, repeat_last
from headrace.models.onnx.specialise.rules.reshapes import reshape
from headrace.models.onnx.specialise.sizes import (
    Size,
    Sym,
    at_bucket,
    at_most,
    at_sample,
    less,
    plain,
    product,
    segments,
)
from headrace.models.onnx.specialise.step import AS_NUMBER, Rule, Step
from headrace.models.onnx.specialise.tensors import BOOL, FLOAT, INT64, LARGEST_READ, Counts, Rejected, Tensor


def checked(g: Graph, index: Tensor, dims: Sequence[Size], verb: str = "gathers along it") -> Tensor:
    """Indices that mean in the bucket what they did at the true size. Several `dims` go with the last axis."""
    g.depend(dims, verb)
    if (data := index.read()) is not None:
        if not index.carried() and not padded_axes(dims):
            return index
        found = []
        for column, dim in zip(data.reshape(-1, len(dims)).T, dims, strict=True):
            for value in column.tolist() if data.dtype == object else (int(column.min()), int(column.max())):
                g.require(less(value, dim))
                g.require(at_most(-dim, value))
            found.append([value + dim if g.decide(less(value, 0)) else value for value in column.tolist()])
        return g.constant(np.array(found, object).T.reshape(data.shape), index.dtype)
    if (ends := span(index)) is not None and len(dims) == 1:
        g.require(less(ends[1], dims[0]))
        g.require(at_most(-dims[0], ends[0]))
        if at_most(0, ends[0]) == 1:
            return mask(g, index, None, 0)
    index = mask(g, index, None, 0)
    if not padded_axes(dims):
        return index
    true, beyond = (g.constant(each if len(each) > 1 else each[0]) for each in (dims, [*map(at_bucket, dims)]))
    wide = g.cast(index, INT64)
    wide = g.math("Where", g.math("Less", wide, 0), g.math("Add", wide, true), wide)
    # An index that is out of range stays so, and the engine treats it as it would have.
    is_valid = g.math("And", g.math("Less", -1, wide), g.math("Less", wide, true))
    return g.math("Where", is_valid, wide, beyond)


def _in_place(g: Graph, x: Tensor, first: int, last: int, dims: Sequence[Size], counted: list[int]) -> Tensor:
    """What a Gather gives that reads the axes from `first` to `last` in their own order, along `counted` of `dims`.

    This is how transformers builds its attention masks, and it would otherwise tie each row to its position.
    """
    kept = [dim if axis in counted else 1 for axis, dim in enumerate(dims)]
    x = reshape(g, x, [*map(plain, (*x.dims[:first], *kept, *x.dims[last:]))])
    full = [dim if axis in counted else dims[axis] for axis, dim in enumerate(x.dims[first : first + len(dims)])]
    return x if kept == list(dims) else expand(g, x, [*x.dims[:first], *full, *x.dims[first + len(dims) :]])


def all_equal(g: Graph, pairs: Sequence[tuple[Size, Size]]) -> bool:
    """Require it, if it is so in the sample and pins no size."""
    if any(type(a) is not type(b) or at_sample(a) != at_sample(b) for a, b in pairs):
        return False
    for first, second in pairs:
        g.equate(first, second)
    return True


def _gather(step: Step) -> list[Tensor]:
    g, axis, index = step.g, step.axis(0), step[1]
    dim, counts = step[0].dims[axis], index.counts and broadcast_counts(index, index.rank)
    if counts is not None and counts.first == 0 and isinstance(dim, Sym):
        counted = [n for n, stride in enumerate(counts.steps) if stride != 0]
        lengths = [index.dims[n] for n in counted]
        pairs = [(counts.steps[n], product(lengths[place + 1 :])) for place, n in enumerate(counted)]
        layouts = segments([dim]), segments(lengths)
        if (
            len(counted) > 1
            and len(layouts[0]) == len(layouts[1])
            and all_equal(g, [*pairs, *zip(*layouts, strict=True)])
        ):
            return [_in_place(g, step[0], axis, axis + 1, index.dims, counted)]
    if step[0].counts is not None and step[0].rank == 1 and (data := index.read()) is not None:
        # An element of a Range, which models use as a size.
        (first, (stride,)), rows = step[0].counts, checked(g, index, [dim]).data
        assert rows is not None
        return [g.constant(np.reshape([first + stride * n for n in rows.ravel().tolist()], data.shape), step[0].dtype)]
    x = step.compacted(0, axis)
    step[1] = checked(g, index, [x.dims[axis]])
    return step.emit(x.resized(axis, *index.dims))


def _gather_quantized(step: Step) -> list[Tensor]:
    step.fixed(0, 2, 3)
    axis, dims = step.axis(0, "gather_axis"), list(step[0].dims)
    if step[0].dtype == ir.DataType.UINT8:  # Each byte of the last axis holds several values.
        dims[-1] *= 8 // step.attribute("bits", 4)
    step[1] = checked(step.g, step[1], [step[0].dims[axis]])
    return step.emit([*dims[:axis], *step[1].dims, *dims[axis + 1 :]], dtypes=[step[2].dtype])


def _counted_axes(index: Tensor) -> list[int] | None:
    """For indices whose columns each count 0, 1, 2... along one axis, those axes."""
    if index.op is None or index.op.op_type != "Concat" or len(index.op.inputs) != index.dims[-1]:
        return None
    found = []
    for column in filter(None, index.op.inputs):
        counts = column.counts and broadcast_counts(column, index.rank)
        if counts is None or column.dims[-1] != 1 or counts.first != 0 or [n for n in counts.steps if n != 0] != [1]:
            return None
        found.append(counts.steps.index(1))
    return found if len(found) > 1 and found == sorted(set(found)) else None


def _by_element(step: Step, axis: int, verb: str) -> None:
    """Off the axis, an index reads the row that it lies in itself, and there may be fewer indices than rows."""
    g = step.g
    for each, (have, wanted) in enumerate(zip(step[0].dims, step[1].dims, strict=True)):
        if each != axis and g.tied(have) != g.tied(wanted):
            g.depend([have, wanted], verb)
            have, wanted = step.compacted(0, each).dims[each], step.compacted(1, each).dims[each]
            g.require(at_most(wanted, have))
            if at_bucket(wanted) > at_bucket(have):
                raise Rejected("does not accept the bucket's sizes")
    step[1] = checked(g, step[1], [step.compacted(0, axis).dims[axis]], verb)


def _gather_elements(step: Step) -> list[Tensor]:
    _by_element(step, step.axis(0), "gathers along it")
    return step.emit(step[1].dims)


def _gather_nd(step: Step) -> list[Tensor]:
    g, batch = step.g, step.attribute("batch_dims", 0)
    g.refuse(step[1].dims[-1:], "has it in its parameters")
    if not batch and (counted := _counted_axes(step[1])) is not None and padded_axes(step[0].dims[: len(counted)]):
        pairs = [(plain(step[0].dims[n]), step[1].dims[axis]) for n, axis in enumerate(counted)]
        if all_equal(g, pairs):
            return [_in_place(g, step[0], 0, len(counted), step[1].dims[:-1], counted)]
    labels = [[*range(batch), *[None] * (step[index].rank - batch)] for index in (0, 1)]
    (x, index), _ = align(g, [step[0], step[1]], labels)
    end = batch + index.shape[-1]
    step[0] = x = compact(g, x, range(batch, end))
    step[1] = checked(g, index, x.dims[batch:end])
    return step.emit([*index.dims[:-1], *x.dims[end:]])


def _scatter(step: Step, axis: int, padded: frozenset[int], spare: Tensor) -> list[Tensor]:
    """Updates from the padding go to a spare row, which is cut off again."""
    g, x = step.g, step[0]
    if not padded:
        return step.emit(x.dims)
    step[1] = choose(g, is_real(g, step[1].dims, padded), step[1], spare)
    dims = x.resized(axis, x.shape[axis] + 1)
    step[0] = g.emit("Concat", [x, cut(g, x, axis, 0, 1)], dims, axis=axis)
    return [cut(g, step.emit(dims)[0], axis, 0, x.dims[axis])]


def _scatter_elements(step: Step) -> list[Tensor]:
    g, axis = step.g, step.axis(0)
    _by_element(step, axis, "scatters along it")
    (step[1], step[2]), _ = align(g, [step[1], step[2]], [range(step[1].rank)] * 2)
    g.depend([step[1].dims[axis]], "scatters along it")
    # Padding on another axis writes into the data's own padding, if the data has the same.
    shared = {n for n in range(step[0].rank) if n != axis and g.tied(step[0].dims[n]) == g.tied(step[1].dims[n])}
    if padded := padded_axes(step[1].dims) - shared:
        step[1] = _from_the_front(g, step[1], g.constant(step[0].shape[axis], step[1].dtype))
    return _scatter(step, axis, padded, g.constant(step[0].shape[axis], step[1].dtype))


def _scatter_nd(step: Step) -> list[Tensor]:
    g, depth, rank = step.g, step[1].shape[-1], step[1].rank - 1
    g.refuse(step[1].dims[-1:], "has it in its parameters")
    rest = range(rank, rank + step[0].rank - depth)
    labels: list[Sequence[int | None]] = [[*[None] * depth, *rest], [*range(rank), None], [*range(rank), *rest]]
    columns = _columns(step[1]) if step.attribute("reduction", "none") == "none" else None
    (x, index, step[2]), _ = align(g, [step[0], step[1], step[2]], labels)
    if columns is not None and (assigned := _assign(g, x, index, columns, step[2])) is not None:
        return [assigned]
    step[0] = x = compact(g, x, range(depth))
    g.depend(index.dims, "scatters along it")
    step[1] = checked(g, index, x.dims[:depth], "scatters along it")
    if padded := padded_axes(index.dims):
        step[1] = _from_the_front(g, step[1], g.constant(x.shape[:depth]))
    return _scatter(step, 0, padded, g.constant([x.shape[0], *[0] * (depth - 1)]))


def _columns(index: Tensor) -> list[Counts] | None:
    """For indices that were joined from one column for each axis, how each column counts."""
    if index.op is None or index.op.op_type != "Concat" or len(index.op.inputs) != index.dims[-1]:
        return None
    found = []
    for column in filter(None, index.op.inputs):
        source = column
        while source.counts is None and source.op and source.op.op_type in ("Expand", "Reshape", "Unsqueeze"):
            source = next(filter(None, source.op.inputs))
        if column.dims[-1] != 1 or (counts := counts_of(source)) is None:
            return None
        if source is not column and any(step != 0 for step in counts.steps):
            return None
        spread = broadcast_counts(column, index.rank) if source is column else None
        found.append(spread or Counts(counts.first, ()))
    return found


def _assign(g: Graph, x: Tensor, index: Tensor, columns: list[Counts], updates: Tensor) -> Tensor | None:
    """`x[:, 0] = updates` as a selection. PyTorch exports it with a Range for each axis that is written whole."""
    is_written, counted, pairs = np.ones([1] * x.rank, bool), [], []
    dims = [*map(plain, x.dims)]
    for axis, (first, steps) in enumerate(columns):
        if (strides := [step for step in steps if step != 0]) == [1] and first == 0:
            counted.append(steps.index(1))
            pairs.append((dims[axis], plain(index.dims[counted[-1]])))
        elif not strides and isinstance(first, int) and isinstance(size := dims[axis], int) and -size <= first < size:
            is_written = is_written & (np.arange(size) == first % size).reshape(-1, *[1] * (x.rank - 1 - axis))
            dims[axis] = 1
        else:
            return None
    spread = [axis for axis, dim in enumerate(index.dims[:-1]) if dim != 1]
    if counted != spread or not padded_axes(index.dims) or is_written.size > LARGEST_READ or not all_equal(g, pairs):
        return None
    (x, updates), _ = broadcast(g, [compact(g, x), reshape(g, compact(g, updates), dims)])
    return choose(g, g.constant(is_written, BOOL), updates, x)


def _from_the_front(g: Graph, index: Tensor, sizes: Tensor) -> Tensor:
    """The spare row must change neither what a negative index means, nor that an index beyond the end is wrong."""
    index = g.math("Where", g.math("Less", index, 0), g.math("Add", index, sizes), index)
    is_valid = g.math("And", g.math("Less", -1, index), g.math("Less", index, sizes))
    return g.math("Where", is_valid, index, g.math("Add", sizes, 1))


def _one_hot(step: Step) -> list[Tensor]:
    (depth,), dims = step.sizes(1), list(step[0].dims)
    step.fixed(1, 2)
    step.g.refuse([depth], AS_NUMBER)
    dims.insert(range(len(dims) + 1)[step.attribute("axis", -1)], depth if isinstance(depth, Sym) else int(depth))
    return step.emit(dims, dtypes=[step[2].dtype])


def _grid_sample(step: Step) -> list[Tensor]:
    g, rest = step.g, [None] * (step[0].rank - 1)
    (x, grid), _ = align(g, [step[0], step[1]], [[0, *rest]] * 2)
    g.refuse(grid.dims[-1:], "samples along it")
    if axes := sorted(padded_axes(x.dims, range(2, x.rank))):
        x, grid = _sampled_in_bucket(step, compact(g, x, axes), axes, grid)
    step[0], step[1] = x, mask(g, grid, None, 0)
    return step.emit([*x.dims[:2], *grid.dims[1:-1]])


def _sampled_in_bucket(step: Step, x: Tensor, axes: list[int], grid: Tensor) -> tuple[Tensor, Tensor]:
    """The image with its own surroundings in its padding, and a grid that is scaled to point at the same places."""
    g, outside, corners = step.g, step.attribute("padding_mode", "zeros"), step.attribute("align_corners", 0)
    g.depend(x.dims[2:], "samples along it")
    # Scaling rounds, which would move a nearest neighbour, or any place in 16 bits.
    if "linear" not in step.attribute("mode", "linear") or outside == "reflection" or grid.dtype != FLOAT:
        g.refuse(x.dims[2:], "samples along it")
    x = mask(g, x, axes, 0) if outside == "zeros" else reduce(partial(repeat_last, g), axes, x)
    spans = [dim - corners for dim in x.dims[:1:-1]]
    ratios = g.math("Div", g.cast(g.constant(spans), FLOAT), g.constant([max(at_bucket(n), 1) for n in spans], FLOAT))
    return x, g.math("Sub", g.math("Mul", g.math("Add", grid, 1), ratios), 1)


RULES: dict[str, Rule] = {
    "Gather": _gather,
    "com.microsoft.GatherBlockQuantized": _gather_quantized,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "GridSample": _grid_sample,
    "OneHot": _one_hot,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
}
