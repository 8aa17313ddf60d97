"""Requests that finish later: futures, ordered streams of results, and the bound on how many are in flight."""

import concurrent.futures
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Protocol

from headrace.device.stream import Event
from headrace.errors import ClosedError, HeadraceError

Results = dict[str, Any]
MOST_IN_FLIGHT = 64
_WIDEST_WINDOW = 32
_LEAST_IN_FLIGHT = 4
"""However large the requests: one each uploading, computing and downloading, and one being handed over."""
_WORKERS = 4


class Pending(Protocol):
    nbytes: int
    waits: bool
    """False if stream order makes the results usable before `done`."""

    @property
    def done(self) -> Event | None:
        """None if `finish` does the work itself."""

    def finish(self) -> Results: ...


class Chore:
    """A request that occupies a thread."""

    __slots__ = ("finish", "nbytes", "waits")
    done = None

    def __init__(self, finish: Callable[[], Results], nbytes: int) -> None:
        self.finish, self.nbytes, self.waits = finish, nbytes, True


class Future(concurrent.futures.Future[Results]):
    """Also awaitable. It can be cancelled until it is done; work already on the device still runs."""

    def __init__(self, callbacks: ThreadPoolExecutor) -> None:
        super().__init__()
        self._callback_threads = callbacks

    def __await__(self) -> Generator[Any, None, Results]:
        import asyncio

        return asyncio.wrap_future(self).__await__()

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


def _settle(future: Future, finish: Callable[[], Results], then: Callable[[], None]) -> None:
    outcome: Results | BaseException
    try:
        outcome = finish()
    except BaseException as error:
        outcome = error
    then()
    if future.set_running_or_notify_cancel():
        future.set_exception(outcome) if isinstance(outcome, BaseException) else future.set_result(outcome)


class Dispatcher:
    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._count = self._bytes = 0
        self._closed = False
        self._freed = threading.Condition(threading.Lock())
        self._flights: SimpleQueue[tuple[Pending, Future | None, object] | None] = SimpleQueue()
        self._waiter: threading.Thread | None = None
        self._workers = ThreadPoolExecutor(_WORKERS, "headrace-worker")
        self._callbacks = ThreadPoolExecutor(_WORKERS, "headrace-callback")

    def _has_room(self) -> bool:
        return self._count < (MOST_IN_FLIGHT if self._bytes < self._most_bytes else _LEAST_IN_FLIGHT)

    def submit(self, start: Callable[[], Pending], owner: object) -> Future:
        """`owner` is kept alive until the request is done."""
        if not self._has_room():
            with self._freed:
                self._freed.wait_for(self._has_room)
        pending, future = start(), Future(self._callbacks)
        with self._freed:
            if self._closed:
                raise ClosedError("the session is closed")
            if pending.done is None:
                self._workers.submit(self._work, pending, future, owner)
            else:
                if self._waiter is None:
                    self._waiter = threading.Thread(target=self._wait, name="headrace-waiter", daemon=True)
                    self._waiter.start()
                self._flights.put((pending, future if pending.waits else None, owner))
            self._count += 1
            self._bytes += pending.nbytes
        if not pending.waits:
            future.set_result(pending.finish())
        return future

    def _free(self, pending: Pending) -> None:
        with self._freed:
            self._count -= 1
            self._bytes -= pending.nbytes
            self._freed.notify_all()

    def _work(self, pending: Pending, future: Future, owner: object) -> None:
        _settle(future, dict if future.cancelled() else pending.finish, lambda: self._free(pending))

    def _wait(self) -> None:
        while self._wait_for_next():
            pass

    def _wait_for_next(self) -> bool:
        if (entry := self._flights.get()) is None:
            return False
        pending, future, _ = entry
        if future is not None:
            _settle(future, pending.finish, lambda: self._free(pending))
        elif pending.done is not None:
            with suppress(HeadraceError):  # whoever uses its tensors meets it
                pending.done.synchronize()
            self._free(pending)
        return True

    def map(self, start: Callable[[Any], Pending], feeds: Iterable[Any]) -> Iterator[Results]:
        """An error comes in its request's turn, after the results before it."""
        window: deque[tuple[Callable[[], bool], Callable[[], Results], int]] = deque()
        nbytes, failure, source = 0, None, iter(feeds)
        while True:
            try:
                pending = start(next(source))
                if (done := pending.done) is None:
                    future = self.submit(lambda: pending, None)  # noqa: B023
                    window.append((future.done, future.result, pending.nbytes))
                else:
                    window.append((done.done, pending.finish, pending.nbytes))
            except StopIteration:
                break
            except Exception as error:
                failure = error
                break
            nbytes += pending.nbytes
            del pending
            while window and (
                len(window) >= (_WIDEST_WINDOW if nbytes < self._most_bytes else _LEAST_IN_FLIGHT) or window[0][0]()
            ):
                nbytes -= window[0][2]
                yield window.popleft()[1]()
        while window:
            yield window.popleft()[1]()
        if failure is not None:
            raise failure

    def close(self) -> None:
        """Requests in flight finish first."""
        with self._freed:
            self._closed = True
            self._flights.put(None)
        self._workers.shutdown()
        if self._waiter is not None:
            self._waiter.join()
        self._callbacks.shutdown(wait=False)
