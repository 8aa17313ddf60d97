"""Sequences, which are lists, and optional values, which are None or the value."""

import numpy as np
import torch
from torch import Tensor

from headrace.backends.lowered.operators.table import ints, lowers
from headrace.backends.lowered.run import Run, Value, require
from headrace.shapes.specs import Array


@lowers("SequenceEmpty", "SequenceConstruct", passes_on=True)
def construct(run: Run, *items: Value) -> list[Value]:
    return list(items)


@lowers("SequenceLength", passes_on=True)
def length(run: Run, items: list[Value]) -> Array:
    return np.array(len(items), np.int64)


@lowers("SequenceAt", host=(1,), passes_on=True)
def item_at(run: Run, items: list[Value], place: Value) -> Value:
    return items[run.array(place).item()]


@lowers("SequenceInsert", host=(2,), passes_on=True)
def insert(run: Run, items: list[Value], item: Value, place: Value = None) -> list[Value]:
    at = len(items) if place is None else run.array(place).item()
    require(abs(at) <= len(items), "the place is out of range")
    return [*items[:at], item, *items[at:]]


@lowers("SequenceErase", host=(1,), passes_on=True)
def erase(run: Run, items: list[Value], place: Value = None) -> list[Value]:
    rest = items.copy()
    del rest[-1 if place is None else run.array(place).item()]
    return rest


@lowers("ConcatFromSequence", passes_on=True)
def join(run: Run, items: list[Value], *, axis: int, new_axis: int = 0) -> Tensor:
    return (torch.stack if new_axis else torch.cat)([run.tensor(item) for item in items], axis)


@lowers("SplitToSequence", host=(1,), passes_on=True)
def split(run: Run, x: Value, sizes: Value = None, *, axis: int = 0, keepdims: int = 1) -> list[Tensor]:
    x, sizes = run.tensor(x), run.array(sizes)
    if sizes is None:
        return list(x.split(1, axis) if keepdims else x.unbind(axis))
    return list(x.split(ints(sizes) if sizes.ndim else sizes.item(), axis))


@lowers("Optional", passes_on=True)
def optional(run: Run, value: Value = None) -> Value:
    return value


@lowers("OptionalHasElement", passes_on=True)
def has_element(run: Run, value: Value = None) -> Array:
    return np.array(value is not None)


@lowers("OptionalGetElement", passes_on=True)
def element(run: Run, value: Value) -> Value:
    require(value is not None, "the optional value is empty")
    return value
