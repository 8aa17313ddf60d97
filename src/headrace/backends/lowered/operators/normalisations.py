"""Normalisations, and ONNX Runtime's fusions of them with what comes before."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from headrace.backends.lowered.operators.indexing import clamped
from headrace.backends.lowered.operators.layout import pad_with
from headrace.backends.lowered.operators.table import along, axis_of, lowers, widened
from headrace.backends.lowered.run import Run, Value, require


def _affine(x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    if scale is not None and bias is not None:
        return torch.addcmul(bias, x, scale)
    return x * scale if scale is not None else x if bias is None else x + bias


def _fit(x: Tensor, shape: Sequence[int], *parameters: Tensor | None) -> bool:
    """Whether PyTorch's kernel can apply them itself."""
    return all(each is None or (each.shape == shape and each.dtype == x.dtype) for each in parameters)


@lowers("LayerNormalization")
def layer_norm(
    run: Run, x: Tensor, scale: Value, bias: Value = None, *, axis: int = -1, epsilon: float = 1e-5, outputs: int = 1
) -> Value:
    shape = x.shape[axis_of(axis, x.ndim) :]
    if outputs == 1 and _fit(x, shape, scale, bias):
        return torch.native_layer_norm(x, shape, scale, bias, epsilon)[0]
    y, mean, inverse = torch.native_layer_norm(widened(x), shape, None, None, epsilon)
    y = _affine(y, scale, bias).to(x.dtype if scale is None else scale.dtype)
    require(y.shape == x.shape, "the scale or the bias has the wrong shape")
    return y if outputs == 1 else (y, mean.float(), inverse.float())


@lowers("headrace.Standardise")
def standardise(run: Run, x: Tensor, scale: Value = None, bias: Value = None, *, axis: int, epsilon: float) -> Tensor:
    """A layer norm that was spelled out. It may run along any one axis, while its scale broadcasts as usual."""
    if axis_of(axis, x.ndim) == x.ndim - 1 and _fit(x, x.shape[-1:], scale, bias):
        return layer_norm(run, x, scale, bias, epsilon=epsilon)
    return _affine(layer_norm(run, x.movedim(axis, -1), None, epsilon=epsilon).movedim(-1, axis), scale, bias)


@lowers("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(run: Run, x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, outputs: int = 1) -> Value:
    axis = axis_of(axis, x.ndim)
    if outputs == 1 and _fit(x, x.shape[axis:], scale) and x.is_cuda and not run.style.compiled:
        return torch.rms_norm(x, x.shape[axis:], scale, epsilon)
    inverse = (widened(x).square().mean(list(range(axis, x.ndim)), True) + epsilon).rsqrt()
    y = (x * inverse * scale).to(scale.dtype)
    return y if outputs == 1 else (y, inverse.float())


def _skipped(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    return x + skip if bias is None else x + skip + bias


@lowers("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    run: Run, x: Tensor, skip: Tensor, scale: Tensor, shift: Value = None, bias: Value = None, *, epsilon: float = 1e-12
) -> Value:
    total = _skipped(x, skip, bias)
    return *torch.native_layer_norm(total, x.shape[-1:], scale, shift, epsilon), total


@lowers("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    run: Run, x: Tensor, skip: Tensor, scale: Tensor, bias: Value = None, *, epsilon: float = 1e-12
) -> Value:
    total = _skipped(x, skip, bias)
    return rms_norm(run, total, scale, epsilon=epsilon), None, None, total


@lowers("com.microsoft.EmbedLayerNormalization")
def embed(
    run: Run,
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    scale: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    outputs: int,
) -> Value:
    def rows(table: Tensor, indices: Tensor) -> Tensor:
        return functional.embedding(clamped(run, indices, len(table), 0), table)

    total = rows(words, ids)
    total = total + (positions.narrow(0, 0, ids.shape[1]) if position_ids is None else rows(positions, position_ids))
    if segment_ids is not None:
        total = total + rows(segments, segment_ids)
    y = layer_norm(run, total, scale, bias, epsilon=epsilon)
    if outputs == 1:
        return y
    return y, ids.new_zeros(len(ids)) if mask is None else (mask == 1).sum(1, dtype=torch.int32), total


@lowers("BatchNormalization", anywhere=(1, 2, 3, 4))
def batch_norm(run: Run, x: Tensor, *statistics: Value, epsilon: float = 1e-5) -> Tensor:
    def terms(scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        factor = widened(scale) * (widened(variance) + epsilon).rsqrt()
        return torch.stack([factor, bias - mean * factor])

    factor, shift = run.derived(("batch norm", epsilon), terms, *statistics)
    require(x.ndim == 1 or len(factor) == x.shape[1], "the channels differ in number")
    return torch.addcmul(along(shift, 1, x.ndim), x, along(factor, 1, x.ndim)).to(x.dtype)


@lowers("InstanceNormalization")
def instance_norm(run: Run, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return group_norm(run, x, scale, bias, num_groups=x.shape[1], epsilon=epsilon)


@lowers("GroupNormalization")
def group_norm(run: Run, x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5) -> Tensor:
    if len(scale) == num_groups != x.shape[1]:  # as before opset 21
        scale, bias = (each[:, None].expand(-1, x.shape[1] // num_groups).reshape(-1) for each in (scale, bias))
    return torch.group_norm(x, num_groups, scale.to(x.dtype), bias.to(x.dtype), epsilon)


@lowers("LpNormalization")
def unit_norm(run: Run, x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = torch.linalg.vector_norm(x, p, axis, True)
    return (x / norm).masked_fill(norm == 0, 0)


@lowers("MeanVarianceNormalization")
def mean_variance_norm(run: Run, x: Tensor, *, axes: Sequence[int] = (0, 2, 3)) -> Tensor:
    deviation, mean = torch.std_mean(x, axes, correction=0, keepdim=True)
    return (x - mean) / deviation


@lowers("LRN")
def response_norm(
    run: Run, x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    others = [0] * (x.ndim - 2)
    squares = pad_with(widened(x).square(), [(size - 1) // 2, *others], [size // 2, *others])
    return (x * (squares.unfold(1, size, 1).sum(-1) * (alpha / size) + bias).pow(-beta)).to(x.dtype)
