"""Pools. PyTorch's kernels serve the usual ones, and a view of the windows serves the rest."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from headrace.backends.lowered.operators.layout import pad_with
from headrace.backends.lowered.operators.table import lowers, lowest, widened
from headrace.backends.lowered.operators.windows import Windows, windows
from headrace.backends.lowered.run import Run, Value, require


def _last(count: int) -> list[int]:
    return list(range(-count, 0))


def _is_usual(x: Tensor, at: Windows) -> bool:
    """Whether PyTorch can pad as the windows need."""
    fits = all(0 <= 2 * before <= size for before, size in zip(at.before, at.kernel, strict=True))
    return fits and at.before == at.after and x.is_floating_point() and len(at.kernel) <= 3


def _empty(x: Tensor, at: Windows) -> Tensor | None:
    require(min(at.counts) >= 0, "the input is smaller than the window")
    return None if x.numel() and all(at.counts) else x.new_zeros(*x.shape[:2], *at.counts)


@lowers("MaxPool")
def max_pool(
    run: Run,
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    outputs: int,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    storage_order: int = 0,
    strides: Sequence[int] = (),
) -> Value:
    at = windows(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode, may_cut=True)
    rank = len(kernel_shape)
    if (empty := _empty(x, at)) is not None:
        return empty, empty.long()
    if outputs == 1 and x.is_floating_point() and rank <= 3:
        pool = getattr(functional, f"max_pool{rank}d")
        if _is_usual(x, at):
            return pool(x, at.kernel, at.strides, at.before, at.dilations, bool(ceil_mode))
        padded = pad_with(x, at.before, [max(width, 0) for width in at.beyond], -math.inf)
        return pool(padded, at.kernel, at.strides, 0, at.dilations)
    candidates = at.of(x, lowest(x.dtype)).flatten(-rank)
    values = candidates.amax(-1, True)
    places = torch.arange(x.numel(), device=x.device)
    if storage_order:
        places = places.view(*x.shape[:2], *x.shape[:1:-1]).permute(0, 1, *range(x.ndim - 1, 1, -1))
    places = at.of(places.reshape(x.shape), -1).flatten(-rank)
    # The padding ties with data that has the type's lowest value, and must not win.
    within = ((places >= 0) & ~(candidates < values)).to(torch.uint8).argmax(-1, True)
    return values.squeeze(-1), places.gather(-1, within).squeeze(-1)


@lowers("AveragePool")
def average_pool(
    run: Run,
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    at = windows(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode, may_cut=True)
    rank = len(kernel_shape)
    if (empty := _empty(x, at)) is not None:
        return empty
    if _is_usual(x, at) and max(at.dilations) == 1 and rank <= 2:
        pool = getattr(functional, f"avg_pool{rank}d")
        return pool(x, at.kernel, at.strides, at.before, bool(ceil_mode), bool(count_include_pad))
    wide = widened(x)
    counted = pad_with(wide.new_ones(x.shape[2:]), at.before, at.after, count_include_pad)
    past = [reach - width for reach, width in zip(at.beyond, at.after, strict=True)]
    counts = at._replace(before=[0] * rank, beyond=past).of(counted, 0).sum(_last(rank))
    return (at.of(wide, 0).sum(_last(rank)) / counts.clamp(min=1)).to(x.dtype)


@lowers("LpPool")
def norm_pool(
    run: Run,
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    p: int = 2,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    at = windows(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode, may_cut=True)
    return at.of(widened(x).abs().pow(p), 0).sum(_last(len(kernel_shape))).pow(1 / p).to(x.dtype)


def _spatial(x: Tensor) -> list[int]:
    require(x.ndim > 2, "the input has no spatial axis")
    return _last(x.ndim - 2)


@lowers("GlobalAveragePool")
def global_average_pool(run: Run, x: Tensor) -> Tensor:
    return x.mean(_spatial(x), True)


@lowers("GlobalMaxPool")
def global_max_pool(run: Run, x: Tensor) -> Tensor:
    return x.amax(_spatial(x), True)


@lowers("GlobalLpPool")
def global_norm_pool(run: Run, x: Tensor, *, p: int = 2) -> Tensor:
    return torch.linalg.vector_norm(x, p, _spatial(x), True)
