"""When batches go out, and what becomes of them.

Batches are launched on a thread of their own, so that one caller's Ctrl-C cannot lose another's request.
"""

from collections import deque
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic

from headrace.errors import ClosedError
from headrace.runtime.ending import BackgroundThread
from headrace.runtime.pending import Pending, Results, outcome_of
from headrace.runtime.request import Want
from headrace.serving.dispatcher import Dispatcher
from headrace.serving.futures import Future
from headrace.serving.merge.batch import Batch, Kind
from headrace.serving.merge.permit import Permit
from headrace.serving.router import Router


class Launcher:
    """The open batches of one router, and the thread that launches them."""

    def __init__(self, router: Router, dispatcher: Dispatcher, permit: Permit, longest_wait: float) -> None:
        self._router, self._dispatcher, self._permit, self._longest_wait = router, dispatcher, permit, longest_wait
        self._lock = dispatcher.lock
        self._open: dict[Hashable, Batch] = {}
        self._ready: deque[Batch] = deque()
        self.flying: set[object] = set()
        """The batches on the device, and a token for each request that went alone."""
        self.unfinished = 0
        """Requests that have joined a batch."""
        self.merged = self.launches = 0
        self.uncounted = 0
        """Requests less launches, which are what the router counts."""
        self._alarms: SimpleQueue[None] = SimpleQueue()
        self._closed = False
        self._thread = BackgroundThread(self._serve, "headrace-merger")
        self._thread.start()

    def join(self, kind: Kind, want: Want, rows: int, nbytes: int, inputs: list[bytes]) -> Future:
        dispatcher = self._dispatcher
        future = Future(dispatcher.callbacks)
        key = (kind, want, *[inputs[index] for index in kind.shared]) if kind.shared else (kind, want)
        with self._lock:
            if self._closed:
                raise ClosedError("the session is closed")
            if (batch := self._open.get(key)) is None or batch.rows + rows > kind.most:
                batch = self._begin(key, Batch(kind, want, monotonic() + self._longest_wait))
            # Ctrl-C is raised only at calls, so it finds either all of this done or none.
            self.unfinished += 1
            dispatcher.count += 1
            dispatcher.nbytes += nbytes
            batch.nbytes += nbytes
            batch.rows += rows
            batch.requests.append((future, rows, inputs))
            if batch.rows >= kind.most:
                batch.deadline = 0
                self._alarms.put(None)
        return future

    def _begin(self, key: Hashable, batch: Batch) -> Batch:
        self._alarms.put(None)
        if key in self._open:
            self._ready += (self._open[key],)
        self._open[key] = batch
        return batch

    def landed(self, flier: object) -> None:
        self.flying.discard(flier)
        if self._closed or (self._open and not self.flying):
            self._alarms.put(None)

    def _serve(self) -> None:
        while not self._closed or self.unfinished:
            with self._lock:
                now = monotonic()
                hurry = self._closed or not (self.flying or self._ready)
                for key in [key for key, batch in self._open.items() if hurry or batch.deadline <= now]:
                    self._ready.append(self._open.pop(key))
                deadline = min((batch.deadline for batch in self._open.values()), default=None)
            while self._ready:
                self._launch(self._ready.popleft())
            with suppress(Empty):
                self._alarms.get(timeout=None if deadline is None else max(0, deadline - monotonic()))

    def _launch(self, batch: Batch) -> None:
        self.flying.add(batch)
        if not batch.requests:  # Ctrl-C came between its beginning and its first request
            return self.landed(batch)
        self.uncounted += len(batch.requests) - 1
        try:
            feed = dict(zip(self._router.intake.names, batch.stack(), strict=True))
            pending = self._router.start(feed, batch.want, None, False)
        except BaseException as error:
            return self._end(batch, error)
        self._dispatcher.follow(pending, partial(self._land, batch, pending))

    def _land(self, batch: Batch, pending: Pending) -> None:
        self._end(batch, outcome_of(lambda: batch.cut(pending.finish())))

    def _end(self, batch: Batch, outcome: list[Results] | BaseException | None) -> None:
        count = len(batch.requests)
        if outcome is None or (count > 1 and (isinstance(outcome, BaseException) or self._permit.has_lapsed())):
            with self._lock:  # each runs again alone, so that only the one at fault fails
                self.uncounted -= count
                self._ready.extend(batch.singly())
            self.flying.discard(batch)
            return self._alarms.put(None)
        with self._lock:
            self.unfinished -= count
            self.merged += count * (count > 1)
            self.launches += count > 1
        self._dispatcher.free(count, batch.nbytes)
        self.landed(batch)
        requests, batch.requests = batch.requests, []
        each: Sequence[Results | BaseException] = outcome if isinstance(outcome, list) else [outcome]
        for (future, _, _), own in zip(requests, each, strict=True):
            future.settle(own)

    def close(self) -> None:
        """Every request that has joined a batch is run first."""
        with self._lock:
            self._closed = True
        self._alarms.put(None)
        self._thread.join()
