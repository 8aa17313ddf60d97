"""Integer tensors that are linear in their own position, as those made from a Range are.

Knowing one tells whether it fits a table, and shows when a Gather reads each row from where it already is.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from headrace.models.onnx.specialise.sizes import Size, less
from headrace.models.onnx.specialise.tensors import INT64, Counts, Tensor


def counts_of(x: Tensor) -> Counts | None:
    if x.counts is not None or x.dtype not in (INT64, ir.DataType.INT32):
        return x.counts
    if (data := x.read()) is None or data.size not in data.shape + (1,) or not data.size:  # noqa: RUF005
        return None
    first, *rest = data.ravel().tolist()
    if rest and (data.dtype == object or (np.diff(data.ravel()) != rest[0] - first).any()):
        return None
    return Counts(first, tuple(0 if dim == 1 else rest[0] - first for dim in x.dims))


def broadcast_counts(x: Tensor, rank: int) -> Counts | None:
    if (counts := counts_of(x)) is None:
        return None
    steps = (0 if dim == 1 else step for dim, step in zip(x.dims, counts.steps, strict=True))
    return Counts(counts.first, (*[0] * (rank - x.rank), *steps))


def regrouped_counts(x: Tensor, dims: Sequence[Size]) -> Counts | None:
    """After a reshape that only adds or drops axes of size 1."""
    if x.counts is None or [dim for dim in x.dims if dim != 1] != [dim for dim in dims if dim != 1]:
        return None
    steps = iter([step for dim, step in zip(x.dims, x.counts.steps, strict=True) if dim != 1])
    return Counts(x.counts.first, tuple(0 if dim == 1 else next(steps) for dim in dims))


def combined_counts(op: str, left: Tensor, right: Tensor) -> Counts | None:
    """After Add, Sub or Mul."""
    if left.counts is None and right.counts is None:
        return None
    a, b = (broadcast_counts(x, max(left.rank, right.rank)) for x in (left, right))
    if a is None or b is None:
        return None
    if op != "Mul":
        sign = 1 if op == "Add" else -1
        return Counts(a.first + sign * b.first, tuple(p + sign * q for p, q in zip(a.steps, b.steps, strict=True)))
    a, b = (b, a) if any(b.steps) else (a, b)
    return None if any(b.steps) else Counts(a.first * b.first, tuple(step * b.first for step in a.steps))


def span(x: Tensor) -> tuple[Size, Size] | None:
    """Its least and greatest real element."""
    if x.counts is None:
        return None
    ends = [x.counts.first, x.counts.first]
    for dim, step in zip(x.dims, x.counts.steps, strict=True):
        if not isinstance(is_falling := less(step, 0), int):
            return None
        ends[not is_falling] += (dim - 1) * step
    return ends[0], ends[1]
