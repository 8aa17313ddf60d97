"""Moves rows along an axis by amounts that depend on the request, and brings tensors to a common layout."""

from collections.abc import Container, Hashable, Iterable, Sequence
from typing import Any

import onnx_ir as ir

from headrace.models.onnx.specialise.graph import Graph
from headrace.models.onnx.specialise.masks import is_real, padded_axes, positions, view
from headrace.models.onnx.specialise.sizes import Size, Sym, at_bucket, at_sample, input_size, parts, plain, product
from headrace.models.onnx.specialise.tensors import FLOAT, INT64, Rejected, Tensor


def take(g: Graph, x: Tensor, axis: int, index: Tensor, *dims: Size) -> Tensor:
    """Replace an axis with `dims`, read from the rows at `index`. The index may be anything in their padding."""
    if axes := padded_axes(dims):
        index = g.math("Where", is_real(g, dims, axes), index, 0)
    return g.emit("Gather", [x, index], x.resized(axis, *dims), axis=axis)


def cut(g: Graph, x: Tensor, axis: int, start: Size, length: Size, step: int = 1) -> Tensor:
    """`length` rows from `start`."""
    if start == 0 and step == 1 and at_bucket(length) == x.shape[axis]:
        return view(g, x, x.resized(axis, length))
    if isinstance(start, int) and step > 0 and g.opset >= 10:
        end = start + max((at_bucket(length) - 1) * step + 1, 0)
        if end <= x.shape[axis]:
            parameters = [g.constant([value]) for value in (start, end, axis, step)]
            return g.emit("Slice", [x, *parameters], x.resized(axis, length))
    index = positions(g, length)
    index = index if step == 1 else g.math("Mul", index, step)
    return take(g, x, axis, index if start == 0 else g.math("Add", index, start), length)


def clamp(g: Graph, index: Tensor, low: "Size | None", high: Size) -> Tensor:
    """Older opsets have no Min or Max for integers."""
    if low is not None:
        index = g.math("Where", g.math("Less", index, low), low, index)
    return g.math("Where", g.math("Less", index, high), index, high)


def repeat_last(g: Graph, x: Tensor, axis: int) -> Tensor:
    """Fill the padding of an axis with its last real row."""
    dim = g.tied(x.dims[axis])
    return g.emit("Gather", [x, clamp(g, positions(g, dim), None, dim - 1)], x.dims, axis=axis)


def allocated_position(g: Graph, index: Tensor, dim: Size) -> Tensor:
    """Where the real rows with these numbers lie in a merged dimension."""
    inner = parts(dim)
    # Integer division by a run-time value makes some engines read it on the host. With the half, floats are exact.
    exact = FLOAT if at_bucket(dim) < 2**21 else ir.DataType.DOUBLE
    result = index
    for first in range(1, len(inner)):
        passed = g.math("Div", g.math("Add", g.cast(index, exact), 0.5), product(inner[first:]))
        gap = (at_bucket(inner[first]) - inner[first]) * at_bucket(product(inner[first + 1 :]))
        result = g.math("Add", result, g.math("Mul", g.cast(passed, INT64), gap))
    return result


def compact(g: Graph, x: Tensor, axes: Iterable[int] | None = None) -> Tensor:
    """Bring the real rows of merged dimensions to the front."""
    for axis in range(x.rank) if axes is None else axes:
        if len(parts(dim := x.dims[axis])) > 1:
            g.depend([dim], "regroups its rows")
            x = take(g, x, axis % x.rank, allocated_position(g, positions(g, dim), dim), plain(dim))
    return x


def conform(g: Graph, x: Tensor, axis: int, dim: Size) -> Tensor:
    """Require an axis to have this true size, and give it this size's allocation."""
    x = compact(g, x, [axis])
    g.equate(x.dims[axis], dim)
    return x if x.shape[axis] == at_bucket(dim) else cut(g, x, axis, 0, dim)


def align(
    g: Graph, tensors: Sequence[Tensor], labels: Sequence[Sequence[Hashable]], stretch: Container[Any] = ()
) -> tuple[list[Tensor], dict[Any, Size]]:
    """Make axes with the same label agree, and return each label's dimension.

    A label in `stretch` broadcasts, and an axis labelled None is left alone.
    """
    tensors = list(tensors)
    places: dict[Any, list[tuple[int, int]]] = {}
    for number, (tensor, names) in enumerate(zip(tensors, labels, strict=True)):
        if len(names) != tensor.rank:
            raise Rejected("does not accept a tensor of this rank")
        for axis, name in enumerate(names):
            if name is not None:
                places.setdefault(name, []).append((number, axis))
    return tensors, {name: _agree(g, tensors, found, name in stretch) for name, found in places.items()}


def broadcast(g: Graph, tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Size]]:
    axes = range(-max(tensor.rank for tensor in tensors), 0)
    tensors, dims = align(g, tensors, [range(-tensor.rank, 0) for tensor in tensors], axes)
    return tensors, [dims[axis] for axis in axes]


def _preference(dim: Size) -> tuple[int, ...]:
    """Every allocation holds the true size, so the smallest will do. Among equals, the simplest expression wins."""
    return (1, dim.bucket, dim.op != "input", dim.id) if isinstance(dim, Sym) else (0,)


def _agree(g: Graph, tensors: list[Tensor], places: list[tuple[int, int]], stretches: bool) -> Size:
    if stretches:
        places = [(number, axis) for number, axis in places if tensors[number].dims[axis] != 1]
    dims = [tensors[number].dims[axis] for number, axis in places]
    if len(set(dims)) < 2:
        return dims[0] if dims else 1
    if stretches and len(set(map(at_sample, dims))) > 1:
        g.depend(dims, "broadcasts it against another size")
        for (number, axis), dim in zip(places, dims, strict=True):
            if at_sample(dim) == 1:
                tensors[number] = conform(g, tensors[number], axis, 1)
        places = [place for place, dim in zip(places, dims, strict=True) if at_sample(dim) != 1]
        return _agree(g, tensors, places, False)
    layouts = {tuple((at_bucket(part), at_sample(part), type(part)) for part in parts(dim)) for dim in dims}
    if len(layouts) == 1 and len(parts(dims[0])) > 1:
        for dim in dims[1:]:
            for first, second in zip(parts(dims[0]), parts(dim), strict=True):
                g.equate(first, second)
        return dims[0]
    common = min(map(plain, dims), key=_preference)
    for number, axis in places:
        tensors[number] = conform(g, tensors[number], axis, common)
    inputs = [dim for dim in dims if isinstance(dim, Sym) and dim.op == "input"]
    members = frozenset().union(*(dim.members for dim in inputs))
    if g.studying and stretches and len(inputs) == len(dims) and not g.are_namesakes(members):
        # In another request one of them may be 1, so a reshape must not take the result for either.
        return input_size(inputs[0].table, members, inputs[0].bucket, inputs[0].sample, int(inputs[0].high))
    return common
