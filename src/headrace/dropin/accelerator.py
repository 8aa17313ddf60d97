"""The Headrace session beside a client's, from the first request until after the client has dropped its own."""

import logging
import os
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from headrace.device.base import FORKED
from headrace.errors import ClosedError, HeadraceError, InputError
from headrace.runtime.ending import end_later
from headrace.session.session import Session

MOST_SUMMARIES = 256
log = logging.getLogger("headrace")


class Accelerator:
    """Opens, holds and closes the session that answers for one client's InferenceSession."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.session: Session | None = None
        self.opener: Callable[[], Session] | None = None
        """Set until the first request, so that a client that only binds pays for no second session."""
        self.passed_on: Counter[str] = Counter()
        """The requests that were left to ONNX Runtime while there was a session, by reason."""
        self._stats: dict[str, int] = {}
        self._account = ""
        self._lock = threading.RLock()
        self.async_threads: ThreadPoolExecutor | None = None
        _alive[self] = None

    def after_fork(self) -> None:
        """The parent's threads are gone and may have held any lock, so the child never touches the session again."""
        was_busy = not self._lock.acquire(blocking=False)
        self._lock, self.async_threads = threading.RLock(), None
        if self.session is not None or (was_busy and self.opener is not None):
            _inherited.append(self.session)
            self.session, self.opener = None, _refuse
            self._account = f"Left to ONNX Runtime: {FORKED}."

    def prepare(self, opener: Callable[[], Session]) -> None:
        self.step_aside("run() was not called with arrays")
        self.opener = opener
        self._list()

    def decline(self, reason: str, level: int = logging.INFO) -> None:
        self.step_aside(reason)
        self._list()
        log.log(level, "%s is left to ONNX Runtime: %s.", self.label, reason)

    def _list(self) -> None:
        if self not in list(_recent):
            _recent.append(self)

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
        reason = str(error) if isinstance(error, HeadraceError) else repr(error)
        self.decline(reason, logging.INFO if isinstance(error, InputError) else logging.WARNING)

    def step_aside(self, reason: str) -> None:
        with self._lock:
            self._close()
            self._account = f"Left to ONNX Runtime: {reason.rstrip('.')}."

    def _close(self) -> None:
        with self._lock:
            self.opener = None
            if (session := self.session) is not None:
                self._stats, self._account = self.stats(), self.explain()
                self.session = None
                session.close()

    def close_later(self) -> None:
        self.opener = None
        if self.session is not None:
            end_later(self._close)

    def stats(self) -> dict[str, int]:
        if (session := self.session) is None:
            return dict(self._stats)
        return {**session.stats(), "passed_on": sum(list(self.passed_on.values()))}

    def explain(self) -> str:
        if (session := self.session) is None:
            return self._account
        lines = [f"Left to ONNX Runtime, {count:,} in all: {why}." for why, count in list(self.passed_on.items())]
        return "\n".join([str(session.explain()), *lines])


_recent: deque[Accelerator] = deque(maxlen=MOST_SUMMARIES)
_alive: weakref.WeakKeyDictionary[Accelerator, None] = weakref.WeakKeyDictionary()
_inherited: list[Session | None] = []
"""A forked child keeps its parent's sessions, whose finalizers would take locks and call the driver."""


def _refuse() -> Session:
    raise ClosedError(FORKED)


def _after_fork() -> None:
    for accelerator in list(_alive):
        accelerator.after_fork()


os.register_at_fork(after_in_child=_after_fork)


def summaries() -> list[dict[str, Any]]:
    """The `model`, `stats` and `explain` of the latest drop-in sessions, alive or not, oldest first."""
    return [{"model": each.label, "stats": each.stats(), "explain": each.explain()} for each in list(_recent)]
