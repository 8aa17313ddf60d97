"""One request on a state. A thousand streams make a hundred thousand a second, so each is one small object."""

import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures._base import FINISHED, PENDING, RUNNING
from time import perf_counter
from types import MappingProxyType
from typing import Any

from headrace.runtime.pending import Results
from headrace.runtime.request import Want
from headrace.runtime.state.carry import Kind
from headrace.serving.futures import Future, LazyCondition
from headrace.serving.state.state import State
from headrace.serving.state.store import Home

NOTHING: Mapping[str, Any] = MappingProxyType({})
_changing = threading.Lock()
"""Stands in for the conditions of all the futures that have none."""
os.register_at_fork(after_in_child=_changing._at_fork_reinit)  # type: ignore[attr-defined]


class _OnDemand:
    """An attribute that a future needs only for waiting, cancelling or callbacks. The first use of one makes all."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, step: Any, owner: type) -> Any:
        if step is None:
            return self
        with _changing:
            if not step._is_watched:
                step._waiters, step._done_callbacks = [], []
                step._condition, step._is_watched = LazyCondition(), True
        return getattr(step, self._name)


class Step(Future):
    """A checked feed, and the future of its results.

    It can be cancelled only until it starts, so that a cancelled step never advances its state.
    """

    _state, _result, _exception, _is_watched = PENDING, None, None, False
    _condition, _waiters, _done_callbacks = _OnDemand(), _OnDemand(), _OnDemand()
    extra = NOTHING
    """The inputs that it is given besides those that every step is fed."""
    home: Home
    """What it starts from, once its turn has come."""

    def __init__(self, state: State, want: Want, kind: Kind, fed: Sequence[Any], callbacks: ThreadPoolExecutor) -> None:
        """`fed` is a list of the fed inputs' values, or a tuple of their bytes."""
        self.state, self.want, self.kind = state, want, kind
        self.fed, self._callback_threads, self.started = fed, callbacks, perf_counter()

    @property
    def values(self) -> list[Any]:
        return self.fed if isinstance(self.fed, list) else self.kind.arrays(self.fed)

    def result(self, timeout: float | None = None) -> Results:
        if self._state == FINISHED and self._exception is None:
            return self._result  # type: ignore[return-value]
        if self._state == PENDING and (state := self.state) is not None:
            state._stepper.hurry()
        return super().result(timeout)


def begin(steps: Sequence[Step]) -> list[Step]:
    """Mark them as running, and return those that were cancelled."""
    watched = []
    with _changing:
        for step in steps:
            if step._is_watched:
                watched.append(step)
            else:
                step._state = RUNNING
    return [step for step in watched if not step.set_running_or_notify_cancel()]


def succeed(steps: Sequence[Step], each: Sequence[Results]) -> None:
    watched = []
    with _changing:
        for step, results in zip(steps, each, strict=True):
            if step._is_watched:
                watched.append((step, results))
            else:
                step._result = results  # type: ignore[assignment]
                step._state = FINISHED
    for step, results in watched:
        step.set_result(results)
