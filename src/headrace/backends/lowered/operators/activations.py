"""Activations, alone and as the last part of a fused operator."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from headrace.backends.lowered.operators.table import TABLE, axis_of, filler, lowers
from headrace.backends.lowered.run import Run, Value, require


def _plain(function: Callable[[Tensor], Tensor], run: Run, x: Tensor) -> Tensor:
    return function(x)


for _name, _function in {
    "HardSwish": functional.hardswish,
    "Mish": functional.mish,
    "Relu": torch.relu,
    "Sigmoid": torch.sigmoid,
    "Softplus": functional.softplus,
    "Softsign": functional.softsign,
}.items():
    lowers(_name)(partial(_plain, _function))


@lowers("LeakyRelu")
def leaky_relu(run: Run, x: Tensor, alpha: float = 0.01) -> Tensor:
    return functional.leaky_relu(x, alpha)


@lowers("PRelu")
def parametric_relu(run: Run, x: Tensor, slope: Tensor) -> Tensor:
    return torch.where(x > 0, x, x * slope)


@lowers("ThresholdedRelu")
def thresholded_relu(run: Run, x: Tensor, alpha: float = 1.0) -> Tensor:
    return torch.where(x > alpha, x, filler(run, 0, x))


@lowers("Elu")
def elu(run: Run, x: Tensor, alpha: float = 1.0) -> Tensor:
    return functional.elu(x, alpha)


@lowers("Celu")
def celu(run: Run, x: Tensor, alpha: float = 1.0) -> Tensor:
    return functional.celu(x, alpha)


@lowers("Selu")
def selu(run: Run, x: Tensor, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Tensor:
    return torch.ops.aten.elu(x, alpha, gamma)


@lowers("HardSigmoid")
def hard_sigmoid(run: Run, x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    if beta == 0.5 and math.isclose(alpha, 1 / 6, rel_tol=3e-7):
        return functional.hardsigmoid(x)
    return (x * alpha + beta if run.style.compiled else filler(run, beta, x).add(x, alpha=alpha)).clamp(0, 1)


@lowers("Shrink")
def shrink(run: Run, x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return torch.where(x < -lambd, x + bias, torch.where(x > lambd, x - bias, 0)).to(x.dtype)


@lowers("Swish")
def swish(run: Run, x: Tensor, alpha: float = 1.0) -> Tensor:
    return functional.silu(x) if alpha == 1 else x * torch.sigmoid(x * alpha)


@lowers("com.microsoft.QuickGelu")
def quick_gelu(run: Run, x: Tensor, alpha: float = 1.702) -> Tensor:
    return swish(run, x, alpha)


@lowers("Gelu", "com.microsoft.Gelu", "com.microsoft.BiasGelu")
def gelu(run: Run, x: Tensor, bias: Tensor | None = None, *, approximate: str = "none") -> Tensor:
    return functional.gelu(x if bias is None else x + bias, approximate=approximate)


@lowers("com.microsoft.FastGelu")
def fast_gelu(run: Run, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(run, x, bias, approximate="tanh")


@lowers("com.microsoft.BiasSplitGelu")
def split_gelu(run: Run, x: Tensor, bias: Tensor) -> Tensor:
    value, gate = (x + bias).chunk(2, -1)
    return value * functional.gelu(gate)


@lowers("com.microsoft.BiasAdd")
def bias_add(run: Run, x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return x + bias + skip


def activate(run: Run, x: Tensor, name: str, parameters: Sequence[float] = ()) -> Tensor:
    return TABLE[name].function(run, x, *parameters) if name else x


def over_axis(function: Callable[..., Tensor], run: Run, x: Tensor, *, opset: int, axis: int | None = None) -> Tensor:
    """Before opset 13, the axis stood for itself and all after it."""
    axis = axis_of((-1 if opset >= 13 else 1) if axis is None else axis, x.ndim)
    if opset >= 13 or axis == x.ndim - 1:
        return function(x, axis)
    return function(x.flatten(axis), axis).reshape(x.shape)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return torch.zeros_like(x).scatter(axis, x.argmax(axis, keepdim=True), 1) if x.numel() else x


for _name, _function in {"Softmax": torch.softmax, "LogSoftmax": torch.log_softmax, "Hardmax": _hardmax}.items():
    lowers(_name)(partial(over_axis, _function))


@lowers("com.microsoft.BiasSoftmax")
def bias_softmax(run: Run, x: Tensor, bias: Tensor, *, is_inner_broadcast: int, axis: int = 1) -> Tensor:
    width = math.prod(x.shape[axis:])
    rows = bias.numel() // width
    if is_inner_broadcast:
        return (x.reshape(rows, -1, width) + bias.reshape(rows, 1, width)).softmax(-1).reshape(x.shape)
    return (x.reshape(-1, rows, width) + bias.reshape(rows, width)).softmax(-1).reshape(x.shape)


@lowers("Dropout", host=(2,), anywhere=(1,))
def dropout(run: Run, x: Tensor, *settings: Value, outputs: int) -> Value:
    require(len(settings) < 2 or not settings[1].any(), "dropout in training draws random numbers")
    return (x, torch.ones_like(x, dtype=torch.bool)) if outputs > 1 else x


@lowers("com.microsoft.BiasDropout", host=(4,), anywhere=(3,))
def bias_dropout(run: Run, x: Tensor, bias: Tensor, skip: Value = None, *settings: Value, outputs: int) -> Value:
    return dropout(run, x + bias if skip is None else x + bias + skip, *settings, outputs=outputs)
