"""Bringing a session to its steady state before it is timed."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import TypeVar

import headrace as hr
from headrace.tune.timing import interleave

T = TypeVar("T")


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
