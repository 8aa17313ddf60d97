"""The bound on how many requests are in flight, the threads that finish them, and ordered streams of results."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from headrace.errors import BusyError, ClosedError, HeadraceError
from headrace.session.futures import MOST_IN_FLIGHT, Future, Pending, Promise, Results, outcome_of
from headrace.shapes.specs import format_bytes

WINDOW = 32
_LEAST_IN_FLIGHT = 4
"""However large the requests: one each uploading, computing and downloading, and one being handed over."""
_WORKERS = 4
Task = Callable[[], None]


class Dispatcher:
    def __init__(self, most_bytes: int, most: int = MOST_IN_FLIGHT, window: int = WINDOW, devices: int = 1) -> None:
        self._most_bytes, self._most, self._window = most_bytes * devices, most, min(window, most)
        self._least = min(most, _LEAST_IN_FLIGHT * devices)
        self.lock = threading.Lock()
        self.count = self.nbytes = 0
        """What is in flight. Whoever makes a `Promise` adds to these, holding the lock, and later calls `free`."""
        self.refused = 0
        self.callbacks = ThreadPoolExecutor(_WORKERS, "headrace-callback")
        self._closed = False
        self._freed = threading.Condition(self.lock)
        self._waiters: dict[object, tuple[SimpleQueue[Task | None], threading.Thread]] = {}
        """One for each device, so that a slow one does not hold up the futures of another."""
        self._workers = ThreadPoolExecutor(_WORKERS * devices, "headrace-worker")

    def _has_room(self) -> bool:
        return self.count < (self._most if self.nbytes < self._most_bytes else self._least)

    def admit(self, block: bool = True) -> None:
        if self._has_room():
            return
        with self._freed:
            if not (block or self._has_room()):
                self.refused += 1
                held = f"{self.count:,} requests of {format_bytes(self.nbytes)} in all are in flight"
                raise BusyError(f"submit(block=False): the queue is full, as {held}; try again later, or let it wait")
            self._freed.wait_for(self._has_room)

    def track(self, pending: Pending, owner: object, then: Task | None = None) -> Future:
        """`owner` is kept alive until the request is done. `then` is called just before its future is."""
        if type(pending) is Promise:
            return pending.future
        future, nbytes = Future(self.callbacks), pending.nbytes
        with self.lock:
            self._follow(pending, partial(self._land, pending, future if pending.waits else None, then, owner))
            self.count += 1
            self.nbytes += nbytes
        if not pending.waits:
            future.settle(pending.finish())
        return future

    def _land(self, pending: Pending, future: Future | None, then: Task | None, owner: object) -> None:
        outcome: Results | BaseException = {}
        if future is None and pending.done is not None:
            with suppress(HeadraceError):  # whoever uses its tensors meets it
                pending.done.synchronize()
        elif future is not None and (pending.done is not None or not future.cancelled()):
            outcome = outcome_of(pending.finish)
        self.free(1, pending.nbytes)
        if then is not None:
            then()
        if future is not None:
            future.settle(outcome)

    def free(self, count: int, nbytes: int) -> None:
        with self.lock:
            self.count -= count
            self.nbytes -= nbytes
            self._freed.notify_all()

    def follow(self, pending: Pending, land: Task) -> None:
        """Call `land` on a thread where it may finish the request."""
        with suppress(RuntimeError), self.lock:  # the interpreter is exiting
            return self._follow(pending, land)
        land()

    def _follow(self, pending: Pending, land: Task) -> None:
        if self._closed:
            raise ClosedError("the session is closed")
        if (done := pending.done) is None:
            self._workers.submit(land)
            return
        if done.device not in self._waiters:
            tasks: SimpleQueue[Task | None] = SimpleQueue()
            thread = threading.Thread(target=_serve, args=[tasks], name="headrace-waiter", daemon=True)
            thread.start()
            self._waiters[done.device] = tasks, thread
        self._waiters[done.device][0].put(land)

    def map(self, start: Callable[[Any], Pending], feeds: Iterable[Any]) -> Iterator[Results]:
        """An error comes in its request's turn, after the results before it."""
        window: deque[tuple[Callable[[], bool], Callable[[], Results], int]] = deque()
        nbytes, failure, source = 0, None, iter(feeds)
        while True:
            try:
                pending = start(next(source))
                if (done := pending.done) is None:
                    if type(pending) is not Promise:
                        self.admit()
                    future = self.track(pending, None)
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
                len(window) >= (self._window if nbytes < self._most_bytes else self._least) or window[0][0]()
            ):
                nbytes -= window[0][2]
                yield window.popleft()[1]()
        while window:
            yield window.popleft()[1]()
        if failure is not None:
            raise failure

    def close(self) -> None:
        """Requests in flight finish first."""
        with self.lock:
            self._closed = True
        self._workers.shutdown()
        for tasks, thread in self._waiters.values():
            tasks.put(None)
            thread.join()
        self.callbacks.shutdown(wait=False)


def _serve(tasks: SimpleQueue[Task | None]) -> None:
    while (task := tasks.get()) is not None:
        task()
        del task  # it keeps the session alive
