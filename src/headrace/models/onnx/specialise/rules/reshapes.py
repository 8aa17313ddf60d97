"""Operators that regroup or permute axes."""

from collections import deque
from collections.abc import Sequence

from headrace.models.onnx.specialise.graph import Graph
from headrace.models.onnx.specialise.masks import positions, view
from headrace.models.onnx.specialise.moves import allocated_position, compact, conform, take
from headrace.models.onnx.specialise.sizes import (
    Size,
    Sym,
    at_bucket,
    at_most,
    equal,
    factors,
    merged,
    plain,
    product,
    quotient,
    segments,
)
from headrace.models.onnx.specialise.step import Rule, Step
from headrace.models.onnx.specialise.tensors import Counts, NoRule, Rejected, Tensor


def reshape(g: Graph, x: Tensor, dims: Sequence[Size]) -> Tensor:
    """Free if the padding can stay where it is, and otherwise one Gather."""
    old, new = [g.tied(plain(dim)) for dim in x.dims], [g.tied(dim) for dim in dims]
    limit = min(len(old), len(new))
    last = next((n for n in range(limit) if old[~n] != new[~n]), limit)
    if (layout := _regrouped(g, x.dims, new)) is not None:
        # A study tells the axes of a tie apart, so each keeps the name under which it was asked for.
        result = view(g, x, [asked if tied == dim else dim for asked, tied, dim in zip(dims, new, layout, strict=True)])
        if x.fill is not None and result is not x and min(x.fill[1]) >= x.rank - last:
            result.fill = x.fill[0], frozenset(axis + len(new) - x.rank for axis in x.fill[1])
        return result
    first = next((n for n in range(limit - last) if old[n] != new[n]), limit - last)
    source, target = merged(x.dims[first : x.rank - last]), new[first : len(new) - last]
    g.depend([source, *target], "regroups its rows")
    g.equate(plain(source), product(target))
    index = view(g, g.constant(0), [1] * len(target))
    for axis, dim in enumerate(target):
        if dim != 1:
            stride, term = product(target[axis + 1 :]), positions(g, dim, len(target) - 1 - axis)
            index = g.math("Add", index, term if stride == 1 else g.math("Mul", term, stride))
    flat = view(g, x, [*x.dims[:first], source, *x.dims[x.rank - last :]])
    return take(g, flat, first, allocated_position(g, index, source), *target)


def _regrouped(g: Graph, old: Sequence[Size], new: Sequence[Size]) -> list[Size] | None:
    """The new dimensions, merged where they have padding inside. None if rows would have to move."""
    queue = deque(segments(map(g.tied, old)))
    pairs_up = len(factors(*queue)[1]) == len(factors(*new)[1])
    assumed: list[tuple[Size, Size]] = []
    layout: list[Size] = []
    left: Size = 1  # of the segment that is being shared out
    for needed in new:
        taken: list[Size] = []
        while needed != 1:
            if left == 1 and not queue:
                return None
            left = queue.popleft() if left == 1 else left
            if (rest := quotient(needed, left)) is not None:
                taken.append(left)
                needed, left = rest, 1
                continue
            ratio = quotient(left, needed)
            if ratio is None and pairs_up and isinstance(left, Sym) and isinstance(needed, Sym) and needed.bucket:
                ratio = left.bucket // needed.bucket  # Two expressions may be equal although algebra cannot tell.
                if (left.bucket, left.sample) != (ratio * needed.bucket, ratio * needed.sample):
                    return None
                common = factors(left)[0] if factors(left)[0] == ratio * factors(needed)[0] else 1
                assumed.append((left // common, ratio * needed // common))
            if not isinstance(ratio, int):
                return None
            taken.append(needed)
            needed, left = 1, ratio
        layout.append(merged(taken))
    if queue or left != 1:
        return None
    for first, second in assumed:
        g.equate(first, second)
    return layout


def _inferred(g: Graph, old: Sequence[Size], known: Sequence[Size]) -> Size:
    """What -1 stands for."""
    (_, above), (_, below) = factors(*old), factors(*known)
    for factor in list(below):
        if factor in above:
            above.remove(factor)
            below.remove(factor)
    for factor in below:
        # The size comes from another tensor. It is taken for the first one here that is known or seen to equal it.
        twins = [each for each in above if g.tied(each) == g.tied(factor)]
        twins += [each for each in above if (each.bucket, each.sample) == (factor.bucket, factor.sample)]
        if twins:
            if not g.are_namesakes(twins[0].members | factor.members):
                g.depend(above[: above.index(twins[0])], "regroups its rows")
            g.equate(twins[0], factor)
            above.remove(twins[0])
            known = [*known, twins[0]]
            old = [*old, factor]
    total, divisor = product(old), product(known)
    g.require(equal(total % divisor, 0), "regroups its rows")
    return total // divisor


def _reshape(step: Step) -> list[Tensor]:
    g, x, dims = step.g, step[0], step.sizes(1)
    for axis, dim in enumerate(dims):
        if isinstance(dim, Sym):
            g.require(at_most(1, dim))
        elif dim == 0 and not step.attribute("allowzero"):
            dims[axis] = plain(x.dims[axis])
    if dims.count(-1) == 1:
        dims[dims.index(-1)] = _inferred(g, x.dims, [dim for dim in dims if dim != -1])
    if any(at_bucket(dim) < 0 for dim in dims):
        raise Rejected("does not accept these sizes")
    return _reshaped(step, dims)


def _reshaped(step: Step, dims: Sequence[Size]) -> list[Tensor]:
    x = step[0]
    if 0 in x.dims and not any(isinstance(dim, Sym) for dim in (*x.dims, *dims)):
        return step.emit(dims)
    return [reshape(step.g, x, dims)]


def _flatten(step: Step) -> list[Tensor]:
    dims, axis = step[0].dims, step.attribute("axis", 1)
    return step.emit([merged(dims[:axis]), merged(dims[axis:])])


def _carry(x: Tensor, result: Tensor, sources: Sequence[int | None]) -> list[Tensor]:
    """Pass on what is known of `x` to a result whose axes come from these of its own."""
    if x.counts is not None:
        result.counts = Counts(x.counts.first, tuple(0 if axis is None else x.counts.steps[axis] for axis in sources))
    if x.fill is not None and x.fill[1].issubset(sources):
        result.fill = x.fill[0], frozenset(map(sources.index, x.fill[1]))
    return [result]


def _squeeze(step: Step) -> list[Tensor]:
    g, x = step.g, step[0]
    if not (axes := [range(x.rank)[axis] for axis in step.constants(1, "axes")]):
        if step.has(1):
            raise NoRule("has an empty list of axes")
        axes = [n for n, dim in enumerate(x.dims) if g.decide(equal(dim, 1), "drops it when its size is 1")]
    for axis in axes:
        step[0] = conform(g, step[0], axis, 1)
    kept = [axis for axis in range(x.rank) if axis not in axes]
    dims = [x.dims[axis] for axis in kept]
    is_literal = step.has(1) or step.attribute("axes") or 0 in x.dims
    return _carry(x, step.emit(dims)[0] if is_literal else view(g, step[0], dims), kept)


def _unsqueeze(step: Step) -> list[Tensor]:
    x, axes = step[0], step.constants(1, "axes")
    sources: list[int | None] = list(range(x.rank))
    for axis in sorted(range(x.rank + len(axes))[axis] for axis in axes):
        sources.insert(axis, None)
    return _carry(x, step.emit([1 if axis is None else x.dims[axis] for axis in sources])[0], sources)


def _transpose(step: Step) -> list[Tensor]:
    x = step[0]
    order = list(step.attribute("perm") or reversed(range(x.rank)))
    if sorted(order) != list(range(x.rank)):
        raise Rejected("does not accept a tensor of this rank")
    return _carry(x, step.emit([x.dims[axis] for axis in order])[0], order)


def _depth(step: Step, channels: Size) -> list[Size]:
    """How the channels and the places in a block share one axis. TensorFlow puts its batch there to dilate."""
    places = step.attribute("blocksize") ** 2
    return [channels, places] if step.attribute("mode") == "CRD" else [places, channels]


def _depth_to_space(step: Step) -> list[Tensor]:
    g, x, block = step.g, step.compacted(0, 2, 3), step.attribute("blocksize")
    batch, channels, height, width = x.dims
    g.depend([height, width], "changes its size")
    g.require(equal(channels % block**2, 0))
    if isinstance(channels, Sym):
        depth = _depth(step, channels // block**2)
        batch = plain(batch)
        x = compact(g, reshape(g, x, [batch, *depth, height, width]))
        step[0] = view(g, x, [batch, merged(depth), height, width])
    return step.emit([batch, channels // block**2, height * block, width * block])


def _space_to_depth(step: Step) -> list[Tensor]:
    g, block = step.g, step.attribute("blocksize")
    for axis in (2, 3):
        step[0] = conform(g, step[0], axis, step[0].dims[axis] // block * block)
    batch, channels, height, width = step[0].dims
    return step.emit([batch, merged(_depth(step, channels)), height // block, width // block])


RULES: dict[str, Rule] = {
    "DepthToSpace": _depth_to_space,
    "Flatten": _flatten,
    "Reshape": _reshape,
    "SpaceToDepth": _space_to_depth,
    "Squeeze": _squeeze,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
