"""Clocks. Contenders take turns in short blocks, so that drift in clocks, heat or load falls on all alike."""

from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from time import perf_counter
from typing import TypeVar

import numpy as np

import headrace as hr

T = TypeVar("T")


def interleave(
    contenders: Mapping[str, Callable[[T], object]],
    inputs: Sequence[T],
    seconds: float,
    *,
    rounds: int = 8,
    calls: int = 1,
) -> dict[str, np.ndarray]:
    """Each contender's seconds per call, over about `seconds` in all, with at least `calls` calls in a block."""
    block = seconds / rounds / len(contenders)
    turns = [(name, call, cycle(inputs)) for name, call in contenders.items()]
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call, rotation in turns:
            kept, enough = samples[name], len(samples[name]) + calls
            opened = end = perf_counter()
            while end < opened + block or len(kept) < enough:
                value = next(rotation)
                start = perf_counter()
                call(value)
                end = perf_counter()
                if end > opened + block / 5:  # before that, the last contender's threads may still be spinning
                    kept.append(end - start)
        turns.reverse()
    return {name: np.array(kept) for name, kept in samples.items()}


def settle(session: hr.Session | hr.Pipeline, call: Callable[[T], object], inputs: Sequence[T]) -> None:
    """Send real traffic until it starts no more builds and adds no more lanes."""
    deadline, before = perf_counter() + 60, None
    while perf_counter() < deadline:
        interleave({"traffic": call}, inputs, 0.1, rounds=1, calls=len(inputs))
        stats = session.stats()
        now = stats["builds"], stats["lanes"]
        if now == before and not stats["building"]:
            return
        before = now
    raise TimeoutError(f"still building after a minute of steady traffic: {session.stats()}")
