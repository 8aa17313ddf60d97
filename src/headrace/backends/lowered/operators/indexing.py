"""Operators that take places from their inputs' values.

A kernel of PyTorch that meets an index out of range ends the whole CUDA context. So every index is clamped first.
"""

import math

import numpy as np
import torch
from torch import Tensor

from headrace.backends.lowered.operators.table import along, axis_of, filler, lowers
from headrace.backends.lowered.run import Run, Value, require
from headrace.shapes.specs import Array

_OUT_OF_RANGE = "an index is out of range"
_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


def clamped(run: Run, indices: Tensor, size: int, least: int | None = None) -> Tensor:
    """Indices from `least` to `size - 1`. By default they may count from the end."""
    require(size or not indices.numel(), _OUT_OF_RANGE)
    safe = indices.clamp(-size if least is None else least, size - 1)
    run.check(lambda: safe != indices, _OUT_OF_RANGE)
    return safe


def _places(run: Run, indices: Tensor, size: int) -> Tensor:
    return clamped(run, indices, size).long().remainder(max(size, 1))


@lowers("Gather", anywhere=(1,))
def gather(run: Run, x: Tensor, indices: Value, *, axis: int = 0) -> Tensor:
    """An index out of range gives zeros on a GPU, as in ONNX Runtime."""
    axis = axis_of(axis, x.ndim)
    size, shape = x.shape[axis], (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if type(indices) is np.ndarray and indices.size and -size <= indices.min() and indices.max() < size:
        places = indices.ravel().astype(np.int64) % size
        if places.size == 1 or (np.diff(places) == 1).all():
            return x.narrow(axis, int(places[0]), places.size).reshape(shape)
        return x.index_select(axis, run.tensor(places)).reshape(shape)
    indices = run.tensor(indices).reshape(-1)  # PyTorch would read an index without axes on the host.
    if not size and not run.is_cpu:
        return x.new_zeros(shape)
    safe = clamped(run, indices, size)
    taken = x[(*[slice(None)] * axis, safe)]
    if not run.is_cpu:
        taken = torch.where(along(safe == indices, axis, x.ndim), taken, filler(run, 0, x))
    return taken.reshape(shape)


@lowers("GatherElements")
def gather_elements(run: Run, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _places(run, indices, x.shape[axis]))


def _rows(run: Run, indices: Tensor, sizes: tuple[int, ...]) -> Tensor:
    """Tuples of indices, along the last axis, as places in those axes made one."""
    require(len(sizes) == indices.shape[-1], "the indices name more axes than there are")
    rows = None
    for axis, size in enumerate(sizes):
        places = _places(run, indices[..., axis], size)
        rows = places if rows is None else torch.add(places, rows, alpha=size)
    return indices.new_zeros(indices.shape[:-1]) if rows is None else rows


@lowers("GatherND", "com.microsoft.GatherND")
def gather_nd(run: Run, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    end = batch_dims + indices.shape[-1]
    rows, batches = _rows(run, indices, x.shape[batch_dims:end]), x.shape[:batch_dims]
    if batch_dims:
        require(indices.shape[:batch_dims] == batches, "the batch sizes differ")
        starts = torch.arange(math.prod(batches), device=x.device) * math.prod(x.shape[batch_dims:end])
        rows = rows + starts.view(*batches, *[1] * (rows.ndim - batch_dims))
    table = x.reshape(math.prod(x.shape[:end]), *x.shape[end:])
    return table.index_select(0, rows.reshape(-1)).reshape((*rows.shape, *x.shape[end:]))


def _scatter(x: Tensor, axis: int, places: Tensor, updates: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return x.scatter(axis, places, updates)
    if x.dtype == torch.bool:
        return _scatter(x.int(), axis, places, updates.int(), reduction).bool()
    return x.scatter_reduce(axis, places, updates, _REDUCTIONS[reduction])


@lowers("ScatterElements", "Scatter")
def scatter(run: Run, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    require(indices.shape == updates.shape, "the indices and the updates differ in shape")
    return _scatter(x, axis, _places(run, indices, x.shape[axis]), updates, reduction)


@lowers("ScatterND")
def scatter_nd(run: Run, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    end = indices.shape[-1]
    require(updates.shape == (*indices.shape[:-1], *x.shape[end:]), "the updates have the wrong shape")
    rows, width = _rows(run, indices, x.shape[:end]).reshape(-1, 1), math.prod(x.shape[end:])
    table, updates = x.reshape(math.prod(x.shape[:end]), width), updates.reshape(len(rows), width)
    return _scatter(table, 0, rows.expand(-1, width), updates, reduction).reshape(x.shape)


@lowers("TensorScatter")
def write_cache(
    run: Run, cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    axis = axis_of(axis, cache.ndim)
    size, length = cache.shape[axis], update.shape[axis]
    require(length <= size, "the update is longer than the cache")
    places = along(torch.arange(length, device=cache.device), axis, cache.ndim)
    if starts is not None:
        starts = clamped(run, starts, size - length + 1 if mode == "linear" else 2**62, 0)
        places = (places + along(starts, 0, cache.ndim)) % max(size, 1)
    return cache.scatter(axis, places.expand(update.shape), update)


@lowers("OneHot", host=(1,), grows=True)
def one_hot(run: Run, indices: Tensor, depth: Array, values: Tensor, *, axis: int = -1) -> Tensor:
    count, axis = int(depth.item()), axis_of(axis, indices.ndim + 1)
    require(count > 0 and values.shape == (2,), "it needs a positive depth and two values")
    indices = indices.long().unsqueeze(axis)
    places = along(torch.arange(count, device=run.device), axis, indices.ndim)
    return torch.where(torch.where(indices < 0, indices + count, indices) == places, values[1], values[0])


@lowers("ReverseSequence")
def reverse_sequence(run: Run, x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    require(lengths.shape == (x.shape[batch_axis],), "there must be one length for each sequence")
    lengths = along(clamped(run, lengths, x.shape[time_axis] + 1, 0), batch_axis, x.ndim)
    times = along(torch.arange(x.shape[time_axis], device=x.device), time_axis, x.ndim)
    return x.gather(time_axis, torch.where(times < lengths, lengths - 1 - times, times).expand(x.shape))
