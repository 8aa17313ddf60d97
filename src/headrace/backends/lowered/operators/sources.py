"""Operators that make a tensor from sizes."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headrace.backends.lowered.operators.table import ints, lowers
from headrace.backends.lowered.run import Run, require
from headrace.backends.lowered.weights import TORCH_TYPES
from headrace.shapes.specs import Array


@lowers("Constant")
def constant(
    run: Run, *, value_int: Any = None, value_ints: Any = None, value_float: Any = None, value_floats: Any = None
) -> Array:
    """One that holds a tensor is read as a weight, and does not come here."""
    if value_int is not None or value_ints is not None:
        return np.array(value_ints if value_int is None else value_int, np.int64)
    return np.array(value_floats if value_float is None else value_float, np.float32)


@lowers("ConstantOfShape", host=(0,), grows=True)
def full(run: Run, shape: Array, *, value: Array | None = None) -> Tensor:
    value = np.zeros(1, np.float32) if value is None else value
    return torch.full(ints(shape), value.item(), dtype=getattr(torch, value.dtype.name), device=run.device)


@lowers("Range", host=(0, 1, 2), grows=True)
def range_(run: Run, start: Array, limit: Array, delta: Array) -> Tensor:
    first, step, dtype = start.item(), delta.item(), getattr(torch, start.dtype.name)
    require(step != 0, "the step is zero")
    count = max(math.ceil((limit.item() - first) / step), 0)
    if not dtype.is_floating_point:
        return torch.arange(first, first + count * step, step, dtype=dtype, device=run.device)
    return (torch.arange(count, dtype=torch.float64, device=run.device) * step + first).to(dtype)


@lowers("EyeLike")
def eye(run: Run, x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = (torch.arange(size, device=run.device) for size in x.shape)
    return (columns - rows[:, None] == k).to(x.dtype if dtype is None else TORCH_TYPES[dtype])
