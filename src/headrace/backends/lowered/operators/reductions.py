"""Reductions, running sums and sorting."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from headrace.backends.lowered.operators.layout import pad_with
from headrace.backends.lowered.operators.table import Ints, axis_of, highest, ints, lowers, lowest, widened
from headrace.backends.lowered.run import Run, require
from headrace.shapes.specs import Array


def _real(x: Tensor) -> Tensor:
    return widened(x) if x.is_floating_point() else x.double()


def _mean(x: Tensor, axes: list[int]) -> Tensor:
    if not (count := math.prod(x.shape[axis] for axis in axes)):
        return x.sum(axes, True)
    return x.mean(axes, True) if x.is_floating_point() else torch.div(x.sum(axes, True), count, rounding_mode="trunc")


def _extreme(function: Callable[..., Tensor], start: Callable[..., float], x: Tensor, axes: list[int]) -> Tensor:
    if x.numel():
        return function(x, axes, True)
    return x.new_full([1 if axis in axes else size for axis, size in enumerate(x.shape)], start(x.dtype))


def _product(x: Tensor, axes: list[int]) -> Tensor:
    for axis in axes:
        x = x.prod(axis, True)
    return x


_REDUCTIONS: dict[str, Callable[[Tensor, list[int]], Tensor]] = {
    "ReduceL1": lambda x, axes: x.abs().sum(axes, True),
    "ReduceL2": lambda x, axes: torch.linalg.vector_norm(x if x.is_floating_point() else x.double(), 2, axes, True),
    "ReduceLogSum": lambda x, axes: _real(x).sum(axes, True).log(),
    "ReduceLogSumExp": lambda x, axes: _real(x).logsumexp(axes, True),
    "ReduceMax": partial(_extreme, torch.amax, lowest),
    "ReduceMean": _mean,
    "ReduceMin": partial(_extreme, torch.amin, highest),
    "ReduceProd": _product,
    "ReduceSum": lambda x, axes: x.sum(axes, True),
    "ReduceSumSquare": lambda x, axes: widened(x).square().sum(axes, True),
}


def _reduce(
    function: Callable[[Tensor, list[int]], Tensor],
    run: Run,
    x: Tensor,
    axes: Ints = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    chosen = sorted({axis_of(axis, x.ndim) for axis in ints(axes)})
    if not chosen and (noop_with_empty_axes or not x.ndim):  # What it does to each element is still done.
        return function(x.unsqueeze(0), [0]).squeeze(0).to(x.dtype)
    chosen = chosen or list(range(x.ndim))
    result = function(x, chosen).to(x.dtype)
    return result if keepdims else result.squeeze(chosen)


def _position(
    function: Callable[..., Tensor],
    run: Run,
    x: Tensor,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Tensor:
    if select_last_index:
        return x.shape[axis] - 1 - function(x.flip(axis), axis, bool(keepdims))
    return function(x, axis, bool(keepdims))


for _name, _function in _REDUCTIONS.items():
    lowers(_name, host=(1,))(partial(_reduce, _function))
lowers("ArgMax")(partial(_position, torch.argmax))
lowers("ArgMin")(partial(_position, torch.argmin))


def _running(
    function: Callable[..., Tensor],
    start: int,
    run: Run,
    x: Tensor,
    axis: Array,
    *,
    exclusive: int = 0,
    reverse: int = 0,
) -> Tensor:
    along = axis_of(axis.item(), x.ndim)
    x = x.flip(along) if reverse else x
    if exclusive and x.numel():
        others = [0] * (x.ndim - 1 - along)
        x = pad_with(x, [1, *others], [-1, *others], start)
    x = function(x, along, dtype=x.dtype)
    return x.flip(along) if reverse else x


lowers("CumSum", host=(1,))(partial(_running, torch.cumsum, 0))
lowers("CumProd", host=(1,))(partial(_running, torch.cumprod, 1))


@lowers("TopK", host=(1,))
def top(run: Run, x: Tensor, k: Array | int, *, axis: int = -1, largest: int = 1) -> tuple[Tensor, Tensor]:
    """Of equal values the first must come first, which `torch.topk` does not promise."""
    count = k if isinstance(k, int) else k.item()
    require(0 <= count <= x.shape[axis], "k is out of range")
    if count == 1:
        return tuple((torch.max if largest else torch.min)(x, axis, True))
    values, places = x.sort(dim=axis, descending=bool(largest), stable=True)
    return values.narrow(axis, 0, count), places.narrow(axis, 0, count)
