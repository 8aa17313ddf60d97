"""Running a request that is too large for its buckets, a few rows at a time."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from headrace.buckets.padding import Split
from headrace.runtime.pending import Pending, Results
from headrace.runtime.request import Want

_AHEAD = 4


def in_parts(split: Split, values: list[Any], want: Want, start: Callable[[list[Any], Want], Pending]) -> Results:
    started: deque[Pending] = deque()
    parts = []
    for row in range(0, split.size, split.part):
        started.append(start(split.cut(values, row), want))
        if len(started) > _AHEAD:
            parts.append(started.popleft().finish())
    parts += [pending.finish() for pending in started]
    return {
        name: np.concatenate([part[name] for part in parts], split.outputs[name])
        if name in split.outputs
        else parts[0][name]
        for name in want.names
    }
