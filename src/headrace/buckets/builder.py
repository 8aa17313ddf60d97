"""The one thread in a process that builds, and the moments at which it may capture."""

import gc
import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from time import perf_counter
from typing import Any, NamedTuple

from headrace.device.stream import no_capture
from headrace.runtime.ending import BackgroundThread

CAPTURE = True
Steps = Generator[bool | None, None, None]
"""A job yields between its steps. After it yields CAPTURE, its next step runs while a caller is held."""

_LEAST_OFFER_SECONDS, _MOST_OFFER_SECONDS = 0.03, 1.0
"""The bounds of how long a capture waits for a caller before other jobs go on.

Its first wait is as long as the step before it took, since a model with slow steps has slow cold requests too, and a
caller can be held only between two requests. Later waits are the shortest.
"""

before_capture: list[Callable[[], None]] = []


@contextmanager
def capturing() -> Iterator[None]:
    """A collection could destroy another library's graph or session, whose device-wide wait would spoil a capture."""
    with no_capture:
        for prepare in before_capture:
            prepare()
        collects = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collects:
                gc.enable()


class Job(NamedTuple):
    """Steps, and the scheduler that may drop them."""

    owner: object
    steps: Steps


class Builder:
    """A capture makes any device-wide wait fail, so it happens only while a caller is inside Headrace."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.offer = False
        """Whether a capture is ready to start at once. A caller that sees this calls `hold`."""
        self._changed = threading.Condition()
        self._jobs: deque[Job] = deque()
        self._captures: deque[Job] = deque()
        self._parked: deque[Job] = deque()
        self._running: Job | None = None
        self._parks_until: Future[Any] | None = None
        self._held, self._offer_seconds = False, _LEAST_OFFER_SECONDS
        self._thread: threading.Thread | None = None

    def add(self, owner: object, steps: Steps) -> None:
        with self._changed:
            self._jobs.append(Job(owner, steps))
            if self._thread is None:
                self._thread = BackgroundThread(self._serve, "headrace-builder")
                self._thread.start()
            self._changed.notify_all()

    def hold(self) -> None:
        """Stay here for one capture."""
        with self._changed:
            if self.offer:
                self.offer, self._held = False, True
                self._changed.notify_all()
                self._changed.wait_for(lambda: not self._held)

    def wait_until(self, done: Callable[[], object]) -> None:
        """Stay here, for any number of captures."""
        with self._changed:
            while self._changed.wait_for(lambda: self.offer or done()) and not done():
                self.hold()

    def until(self, future: Future[Any]) -> Iterator[None]:
        """For the running job to yield from. Other jobs go on until the future is done."""
        self._parks_until = future
        yield None

    def _resume(self, job: Job) -> None:
        with self._changed:
            if job in self._parked:  # or else its owner has closed
                self._parked.remove(job)
                self._jobs.append(job)
                self._changed.notify_all()

    def forget(self, owner: object) -> None:
        """Drop the owner's jobs, after the step that is running if it is one of theirs."""
        with self._changed:
            dropped = []
            while True:
                for jobs in (self._jobs, self._captures, self._parked):
                    for job in [job for job in list(jobs) if job.owner is owner]:
                        jobs.remove(job)
                        dropped.append(job)
                if self._running is None or self._running.owner is not owner:
                    break
                self._changed.wait()
        try:
            for job in dropped:
                job.steps.close()
        finally:
            with self._changed:
                self._changed.notify_all()

    def _serve(self) -> None:
        while True:
            self._step(*self._next())

    def _next(self) -> tuple[Job, bool]:
        with self._changed:
            while True:
                if self._captures:
                    self.offer = True
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._held, self._offer_seconds if self._jobs else 0)
                    self._offer_seconds = _LEAST_OFFER_SECONDS
                if not self._held and not self._jobs:
                    self._changed.wait()
                self.offer = False
                captures = self._held and bool(self._captures)
                if self._held and not captures:  # its owner closed
                    self._held = False
                    self._changed.notify_all()
                if captures or self._jobs:
                    self._running = (self._captures if captures else self._jobs).popleft()
                    return self._running, captures

    def _step(self, job: Job, captures: bool) -> None:
        queue, started = None, perf_counter()
        try:
            with capturing() if captures else nullcontext():
                queue = self._captures if next(job.steps) is CAPTURE else self._jobs
        except StopIteration:
            pass
        except Exception:
            logging.getLogger("headrace").exception("A background job failed.")
        if queue is self._captures:
            self._offer_seconds = min(max(_LEAST_OFFER_SECONDS, perf_counter() - started), _MOST_OFFER_SECONDS)
        with self._changed:
            future, self._parks_until = self._parks_until, None
            if future is not None:
                self._parked.append(job)
                future.add_done_callback(lambda _: self._resume(job))
            elif queue is not None:
                (queue.append if queue is self._captures else queue.appendleft)(job)
            self._running, self._held = None, self._held and not captures
            self._changed.notify_all()


builder = Builder()
os.register_at_fork(after_in_child=builder.reset)
os.register_at_fork(before=no_capture.acquire, after_in_parent=no_capture.release, after_in_child=no_capture.release)
