"""The end of a session or a pipeline: by `close`, by being dropped, or at exit."""

import atexit
import gc
import logging
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, as_completed, wait
from functools import partial
from queue import SimpleQueue
from typing import Any

from headrace.check.watch import watch
from headrace.device.base import FORKED
from headrace.device.calls import Calls
from headrace.device.device import Device, copy
from headrace.device.pool import Lease, Pool
from headrace.device.scratch import Scratch
from headrace.device.stream import Event, Stream, no_capture
from headrace.device.tensor import Tensor

_CLOSED = "the session is closed"

our_calls = Calls()
"""The ways into code that may hold a lock or a request that an ending waits for. Runners add their own."""
_FUTURES = (Future, wait, as_completed)
for _way_in in (Device, Event, Lease, Pool, Scratch, Stream, Tensor, copy, *_FUTURES):
    our_calls.mark(_way_in)


class BackgroundThread(threading.Thread):
    """A thread that an ending waits for, and that therefore cannot carry one out."""

    def __init__(self, target: Callable[[], None], name: str) -> None:
        super().__init__(target=target, name=name, daemon=True)


class Ending:
    """Steps that run once, and only on a thread that holds none of our locks and that Ctrl-C does not reach."""

    def __init__(self, *steps: Callable[[], None]) -> None:
        self.reason: str | None = None
        self._steps, self._lock = list(steps), threading.RLock()
        _closer.watch(self)

    def __call__(self) -> None:
        thread = threading.current_thread()
        if self.reason == FORKED or not self._steps:
            return
        self.reason = _CLOSED
        if _collector.is_on_this_thread() or isinstance(thread, BackgroundThread):
            self.later()  # some `__del__` has called us, from anywhere at all
        elif thread is not threading.main_thread():
            self.finish()
        elif _is_inside_a_call():
            self.later()  # as from a signal handler: the call that it interrupted cannot go on until we return
        else:
            self._finish_aside()

    def later(self) -> None:
        if self._steps:
            end_later(self.finish)

    def finish(self) -> None:
        if self.reason != FORKED:
            self.reason = _CLOSED
            with self._lock:
                while self._steps:
                    self._steps[0]()
                    del self._steps[:1]

    def _finish_aside(self) -> None:
        """Ctrl-C then ends the wait, and not the ending, which would free memory under work in flight."""
        done: Future[None] = Future()

        def finish() -> None:
            try:
                self.finish()
                done.set_result(None)
            except Exception as error:
                done.set_exception(error)

        try:
            threading.Thread(target=finish, name="headrace-closer", daemon=True).start()
        except RuntimeError:  # the interpreter is exiting
            finish()
        done.result()


def _is_inside_a_call() -> bool:
    locks: list[Any] = [no_capture, watch.lock]
    return our_calls.are_on_this_thread() or any(lock._is_owned() for lock in locks)


def end_later(end: Callable[[], None]) -> None:
    """Safe in a finalizer, which can run under any lock."""
    _closer.queue.put(end)


class _Closer:
    """The thread that ends what was dropped."""

    def __init__(self) -> None:
        self.queue: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._endings: weakref.WeakKeyDictionary[Ending, None] = weakref.WeakKeyDictionary()
        self._started = threading.Lock()

    def watch(self, ending: Ending) -> None:
        self._endings[ending] = None
        if self._started.acquire(blocking=False):
            threading.Thread(target=self._serve, name="headrace-closer", daemon=True).start()

    def _serve(self) -> None:
        while True:
            try:
                self.queue.get()()
            except Exception:
                logging.getLogger("headrace").exception("A dropped session could not be closed.")

    def at_exit(self) -> None:
        for ending in reversed(list(self._endings)):  # a pipeline's requests need its sessions
            ending.finish()

    def after_fork(self) -> None:
        for ending in self._endings:
            ending.reason = FORKED
        self.queue, self._started = SimpleQueue(), threading.Lock()


class _Collector:
    """Where the garbage collector is running. Its callbacks are not Python code, which would swallow a Ctrl-C."""

    def __init__(self) -> None:
        # Each callback is passed "start" or "stop", and a fresh dict. Both names are one slot here, which has the last.
        kind: Any = type("Phase", (), {"__slots__": ["start"]})
        kind.stop = kind.start
        self._anywhere, self._here = kind(), threading.local()
        self._anywhere.start = {}
        gc.callbacks.extend([partial(setattr, self._anywhere), partial(setattr, self._here)])

    def is_on_this_thread(self) -> bool:
        return getattr(self._here, "start", None) is self._anywhere.start


_closer, _collector = _Closer(), _Collector()
# Exit hooks run last first. This registers weakref's, which removes engines' folders, so that it follows ours.
weakref.finalize(_closer, int)
atexit.register(_closer.at_exit)
os.register_at_fork(after_in_child=_closer.after_fork)
