"""Quantised operators. Their integer products are made in float64, which holds each sum exactly."""

from collections.abc import Sequence

import torch
from torch import Tensor

from headrace.backends.lowered import products
from headrace.backends.lowered.operators.convolutions import conv
from headrace.backends.lowered.operators.table import along, axis_of, filler, lowers, widened
from headrace.backends.lowered.run import Run, Value
from headrace.backends.lowered.weights import TORCH_TYPES


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point for the whole tensor, for each place on an axis, or for each block along it."""
    if parameter.numel() == 1:
        return parameter.reshape(())
    axis = axis_of(axis, x.ndim)
    if not block_size:
        return along(parameter, axis, x.ndim)
    blocks = parameter.unsqueeze(axis + 1).expand(*parameter.shape[: axis + 1], block_size, *x.shape[axis + 1 :])
    return blocks.flatten(axis, axis + 1).narrow(axis, 0, x.shape[axis])


def _rounded(x: Tensor, zero: Value, dtype: torch.dtype) -> Tensor:
    return (x.round() + zero).clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


@lowers("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantise(
    run: Run, x: Tensor, scale: Tensor, zero: Value = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Tensor:
    x = x.float() / _spread(scale.float(), x, axis, block_size)
    if zero is None:
        return _rounded(x, 0, TORCH_TYPES.get(output_dtype, torch.uint8))
    return _rounded(x, _spread(zero.float(), x, axis, block_size), zero.dtype)


@lowers("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantise(
    run: Run, x: Tensor, scale: Tensor, zero: Value = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Tensor:
    centred = x.float() if zero is None else x.float() - _spread(zero.float(), x, axis, block_size)
    return (centred * _spread(widened(scale), x, axis, block_size)).to(TORCH_TYPES.get(output_dtype, scale.dtype))


@lowers("DynamicQuantizeLinear")
def quantise_by_range(run: Run, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    least, most = x.amin().clamp(max=0), x.amax().clamp(min=0)
    scale = ((most - least) / filler(run, 255, x)).masked_fill(most == least, 1)
    zero = _rounded(-least / scale, 0, torch.uint8)
    return _rounded(x / scale, zero, torch.uint8), scale, zero


def _centred(x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    return x.double() if zero is None else x.double() - (zero if zero.ndim > 1 else _spread(zero, x, axis))


@lowers("MatMulInteger")
def integer_matmul(run: Run, a: Tensor, b: Tensor, a_zero: Value = None, b_zero: Value = None) -> Tensor:
    return products.matmul(_centred(a, a_zero, -2), _centred(b, b_zero, -1)).long().int()


@lowers("com.microsoft.MatMulIntegerToFloat")
def scaled_matmul(
    run: Run,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Value = None,
    b_zero: Value = None,
    bias: Value = None,
) -> Tensor:
    y = integer_matmul(run, a, b, a_zero, b_zero).float() * (a_scale * b_scale)
    return (y if bias is None else y + bias).to(a_scale.dtype)


@lowers("com.microsoft.DynamicQuantizeMatMul")
def quantising_matmul(run: Run, x: Tensor, b: Tensor, scale: Tensor, zero: Value = None, bias: Value = None) -> Tensor:
    a, a_scale, a_zero = quantise_by_range(run, x)
    return scaled_matmul(run, a, b, a_scale, scale, a_zero, zero, bias)


@lowers("QLinearMatMul")
def linear_matmul(run: Run, *inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    factor = widened(a_scale) * widened(b_scale) / widened(scale)
    return _rounded(integer_matmul(run, a, b, a_zero, b_zero).float() * factor, zero, zero.dtype)


@lowers("ConvInteger")
def integer_conv(
    run: Run,
    x: Tensor,
    w: Tensor,
    x_zero: Value = None,
    w_zero: Value = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    x, w = _centred(x, x_zero, 1), _centred(w, w_zero, 0)
    y = conv(run, x, w, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides)
    return y.round().int()


@lowers("QLinearConv")
def linear_conv(
    run: Run,
    *inputs: Tensor,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    y = integer_conv(
        run, x, w, x_zero, w_zero, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides
    )
    y = y + along(bias[0], 1, y.ndim) if bias else y
    return _rounded(y.float() * _spread(x_scale * w_scale / scale, y, 1), zero.reshape(()), zero.dtype)
