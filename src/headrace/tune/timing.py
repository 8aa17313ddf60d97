"""Contenders take turns in short blocks, so that changes in clocks and load fall on all alike."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from math import inf
from time import perf_counter
from typing import TypeVar

import numpy as np

from headrace.shapes.specs import Array

T = TypeVar("T")


@dataclass(frozen=True)
class Timing:
    """How long one contender's calls took."""

    median_us: float
    p99_us: float
    calls: int


def take_turns(
    contenders: Mapping[str, Callable[[T], object]], inputs: Sequence[T], seconds: float, done: Callable[[float], None]
) -> dict[str, Timing]:
    return {
        name: Timing(float(np.median(kept)) * 1e6, float(np.percentile(kept, 99)) * 1e6, len(kept))
        for name, kept in interleave(contenders, inputs, seconds, rounds=4, longest_block=0.1, done=done).items()
    }


def interleave(
    contenders: Mapping[str, Callable[[T], object]],
    inputs: Sequence[T],
    seconds: float,
    *,
    rounds: int = 8,
    calls: int = 1,
    longest_block: float = inf,
    done: Callable[[float], None] = lambda _: None,
) -> dict[str, Array]:
    """Each contender's seconds per call, over at least `seconds`, `rounds` blocks each, and `calls` in a block.

    `done` hears the seconds spent after each round.
    """
    block = min(longest_block, seconds / rounds / len(contenders))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    turns = [(call, cycle(inputs), samples[name]) for name, call in contenders.items()]
    started = perf_counter()
    while rounds > 0 or perf_counter() < started + seconds:
        for call, rotation, kept in turns:  # reversing the order would let some follow themselves, still warm
            enough = len(kept) + calls
            opened = end = perf_counter()
            while end < opened + block or len(kept) < enough:
                value = next(rotation)
                start = perf_counter()
                call(value)
                end = perf_counter()
                if end >= opened + block / 5:  # until then, the last contender's threads may still be spinning
                    kept.append(end - start)
        rounds -= 1
        done(perf_counter() - started)
    return {name: np.array(kept) for name, kept in samples.items()}
