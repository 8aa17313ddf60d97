"""The Headrace session that answers for a client's, until after the client has dropped its own."""

import logging
import os
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import count

from headrace.device.base import FORKED
from headrace.errors import ClosedError, HeadraceError
from headrace.runtime.ending import end_later
from headrace.runtime.route import COUNTS, Route
from headrace.session.session import Session

MOST_SUMMARIES = 256
log = logging.getLogger("headrace")
_numbers = count()


class Accelerator:
    """Opens, holds and closes the session that answers for one client's InferenceSession."""

    def __init__(self, label: str) -> None:
        self.label, self.number = label, next(_numbers)
        self.session: Session | None = None
        self.opener: Callable[[], Session] | None = None
        """Set while the session is to be opened at the next request."""
        self._reopen: Callable[[], Session] | None = None
        self._engine_runs = 0
        self.is_dropped = False
        self.passed_on: Counter[str] = Counter()
        """The requests that were left to ONNX Runtime, by reason."""
        self._stats: dict[str, int] = {}
        self._account = ""
        self._lock = threading.RLock()
        self.async_threads: ThreadPoolExecutor | None = None
        alive[self] = None

    def after_fork(self) -> None:
        """The parent's threads are gone and may have held any lock, so the child never touches the session again."""
        was_busy = not self._lock.acquire(blocking=False)
        self._lock, self.async_threads = threading.RLock(), None
        if self.session is not None or (was_busy and self.opener is not None):
            _inherited.append(session := self.session)
            is_unused = session is not None and not was_busy and not session.router.requests
            # A server that loads its models before it forks gets a session in each worker, where the device allows.
            self.session, self.opener = None, (is_unused and self._reopen) or _refuse
            self._account = f"Left to ONNX Runtime: {FORKED}."

    def prepare(self, opener: Callable[[], Session]) -> None:
        self.step_aside("it has had no request")
        self.opener = opener
        self._list()

    def adopt(self, session: Session, reopen: Callable[[], Session]) -> None:
        self.session, self._reopen = session, reopen
        self._list()

    def decline(self, reason: str, matters: bool = True) -> None:
        """If it `matters`, the user is warned and the model's requests are counted."""
        self.step_aside(reason)
        self._list()
        if matters:
            self._stats = self._stats or dict.fromkeys(("requests", *COUNTS.values()), 0)
        log.log(logging.WARNING if matters else logging.INFO, "%s is left to ONNX Runtime: %s.", self.label, reason)

    def pass_on(self, reason: str) -> None:
        self.passed_on[reason] += 1

    def shrink(self, session: Session) -> None:
        """For a request that asks for it. Only those without a graph make the engine's arena grow."""
        router = session.router
        if (runs := router.requests - router.counts[Route.REPLAY]) != self._engine_runs:
            self._engine_runs = runs
            router.backend.trim()

    def _list(self) -> None:
        if self not in list(recent):
            recent.append(self)

    def open(self) -> Session | None:
        with self._lock:
            if self.opener is not None:
                try:
                    self.session = self.opener()
                except Exception as error:  # the client's session loaded, so it can serve whatever went wrong here
                    self.give_up(error)
                self.opener = None
            return self.session

    def give_up(self, error: Exception) -> None:
        self.decline(str(error) if isinstance(error, HeadraceError) else repr(error))

    def step_aside(self, reason: str) -> None:
        with self._lock:
            self._close()
            self._account = f"Left to ONNX Runtime: {reason.rstrip('.')}."

    def _close(self) -> None:
        with self._lock:
            self.opener = self._reopen = None
            if (session := self.session) is not None:
                self._stats, self._account = self.stats(), self.explain()
                self.session = None
                session.close()

    def close_later(self) -> None:
        self.opener, self.is_dropped = None, True
        if self.session is not None:
            end_later(self._close)

    def stats(self) -> dict[str, int]:
        stats = self._stats if (session := self.session) is None else session.stats()
        return {**stats, "passed_on": sum(list(self.passed_on.values()))} if stats else {}

    def explain(self) -> str:
        if (session := self.session) is None:
            return self._account
        lines = [f"Left to ONNX Runtime, {total:,} in all: {why}." for why, total in list(self.passed_on.items())]
        return "\n".join([str(session.explain()), *lines])


recent: deque[Accelerator] = deque(maxlen=MOST_SUMMARIES)
alive: weakref.WeakKeyDictionary[Accelerator, None] = weakref.WeakKeyDictionary()
_inherited: list[Session | None] = []
"""A forked child keeps its parent's sessions, whose finalizers would take locks and call the driver."""


def _refuse() -> Session:
    raise ClosedError(FORKED)


def _after_fork() -> None:
    for accelerator in list(alive):
        accelerator.after_fork()


os.register_at_fork(after_in_child=_after_fork)
