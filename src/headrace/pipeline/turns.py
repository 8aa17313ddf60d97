"""Requests take turns at each function of a pipeline, in the order they came."""

import _thread
import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import TypeVar

from headrace.pipeline.wiring import Stage

T = TypeVar("T")
Line = dict["Turn", None]
"""A pipeline's requests, oldest first."""


def number_gates(stages: Sequence[Stage]) -> dict[Stage, int]:
    """For each function stage, its function's gate. They are numbered in the order of each function's last stage."""
    calls = [stage for stage in stages if stage.is_function]
    steps = [stage.step for stage in calls]
    functions = [step for index, step in enumerate(steps) if step not in steps[index + 1 :]]
    return {stage: functions.index(stage.step) for stage in calls}


class Turn:
    """One request's place in the line. It has a gate for each function, shut until it is done with that function."""

    def __init__(self, line: Line, numbers: dict[Stage, int]) -> None:
        self._line, self._numbers = line, numbers
        self._last = {number: stage for stage, number in numbers.items()}
        self._gates = [threading.Lock() for _ in self._last]
        for gate in self._gates:
            gate.acquire()
        self._opening = map(_thread.LockType.release, self._gates)
        """Each step opens the next gate."""
        self.ending: Iterator[None] = chain(map(line.pop, [self], [None]), self._opening)
        """`list` of it leaves the line and opens the other gates in one call, which Ctrl-C cannot split."""
        self._thread: int | None = None

    def join(self) -> None:
        self._line[self] = None

    def leave(self) -> None:
        list(self.ending)

    def take(self, stage: Stage, call: Callable[[], T]) -> T:
        number = self._numbers[stage]
        self._thread = threading.get_ident()
        for earlier in self._earlier():
            with earlier._gates[number]:
                pass
        result = call()
        if self._last[number] is stage:
            next(self._opening)
        return result

    def _earlier(self) -> list["Turn"]:
        earlier = []
        for turn in list(self._line):
            if turn is self:
                break
            if turn._thread == self._thread:  # a function has called its own pipeline, and cannot wait for itself
                return []
            earlier.append(turn)
        return earlier
