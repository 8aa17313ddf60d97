"""Choosing a bucket for a size, and the size that an output had before padding."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np


def ladder(size: int, steps: int = 2) -> int:
    """The next size of a ladder with this many steps to each doubling: with 2, of 1, 2, 3, 4, 6, 8, 12 and so on."""
    step = 1 << max(0, (size - 1).bit_length() - steps.bit_length())
    return -(-size // step) * step


def bucket_for(size: int, sizes: Sequence[int] | None) -> int:
    """The smallest of the sorted `sizes` that holds `size`, or `size` if none does; without them, the ladder's."""
    if sizes is None:
        return ladder(size)
    index = bisect_left(sizes, size)
    return sizes[index] if size and index < len(sizes) else size


def cheapest_ladder(seen: Iterable[int], most: int) -> list[int]:
    """The at most `most` buckets that hold all these sizes with the least padding in all."""
    sizes, counts = np.unique([size for size in seen if size], return_counts=True)
    if len(sizes) <= most:
        return list(map(int, sizes))
    below = np.concatenate([[0], np.cumsum(counts)])
    # cost[end] is the least total of padded sizes for sizes[:end], with as many buckets as there have been rounds.
    cost, rounds = np.concatenate([[0], np.full(len(sizes), np.inf)]), []
    for _ in range(most):
        before, cost, starts = cost, cost.copy(), [0]
        for end, size in enumerate(sizes, 1):
            totals = before[:end] + (below[end] - below[:end]) * size
            starts.append(int(totals.argmin()))
            cost[end] = totals[starts[-1]]
        rounds.append(starts)
    buckets, end = list[int](), len(sizes)
    while end:
        buckets.insert(0, int(sizes[end - 1]))
        end = rounds.pop()[end]
    return buckets


@dataclass(frozen=True)
class SizeRule:
    """An output size that is `base` at input size `start`, and grows by `jump` every `stride`, as after pooling."""

    start: int = 0
    base: int = 0
    jump: int = 1
    stride: int = 1

    def __call__(self, size: int) -> int:
        return max(0, self.base + (size - self.start) // self.stride * self.jump)


def fit_rule(measured: Mapping[int, int]) -> SizeRule | None:
    """The rule that gives every measured output size, if the measurements show two steps of one."""
    sizes = sorted(measured)
    steps = [after for before, after in pairwise(sizes) if after == before + 1 and measured[after] > measured[before]]
    if all(size == result for size, result in measured.items()):
        return SizeRule()
    if len(steps) < 2:
        return None
    first, second = steps[:2]
    rule = SizeRule(first, measured[first], measured[second] - measured[first], second - first)
    return rule if all(rule(size) == result for size, result in measured.items()) else None
