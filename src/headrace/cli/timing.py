"""Contenders take turns in short blocks, so that changes in clocks and load fall on all alike."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from time import perf_counter
from typing import TypeVar

import numpy as np

T = TypeVar("T")
_BLOCK_SECONDS = 0.1
_LEAST_ROUNDS = 4


@dataclass(frozen=True)
class Timing:
    median_us: float
    p99_us: float
    calls: int


def take_turns(
    contenders: Mapping[str, Callable[[T], object]], inputs: Sequence[T], seconds: float, done: Callable[[float], None]
) -> dict[str, Timing]:
    """`done` hears the seconds spent after each round."""
    block = min(_BLOCK_SECONDS, seconds / _LEAST_ROUNDS / len(contenders))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    started, rounds = perf_counter(), 0
    while rounds < _LEAST_ROUNDS or perf_counter() < started + seconds:
        for name, call in contenders.items():  # reversing the order would let some follow themselves, still warm
            samples[name] += _time_block(call, inputs, block)
        rounds += 1
        done(perf_counter() - started)
    return {
        name: Timing(float(np.median(kept)) * 1e6, float(np.percentile(kept, 99)) * 1e6, len(kept))
        for name, kept in samples.items()
    }


def _time_block(call: Callable[[T], object], inputs: Sequence[T], seconds: float) -> list[float]:
    kept, opened = [], perf_counter()
    for value in cycle(inputs):
        start = perf_counter()
        call(value)
        end = perf_counter()
        if end >= opened + seconds / 5:  # until then, the last contender's threads may still be spinning
            kept.append(end - start)
        if end >= opened + seconds:
            break
    return kept
