"""One request on a state, and its future."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures._base import FINISHED, PENDING, RUNNING
from time import perf_counter
from types import MappingProxyType
from typing import Any

from headrace.runtime.pending import Results
from headrace.runtime.request import Want
from headrace.serving.futures import Future, LazyCondition
from headrace.serving.state.state import State
from headrace.serving.state.store import Held

NOTHING: Mapping[str, Any] = MappingProxyType({})


class StepFuture(Future):
    """It can be cancelled only until its step starts, so that a cancelled step never advances its state."""

    _state, _result, _exception = PENDING, None, None

    def __init__(self, callbacks: ThreadPoolExecutor, hurry: Callable[[], None]) -> None:
        """`hurry` says that someone is waiting, and so will submit no more steps for now."""
        self._condition = LazyCondition()
        self._waiters, self._done_callbacks = [], []
        self._callback_threads, self._hurry = callbacks, hurry

    def result(self, timeout: float | None = None) -> Results:
        if self._state == FINISHED and self._exception is None:
            return self._result  # type: ignore[return-value]
        if self._state == PENDING:
            self._hurry()
        return super().result(timeout)


class Step:
    """A checked feed. The values are those of the carry's fed inputs, and `extra` has any others by name."""

    __slots__ = ("extra", "future", "held", "key", "nbytes", "started", "state", "values", "want")
    future: StepFuture
    held: Held
    """What it starts from, once its turn has come."""

    def __init__(
        self, state: State, want: Want, key: Hashable, values: list[Any], extra: Mapping[str, Any], nbytes: int
    ) -> None:
        """`key` stands for the values' shapes. It is None unless they are all arrays."""
        self.state, self.want, self.key, self.values, self.extra, self.nbytes = state, want, key, values, extra, nbytes
        self.started = perf_counter()


# The next two do as the methods of `concurrent.futures.Future` would, in a third of the time.


def begin(steps: Sequence[Step]) -> list[Step]:
    """Mark the futures as running, and return the steps that were cancelled."""
    cancelled = []
    for step in steps:
        with (future := step.future)._condition:
            if future._state == PENDING:
                future._state = RUNNING
            else:
                cancelled.append(step)
    return cancelled


def succeed(futures: Sequence[StepFuture], each: Sequence[Results]) -> None:
    for future, results in zip(futures, each, strict=True):
        with (condition := future._condition):
            is_watched = future._waiters or future._done_callbacks or condition.real
            if not is_watched:
                future._result, future._state = results, FINISHED  # type: ignore[assignment]
        if is_watched:
            future.set_result(results)
