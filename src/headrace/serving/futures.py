"""Requests that finish later."""

import _thread
import concurrent.futures
import threading
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures._base import PENDING
from typing import Any

from headrace.runtime.pending import Results

MOST_IN_FLIGHT = 64


class LazyCondition(_thread.RLock):  # type: ignore[misc]
    """A bare lock until someone waits, which for most futures nobody does. A real one costs several microseconds."""

    _real: threading.Condition | None = None

    def wait(self, timeout: float | None = None) -> bool:
        self._real = self._real or threading.Condition(self)
        return self._real.wait(timeout)

    def notify_all(self) -> None:
        if self._real is not None:
            self._real.notify_all()


class Future(concurrent.futures.Future[Results]):
    """Also awaitable. It can be cancelled until it is done; work already on the device still runs."""

    def __init__(self, callbacks: ThreadPoolExecutor) -> None:
        """Sets what the base's would, with a cheaper condition."""
        self._condition: Any = LazyCondition()
        self._state = PENDING
        self._result = self._exception = None
        self._waiters = []
        self._done_callbacks: list[object] = []
        self._callback_threads = callbacks

    def __await__(self) -> Generator[Any, None, Results]:
        from headrace.serving.awaiting import result_of  # asyncio is slow to import

        return result_of(self)

    def settle(self, outcome: Results | BaseException) -> None:
        if self.set_running_or_notify_cancel():
            self.set_exception(outcome) if isinstance(outcome, BaseException) else self.set_result(outcome)

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        """Callbacks run off the thread that completes futures, so they may submit or wait."""
        if self.done():
            return super().add_done_callback(fn)
        fresh: concurrent.futures.Future[None] = concurrent.futures.Future()
        relay = vars(self).setdefault("_relay", fresh)
        relay.add_done_callback(lambda _: fn(self))
        if relay is fresh:
            super().add_done_callback(lambda _: self._call_back(fresh))

    def _call_back(self, relay: concurrent.futures.Future[None]) -> None:
        try:
            self._callback_threads.submit(relay.set_result, None)
        except RuntimeError:  # the interpreter is exiting
            relay.set_result(None)
