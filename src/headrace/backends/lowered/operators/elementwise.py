"""Arithmetic, comparisons and casts."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headrace.backends.lowered.operators.table import filler, lowers
from headrace.backends.lowered.run import Run, Value, require
from headrace.backends.lowered.weights import NUMPY_TYPES, TORCH_TYPES

_UNARY = {
    **{name: getattr(torch, name.lower()) for name in ("Abs", "Ceil", "Erf", "Exp", "Floor", "Log", "Neg", "Round")},
    **{name: getattr(torch, name.lower()) for name in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh", "Sqrt", "IsNaN")},
    **{name: getattr(torch, name.lower()) for name in ("Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh")},
    "BitwiseNot": torch.bitwise_not,
    "Not": torch.logical_not,
    "Reciprocal": torch.reciprocal,
    "Sign": lambda x: torch.where(x.isnan(), x, x.sign()),
}
_BINARY = {  # Each has the function for its inputs, and that for them the other way round.
    "Add": (torch.add, torch.add),
    "Sub": (torch.sub, torch.rsub),
    "Mul": (torch.mul, torch.mul),
    "Equal": (torch.eq, torch.eq),
    "Less": (torch.lt, torch.gt),
    "LessOrEqual": (torch.le, torch.ge),
    "Greater": (torch.gt, torch.lt),
    "GreaterOrEqual": (torch.ge, torch.le),
    **dict.fromkeys(["And", "BitwiseAnd"], (torch.bitwise_and, torch.bitwise_and)),
    **dict.fromkeys(["Or", "BitwiseOr"], (torch.bitwise_or, torch.bitwise_or)),
    **dict.fromkeys(["Xor", "BitwiseXor"], (torch.bitwise_xor, torch.bitwise_xor)),
}


def _is_number(value: Value, beside: Value) -> bool:
    """Whether a Python number can stand for it. A kernel takes that as an argument, with nothing to upload."""
    return type(value) is np.ndarray and value.size == 1 and value.ndim <= len(beside.shape)


def _unary(function: Callable[..., Tensor], run: Run, x: Tensor) -> Tensor:
    return function(x)


def _binary(function: Callable[..., Tensor], swapped: Callable[..., Tensor], run: Run, a: Value, b: Value) -> Tensor:
    if _is_number(b, a):
        return function(run.tensor(a), b.item())
    if _is_number(a, b):
        return swapped(run.tensor(b), a.item())
    return function(run.tensor(a), run.tensor(b))


for _name, _function in _UNARY.items():
    lowers(_name)(partial(_unary, _function))
for _name, _functions in _BINARY.items():
    lowers(_name, anywhere=(0, 1))(partial(_binary, *_functions))


def _divisor(run: Run, b: Tensor) -> Tensor:
    """A processor traps on a division by 0, and on that of the lowest integer by -1. Both become 1."""
    run.check(lambda: b == 0, "integer division by zero")
    return b.masked_fill((b == 0) | (b == -1) if b.is_signed() else b == 0, 1)


@lowers("Div", anywhere=(1,))
def divide(run: Run, a: Tensor, b: Value) -> Tensor:
    if a.is_floating_point():
        # A GPU multiplies by the reciprocal of a Python number, which is exact only for a power of two.
        is_exact = _is_number(b, a) and math.frexp(b.item())[0] == 0.5
        return a / (b.item() if is_exact else run.tensor(b))
    if _is_number(b, a) and b.item() > 0:
        return torch.div(a, b.item(), rounding_mode="trunc")
    b = run.tensor(b)
    quotient = torch.div(a, _divisor(run, b), rounding_mode="trunc")
    return torch.where(b == -1, -quotient, quotient) if b.is_signed() else quotient


@lowers("Mod", anywhere=(1,))
def modulo(run: Run, a: Tensor, b: Value, *, fmod: int = 0) -> Tensor:
    function = torch.fmod if fmod else torch.remainder
    if _is_number(b, a) and b.item() > 0:
        return function(a, b.item())
    return function(a, run.tensor(b) if a.is_floating_point() else _divisor(run, run.tensor(b)))


@lowers("Pow", anywhere=(1,))
def power(run: Run, a: Tensor, b: Value) -> Tensor:
    if _is_number(b, a) and (a.is_floating_point() or b.item() in (2, 3)):
        return torch.pow(a, b.item() if a.is_floating_point() else int(b.item()))
    b = run.tensor(b)
    if a.is_floating_point() and a.dtype == b.dtype:
        return torch.pow(a, b)
    return torch.pow(a.double(), b.double()).to(a.dtype)


@lowers("BitShift")
def shift(run: Run, x: Tensor, by: Tensor, *, direction: str) -> Tensor:
    return x << by if direction == "LEFT" else x >> by


def _variadic(function: Callable[..., Tensor], run: Run, *inputs: Tensor) -> Tensor:
    return reduce(function, inputs)


for _name, _function in {"Sum": torch.add, "Max": torch.maximum, "Min": torch.minimum}.items():
    lowers(_name)(partial(_variadic, _function))


@lowers("Mean")
def mean(run: Run, *inputs: Tensor) -> Tensor:
    return reduce(torch.add, inputs) / len(inputs)


@lowers("Where", anywhere=(1, 2))
def where(run: Run, condition: Tensor, a: Value, b: Value) -> Tensor:
    if _is_number(b, a):
        return torch.where(condition, a := run.tensor(a), filler(run, b.item(), a))
    if _is_number(a, b):
        return torch.where(condition, filler(run, a.item(), b := run.tensor(b)), b)
    return torch.where(condition, run.tensor(a), run.tensor(b))


@lowers("Clip", anywhere=(1, 2))
def clip(run: Run, x: Tensor, min: Value = None, max: Value = None) -> Tensor:
    if x.is_floating_point():  # A bound that is left out is the type's largest finite number, which clips infinity.
        most = np.array(torch.finfo(x.dtype).max, NUMPY_TYPES[x.dtype])
        min, max = np.asarray(-most) if min is None else min, most if max is None else max
    bounds: list[Any] = [bound.item() if type(bound) is np.ndarray else bound for bound in (min, max)]
    if min is None and max is None:
        return x
    if all(bound is None or isinstance(bound, int | float) for bound in bounds):
        return x.clamp(*bounds)
    return x.clamp(*(None if bound is None else run.tensor(bound).reshape(()) for bound in (min, max)))


@lowers("IsInf")
def is_infinite(run: Run, x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return ((x == -math.inf) & bool(detect_negative)) | ((x == math.inf) & bool(detect_positive))


@lowers("Cast")
def cast(run: Run, x: Tensor, *, to: int) -> Tensor:
    return x.to(TORCH_TYPES[to])


@lowers("BitCast")
def reinterpret(run: Run, x: Tensor, *, to: int) -> Tensor:
    require(TORCH_TYPES[to].itemsize == x.element_size(), "the types differ in size")
    return x.view(TORCH_TYPES[to])


@lowers("CastLike", passes_on=True)
def cast_like(run: Run, x: Value, like: Value) -> Value:
    dtype = like.dtype if type(like) is np.ndarray else NUMPY_TYPES[run.tensor(like).dtype]
    return x.astype(dtype) if type(x) is np.ndarray else run.tensor(x).to(getattr(torch, dtype.name))
