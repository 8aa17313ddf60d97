"""Operators that measure, reshape, cut, join and pad. Most give a view."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from headrace.backends.lowered.operators.table import Ints, along, axis_of, ints, lowers
from headrace.backends.lowered.run import Run, Value, require
from headrace.shapes.specs import Array


@lowers("Identity", passes_on=True)
def identity(run: Run, x: Value) -> Value:
    return x


@lowers("Shape", passes_on=True)
def shape_of(run: Run, x: Value, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(tuple(x.shape)[start:end], np.int64)


@lowers("Size", passes_on=True)
def size_of(run: Run, x: Value) -> Array:
    return np.array(math.prod(x.shape), np.int64)


def reshaped(old: Sequence[int], shape: Ints, allowzero: int) -> list[int]:
    new = ints(shape)
    if allowzero or 0 not in new:
        return new
    kept = [old[axis] if size == 0 else size for axis, size in enumerate(new)]
    if -1 in kept and 0 in kept:  # The free size is then what the sizes that are not zero leave.
        kept[kept.index(-1)] = math.prod(size for size in old if size) // math.prod(size for size in kept if size > 0)
    return kept


def squeezed(old: Sequence[int], axes: Ints) -> list[int]:
    dropped = {axis_of(axis, len(old)) for axis in ints(axes)} or {axis for axis, n in enumerate(old) if n == 1}
    require(all(old[axis] == 1 for axis in dropped), "an axis to squeeze is not of size 1")
    return [size for axis, size in enumerate(old) if axis not in dropped]


def unsqueezed(old: Sequence[int], axes: Ints) -> list[int]:
    new, added = list(old), ints(axes)
    places = sorted({axis_of(axis, len(old) + len(added)) for axis in added})
    require(len(places) == len(added), "an axis is given twice")
    for axis in places:
        new.insert(axis, 1)
    return new


@lowers("Reshape", host=(1,))
def reshape(run: Run, x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    return x.reshape(reshaped(x.shape, shape, allowzero))


@lowers("Squeeze", host=(1,))
def squeeze(run: Run, x: Tensor, axes: Ints = None) -> Tensor:
    return x.reshape(squeezed(x.shape, axes))


@lowers("Unsqueeze", host=(1,))
def unsqueeze(run: Run, x: Tensor, axes: Ints) -> Tensor:
    return x.reshape(unsqueezed(x.shape, axes))


@lowers("Flatten")
def flatten(run: Run, x: Tensor, *, axis: int = 1) -> Tensor:
    require(-x.ndim <= axis <= x.ndim, "the axis is out of range")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@lowers("Transpose")
def transpose(run: Run, x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return x.permute(perm or tuple(reversed(range(x.ndim))))


@lowers("Expand", host=(1,), grows=True)
def expand(run: Run, x: Tensor, shape: Array) -> Tensor:
    return x.expand(np.broadcast_shapes(tuple(x.shape), tuple(ints(shape))))


@lowers("Tile", host=(1,), grows=True)
def tile(run: Run, x: Tensor, repeats: Array) -> Tensor:
    require(repeats.size == x.ndim, "there must be one count for each axis")
    return x.repeat(ints(repeats))


@lowers("Concat")
def concat(run: Run, *parts: Tensor, axis: int) -> Tensor:
    filled = [part for part in parts if part.numel()]  # An empty part may have any other sizes.
    return filled[0] if len(filled) == 1 else torch.cat(filled or parts, axis)


@lowers("Split", host=(1,))
def split(run: Run, x: Tensor, split: Ints = None, *, outputs: int, axis: int = 0, num_outputs: int = 0) -> Value:
    size = x.shape[axis]
    if not (sizes := ints(split)):
        count = num_outputs or outputs
        each = -(-size // count)
        sizes = [each] * (count - 1) + [size - each * (count - 1)]
        require(sizes[-1] > 0 or not size if num_outputs else sizes[-1] == each, "the axis cannot be split evenly")
    require(len(sizes) >= outputs, "there are fewer sizes than outputs")
    return tuple(x.split_with_sizes(sizes, axis))


def ranges(shape: Sequence[int], starts: Ints, ends: Ints, axes: Ints, steps: Ints) -> Iterator[tuple[int, range]]:
    """Each axis of a slice, and the places that it keeps."""
    first = ints(starts)
    chosen = [axis_of(axis, len(shape)) for axis in ints(axes) or range(len(first))]
    require(len(set(chosen)) == len(chosen), "an axis is given twice")
    for axis, start, end, step in zip(chosen, first, ints(ends), ints(steps) or [1] * len(first), strict=True):
        size = shape[axis]
        if step < 0 and end in (2**31 - 1, 2**63 - 1):  # ONNX Runtime reads these as "to the end", either way.
            end = -size - 1
        start, end = start + size * (start < 0), end + size * (end < 0)
        if step > 0:
            yield axis, range(min(max(start, 0), size), min(max(end, 0), size), min(step, size or 1))
        else:
            yield axis, range(min(max(start, 0), size - 1), min(max(end, -1), size - 1), max(step, -size or -1))


@lowers("Slice", host=(1, 2, 3, 4))
def slice_(run: Run, x: Tensor, starts: Ints, ends: Ints, axes: Ints = None, steps: Ints = None) -> Tensor:
    for axis, kept in ranges(x.shape, starts, ends, axes, steps):
        rising = kept if kept.step > 0 else kept[::-1]
        x = x[(*[slice(None)] * axis, slice(rising[0], rising[-1] + 1, rising.step) if kept else slice(0))]
        x = x.flip(axis) if kept.step < 0 else x
    return x


def pad_with(x: Tensor, before: Sequence[int], after: Sequence[int], value: float = 0) -> Tensor:
    """Pad the last axes. A negative width cuts."""
    if not any(before) and not any(after):
        return x
    sizes = x.shape[x.ndim - len(before) :]
    if any(size + min(first, 0) + min(last, 0) < 0 for size, first, last in zip(sizes, before, after, strict=True)):
        return x.new_full((*x.shape[: -len(sizes)], *map(sum, zip(sizes, before, after, strict=True))), value)
    pairs = reversed(list(zip(before, after, strict=True)))
    return torch.constant_pad_nd(x, [width for pair in pairs for width in pair], value)


@lowers("Pad", host=(1, 3), anywhere=(2,))
def pad(run: Run, x: Tensor, pads: Ints, value: Value = None, axes: Ints = None, *, mode: str = "constant") -> Tensor:
    widths, before, after = ints(pads), [0] * x.ndim, [0] * x.ndim
    chosen = range(x.ndim) if axes is None else ints(axes)
    for axis, first, last in zip(chosen, widths[: len(chosen)], widths[len(chosen) :], strict=True):
        before[axis], after[axis] = first, last
    if mode == "constant":
        if value is None or isinstance(value, float | np.ndarray):
            return pad_with(x, before, after, 0 if value is None else np.asarray(value).item())
        inside = pad_with(torch.ones_like(x, dtype=torch.bool), before, after)
        return torch.where(inside, pad_with(x, before, after), run.tensor(value).reshape(()))
    for axis, (first, last) in enumerate(zip(before, after, strict=True)):
        if first or last:
            kept = np.arange(max(-first, 0), x.shape[axis] + min(last, 0))
            require(mode != "reflect" or max(first, last) < len(kept), "a reflection is wider than the data")
            places = np.pad(kept, (max(first, 0), max(last, 0)), mode)  # type: ignore[call-overload]
            x = x.index_select(axis, run.tensor(places))
    return x


@lowers("CenterCropPad", host=(1,))
def centre(run: Run, x: Tensor, shape: Array, *, axes: Ints = None) -> Tensor:
    before, after = [0] * x.ndim, [0] * x.ndim
    for axis, size in zip(ints(axes) or range(x.ndim), ints(shape), strict=True):
        before[axis] = int((size - x.shape[axis]) / 2)
        after[axis] = size - x.shape[axis] - before[axis]
    return pad_with(x, before, after)


@lowers("DepthToSpace")
def depth_to_space(run: Run, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, height, width), side = x.shape, blocksize
    depth = channels // side**2
    if mode == "DCR":
        x = x.reshape(batch, side, side, depth, height, width).permute(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(batch, depth, side, side, height, width).permute(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, depth, height * side, width * side)


@lowers("SpaceToDepth")
def space_to_depth(run: Run, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, height, width), side = x.shape, blocksize
    x = x.reshape(batch, channels, height // side, side, width // side, side)
    x = x.permute(0, 3, 5, 1, 2, 4) if mode == "DCR" else x.permute(0, 1, 3, 5, 2, 4)
    return x.reshape(batch, channels * side**2, height // side, width // side)


@lowers("Trilu", "com.microsoft.Trilu", anywhere=(1,))
def triangle(run: Run, x: Tensor, k: Value = None, *, upper: int = 1) -> Tensor:
    if k is None or type(k) is np.ndarray:
        return (torch.triu if upper else torch.tril)(x, 0 if k is None else k.item())
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape[-2:])
    diagonals, k = columns - along(rows, 0, 2), run.tensor(k).reshape(())
    return x.masked_fill(diagonals < k if upper else diagonals > k, 0)
