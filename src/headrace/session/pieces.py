"""Running a request that is too large for its buckets, a few rows at a time."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from headrace.session.futures import Pending, Results
from headrace.session.intake import Want
from headrace.session.plan import Split

_AHEAD = 4


def in_pieces(split: Split, values: list[Any], want: Want, start: Callable[[list[Any], Want], Pending]) -> Results:
    flying: deque[Pending] = deque()
    pieces = []
    for row in range(0, split.size, split.piece):
        flying.append(start(split.cut(values, row), want))
        if len(flying) > _AHEAD:
            pieces.append(flying.popleft().finish())
    pieces += [pending.finish() for pending in flying]
    return {
        name: np.concatenate([piece[name] for piece in pieces], split.outputs[name])
        if name in split.outputs
        else pieces[0][name]
        for name in want.names
    }
