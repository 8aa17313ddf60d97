"""Attention as `recognise` finds it, and the core that the fused attention operators share."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from headrace.backends.lowered import products
from headrace.backends.lowered.operators.activations import over_axis
from headrace.backends.lowered.operators.table import filler, lowers
from headrace.backends.lowered.run import Run, Value

_LARGEST_GRID = 65_535
_MOST_KEYS_APART = 256
"""Up to here, two products in TF32 and a fused softmax beat the one kernel, which computes in full float32."""
_LOWEST_BIAS = -1e30
"""It hides a key as well as the lowest float does, which the fused kernel would turn into -inf by scaling it."""


class Mask(NamedTuple):
    """Values to add to the scores or, with a `fill`, a condition that says which scores stay."""

    values: Tensor
    fill: float | None = None
    keeps: bool = True


def scores_of(run: Run, q: Tensor, keys: Tensor, scale: float, masks: Sequence[Mask]) -> Tensor:
    """`keys` has them in its last axis."""
    if scale != 1 and q.element_size() == 2:  # The product might overflow before it is scaled.
        q, scale = q * scale, 1
    scores = products.matmul(q, keys)
    if masks and masks[0].fill is None and not run.style.compiled:
        scores, masks = torch.add(masks[0].values, scores, alpha=scale), masks[1:]
    elif scale != 1:
        scores = scores * scale
    return masked(run, scores, masks)


def masked(run: Run, scores: Tensor, masks: Sequence[Mask]) -> Tensor:
    for values, fill, keeps in masks:
        if fill is None:
            scores = scores + values
        else:
            other = filler(run, fill, scores)
            scores = torch.where(values, scores, other) if keeps else torch.where(values, other, scores)
    return scores


def in_one_kernel(run: Run, q: Tensor, k: Tensor, v: Tensor, scale: float, masks: Sequence[Mask]) -> Tensor | None:
    """None unless PyTorch's fused kernel suits. Each input has the axes batch, head, position and feature.

    That kernel only adds a mask, which lets a NaN through. So a mask that chooses must hide whole keys with -inf,
    and those keys are zeroed.
    """
    if not q.ndim == k.ndim == v.ndim == 4 or not q.shape[:2] == k.shape[:2] == v.shape[:2]:
        return None
    if q.shape[3] % 8 or v.shape[3] % 8 or q.dtype == torch.float64 or not (q.numel() and k.numel()):
        return None
    if max(q.shape[:2]) > _LARGEST_GRID:
        return None
    if run.style.compiled and q.dtype == torch.float32 and k.shape[2] <= _MOST_KEYS_APART:
        return None
    shape = (*q.shape[:3], k.shape[2])
    for values, fill, _ in masks:
        if values.ndim > 4 or any(n not in (1, full) for n, full in zip(values.shape[::-1], shape[::-1], strict=False)):
            return None
        if fill is not None and (fill != -math.inf or values.shape[-2:-1] not in ((), (1,))):
            return None
    for values, fill, keeps in masks:
        if fill is not None:
            k = masked(run, k, [Mask(values.reshape(*values.shape[:-2], -1, 1), 0, keeps)])
    q, k, v = map(_aligned, (q, k, v))
    bias = _bias(run, masks, q, shape[3]).expand(shape) if masks else None
    return functional.scaled_dot_product_attention(q, k, v, bias, scale=scale)


def _aligned(x: Tensor) -> Tensor:
    """The kernel reads eight features at a time, and faults where they are not aligned."""
    is_aligned = x.stride(3) == 1 and not any(step % 8 for step in (x.storage_offset(), *x.stride()[:3]))
    return x if is_aligned else x.clone(memory_format=torch.contiguous_format)


def _bias(run: Run, masks: Sequence[Mask], like: Tensor, keys: int) -> Tensor:
    """All the masks as one to add. Every layer has the same ones, so it is made once in a run."""
    key = "bias", like.dtype, keys, *((id(values), fill, keeps) for values, fill, keeps in masks)
    if key not in run.shared:
        bias, rest = (masks[0].values, masks[1:]) if masks[0].fill is None else (like.new_zeros(1), masks)
        bias = masked(run, bias, rest)
        if like.dtype != torch.float16 and any(mask.fill is None for mask in masks):
            bias = torch.where(bias == -math.inf, bias, bias.clamp(min=_LOWEST_BIAS))
        bias = bias.expand(*bias.shape[:-1], keys)
        # The kernel needs each row aligned, and would otherwise pad the mask in every layer.
        bias = functional.pad(bias, (0, -keys % 16))[..., :keys] if keys % 16 else bias.contiguous()
        run.shared[key] = bias, masks  # While the masks live, their ids are their own.
    return run.shared[key][0]


@lowers("headrace.Attend", anywhere=range(3, 64))
def attend(
    run: Run,
    q: Tensor,
    keys: Tensor,
    v: Tensor,
    *operands: Value,
    scale: float,
    kinds: Sequence[str],
    transposed: int,
    drops_nan: bool,
    opset: int,
    axis: int | None = None,
) -> Tensor:
    """The operands are one for each mask that adds, and a condition and a number for each that keeps or drops."""
    given, masks = iter(operands), []
    for kind in kinds:
        values = run.tensor(next(given))
        masks.append(Mask(values) if kind == "add" else Mask(values, next(given).item(), kind == "keep"))
    keys = keys.mT if transposed and keys.ndim > 1 else keys
    is_over_keys = keys.ndim == 4 and (axis in (-1, 3) or (axis is None and opset >= 13))
    if is_over_keys and (result := in_one_kernel(run, q, keys.mT, v, scale, masks)) is not None:
        return result.nan_to_num(0, math.inf, -math.inf) if drops_nan else result
    shares = over_axis(torch.softmax, run, scores_of(run, q, keys, scale, masks), opset=opset, axis=axis)
    return products.matmul(shares.nan_to_num(0) if drops_nan else shares, v)
