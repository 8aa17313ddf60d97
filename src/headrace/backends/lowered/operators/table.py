"""The table of operators, and the few helpers that every family needs.

An operator is a function of the run and the node's inputs. Attributes come as keywords, as do `opset` and `outputs`,
the number of them, if the function has such parameters. Several results are a tuple.
"""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch

from headrace.backends.lowered.run import Run, Value
from headrace.backends.lowered.weights import NUMPY_TYPES
from headrace.errors import EngineError
from headrace.shapes.specs import Array

Ints: TypeAlias = Sequence[int] | Array | None
"""Whole numbers that some opsets give as an attribute, and others as an input."""
_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Operator:
    """A function, and where it wants its inputs. Those that are not listed come as tensors on the device."""

    function: Callable[..., Value]
    parameters: frozenset[str]
    host: Collection[int] = ()
    """The inputs that come as NumPy arrays, since they decide sizes."""
    anywhere: Collection[int] = ()
    """The inputs that come as they are: tensors, weights or arrays."""
    passes_on: bool = False
    """Whether every input comes as it is, and the function alone decides where the work is done."""
    grows: bool = False
    """Whether small inputs may give a large result, which is then better made on the device."""
    folds: bool = True
    """False if it reads its inputs' values to find its result's size, which a run has to report."""


TABLE: dict[str, Operator] = {}


def lowers(*names: str, **placement: Any) -> Callable[[_Function], _Function]:
    def enter(function: _Function) -> _Function:
        for name in names:
            TABLE[name] = Operator(function, frozenset(inspect.signature(function).parameters), **placement)
        return function

    return enter


def ints(values: Ints) -> list[int]:
    if isinstance(values, np.ndarray):
        return values.ravel().tolist()
    return [] if values is None else list(values)


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise EngineError(f"there is no axis {axis} at rank {rank}")
    return axis % rank


def filler(run: Run, number: float, like: torch.Tensor) -> Value:
    """A number for `torch.where`, which would launch a kernel to make a tensor of it. Inductor inlines it."""
    array = np.array(number, NUMPY_TYPES[like.dtype])
    return array.item() if run.style.compiled else run.tensor(array)


def along(x: Value, axis: int, rank: int) -> Value:
    """A vector, shaped to broadcast along this axis."""
    return x.reshape(-1, *[1] * (rank - 1 - axis))


def widened(x: torch.Tensor) -> torch.Tensor:
    """Half-precision values as float32, in which sums of them do not overflow."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def lowest(dtype: torch.dtype) -> float:
    return -np.inf if dtype.is_floating_point else False if dtype == torch.bool else torch.iinfo(dtype).min


def highest(dtype: torch.dtype) -> float:
    return np.inf if dtype.is_floating_point else True if dtype == torch.bool else torch.iinfo(dtype).max
