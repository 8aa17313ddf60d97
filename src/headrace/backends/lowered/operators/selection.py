"""Operators whose inputs' values decide their results' sizes. They have to wait for the device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from headrace.backends.lowered.operators.table import axis_of, lowers
from headrace.backends.lowered.run import Run, Value, require
from headrace.models.torch.tensors import from_array
from headrace.shapes.specs import Array


@lowers("NonZero", folds=False)
def non_zero(run: Run, x: Tensor) -> Tensor:
    run.reads += 1
    return torch.atleast_1d(x).nonzero().t()


@lowers("Compress", folds=False)
def compress(run: Run, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
    return x.index_select(axis, non_zero(run, condition.reshape(-1)[: x.shape[axis]])[0])


@lowers("Unique", folds=False)
def unique(run: Run, x: Tensor, *, axis: int | None = None, sorted: int = 1) -> Value:
    array, axis = (run.array(x).ravel(), 0) if axis is None else (run.array(x), axis_of(axis, x.ndim))
    _, first, inverse, counts = np.unique(array, True, True, True, axis)
    order = np.arange(len(first)) if sorted else first.argsort()
    results = array.take(first[order], axis), first[order], order.argsort()[inverse.ravel()], counts[order]
    return tuple(from_array(result, run.device) for result in results)


@lowers("NonMaxSuppression", host=(2, 3, 4), folds=False)
def suppress(
    run: Run,
    boxes: Tensor,
    scores: Tensor,
    most: Array | None = None,
    overlap: Array | None = None,
    least_score: Array | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    """The device picks out the boxes that score enough, and the host goes through those."""
    require(scores.ndim == 3 and boxes.shape == (len(scores), scores.shape[2], 4), "the boxes do not fit the scores")
    limit, threshold = (0 if each is None else each.item() for each in (most, overlap))
    require(0 <= threshold <= 1, "the overlap must be from 0 to 1")
    passes = torch.ones_like(scores, dtype=torch.bool) if least_score is None else scores > least_score.item()
    batch, kind, box = found = non_zero(run, passes)
    values = run.array(torch.cat([boxes[batch, box], scores[batch, kind, box, None]], 1).float())
    places = run.array(found).T
    order = np.lexsort((-values[:, 4], places[:, 1], places[:, 0]))
    places, first, second = places[order], values[order, :2], values[order, 2:4]
    if center_point_box:
        low, high = first - second / 2, first + second / 2
    else:
        low, high = np.minimum(first, second), np.maximum(first, second)
    groups = np.split(np.arange(len(places)), np.flatnonzero(np.diff(places[:, :2], axis=0).any(1)) + 1)
    kept = [row for rows in groups for row in _best(rows, low, high, limit, threshold)]
    return from_array(places[kept], run.device)


def _best(rows: Any, low: Any, high: Any, limit: int, threshold: float) -> list[int]:
    """Of boxes in falling order of score, those that overlap no better one too much."""
    kept: list[int] = []
    areas = (high[rows] - low[rows]).prod(1)
    while len(rows) and len(kept) < limit:
        best, rows, area, areas = rows[0], rows[1:], areas[0], areas[1:]
        kept.append(best)
        shared = (np.minimum(high[rows], high[best]) - np.maximum(low[rows], low[best])).clip(min=0).prod(1)
        stays = ~(shared / (areas + area - shared) > np.float32(threshold))
        rows, areas = rows[stays], areas[stays]
    return kept
