"""The bound on how many requests are in flight, the threads that finish them, and ordered streams of results."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from headrace.errors import BusyError, ClosedError, HeadraceError
from headrace.runtime.ending import BackgroundThread, our_calls
from headrace.runtime.pending import Pending, Results, outcome_of
from headrace.serving.futures import MOST_IN_FLIGHT, Future
from headrace.shapes.specs import format_bytes

WINDOW = 32
_LEAST_IN_FLIGHT = 4
"""However large the requests: one each uploading, computing and downloading, and one being handed over."""
_WORKERS = 4
Task = Callable[[], None]
_END = object()


class _Workers:
    """Threads that share a queue. A Ctrl-C can wedge a `ThreadPoolExecutor`, which also ends with the main thread."""

    def __init__(self, role: str, size: int) -> None:
        self.tasks: SimpleQueue[Task | None] = SimpleQueue()
        self._threads = [BackgroundThread(self._serve, f"headrace-{role}") for _ in range(size)]
        for thread in self._threads:
            thread.start()

    def _serve(self) -> None:
        while (task := self.tasks.get()) is not None:
            try:
                task()
            except Exception:
                logging.getLogger("headrace").exception("A request's future could not be completed.")
            del task  # it keeps the session alive
        self.tasks.put(None)

    def close(self) -> None:
        self.tasks.put(None)
        for thread in self._threads:
            thread.join()


@our_calls.mark
class Dispatcher:
    """The requests that are in flight, for one session or pipeline."""

    def __init__(self, most_bytes: int, most: int = MOST_IN_FLIGHT, window: int = WINDOW, devices: int = 1) -> None:
        self._most_bytes, self._most, self._window = most_bytes * devices, most, min(window, most)
        self._least = min(most, _LEAST_IN_FLIGHT * devices)
        self.lock = threading.Lock()
        self.count = self.nbytes = 0
        """In flight. Whoever makes its own future adds to these, holding the lock, and later calls `free`."""
        self.refused = 0
        self.callbacks = ThreadPoolExecutor(_WORKERS, "headrace-callback")
        self._closed = False
        self._blocked: deque[SimpleQueue[None]] = deque()
        """Callers who wait for room. A Ctrl-C in a `Condition` can leave its lock held, or release it twice."""
        self._threads: dict[object, _Workers] = {}
        """A waiter for each device, so that a slow one holds up no other's futures; under None, the workers."""
        self._workers = _WORKERS * devices

    def widen(self, most: int) -> None:
        self._most = max(self._most, most)

    def _has_room(self) -> bool:
        return self.count < (self._most if self.nbytes < self._most_bytes else self._least)

    def admit(self, block: bool = True) -> None:
        while not self._has_room():
            with self.lock:
                if self._has_room():
                    return
                if not block:
                    self.refused += 1
                    held = f"the queue is full, as {self.count:,} requests of {format_bytes(self.nbytes)} in all"
                    raise BusyError(f"submit(block=False): {held} are in flight; try again later, or let it wait")
                self._blocked.append(gate := SimpleQueue[None]())
            gate.get()

    def track(self, pending: Pending, owner: object, then: Task | None = None) -> Future:
        """`owner` is kept alive until the request is done. `then` is called just before its future is."""
        if isinstance(future := pending.future, Future):
            return future
        future, nbytes = Future(self.callbacks), pending.nbytes
        land = partial(self._land, pending, future if pending.waits else None, then, owner)
        with self.lock:
            threads = self._threads_for(pending)
            # Ctrl-C is raised only after calls, so it finds the request either counted and queued, or neither.
            self.count += 1
            self.nbytes += nbytes
            try:
                if pending.place is not None:
                    pending.place.join()
            finally:
                if threads is not None:
                    threads.tasks.put(land)
        if threads is None:
            land()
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
        if pending.place is not None:
            pending.place.leave()
        self.free(1, pending.nbytes)
        if then is not None:
            then()
        if future is not None:
            future.settle(outcome)

    def free(self, count: int, nbytes: int) -> None:
        with self.lock:
            self.count -= count
            self.nbytes -= nbytes
            while self._blocked:
                self._blocked.popleft().put(None)

    def follow(self, pending: Pending, land: Task) -> None:
        """Call `land` on a thread where it may finish the request."""
        with self.lock:
            if (threads := self._threads_for(pending)) is not None:
                return threads.tasks.put(land)
        land()

    def _threads_for(self, pending: Pending) -> _Workers | None:
        """None if the interpreter is exiting, and so starts no threads."""
        if self._closed:
            raise ClosedError("the session is closed")
        device = None if (done := pending.done) is None else done.device
        if device not in self._threads:
            with suppress(RuntimeError):
                self._threads[device] = _Workers("worker", self._workers) if done is None else _Workers("waiter", 1)
        return self._threads.get(device)

    def map(self, start: Callable[[Any], Pending], feeds: Iterable[Any]) -> Iterator[Results]:
        """An error comes in its request's turn, after the results before it."""
        window: deque[tuple[Callable[[], bool], Callable[[], Results], int]] = deque()
        nbytes, failure, source = 0, None, iter(feeds)
        while True:
            try:
                if (feed := next(source, _END)) is _END:  # a pipeline's function may raise StopIteration too
                    break
                pending = start(feed)
                if (done := pending.done) is None:
                    if pending.future is None:
                        self.admit()
                    future = self.track(pending, None)
                    window.append((future.done, future.result, pending.nbytes))
                else:
                    window.append((done.done, pending.finish, pending.nbytes))
            except Exception as error:
                failure = error
                break
            nbytes += pending.nbytes
            del pending, feed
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
        for threads in self._threads.values():
            threads.close()
        self.callbacks.shutdown(wait=False)
