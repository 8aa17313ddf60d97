"""Who is watching, and putting a tap on every device for as long as anyone is."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Protocol, cast
from weakref import WeakSet

from headrace.check.observer import Ledger, Observer, Work
from headrace.check.spans import Span
from headrace.check.tap import Tap

if TYPE_CHECKING:
    from headrace.drivers.protocol import Driver, Handle


class Watchable(Protocol):
    """A device, as far as putting a tap on its driver needs."""

    driver: Driver
    ledger: Ledger


class _Thread(threading.local):
    """Whether this thread is queueing work that has been declared already."""

    is_queueing = False


class Watch:
    """The layers above test `observers` before they declare anything, which is all that being off costs."""

    def __init__(self) -> None:
        self.observers: tuple[Observer, ...] = ()
        """The newest first, so that a race belongs to the innermost check."""
        self.lock = threading.RLock()
        """For the observers' state too. A finalizer that waits for a stream may enter it again."""
        self._devices: WeakSet[Watchable] = WeakSet()
        self._thread = _Thread()

    def open(self, device: Watchable) -> None:
        with self.lock:
            self._devices.add(device)
            if self.observers:
                self._tap(device)

    def add(self, observer: Observer) -> None:
        with self.lock:
            for device in () if self.observers else self._devices:
                self._tap(device)
            self.observers = (observer, *self.observers)

    def remove(self, observer: Observer) -> None:
        with self.lock:
            self.observers = tuple(other for other in self.observers if other is not observer)
            for device in () if self.observers else self._devices:
                device.driver = device.ledger.driver

    def _tap(self, device: Watchable) -> None:
        device.driver = cast("Driver", Tap(device.ledger, self))

    def is_pinned(self, address: int) -> bool:
        with self.lock:
            blocks = [block for device in self._devices for block in list(device.ledger.pinned.items())]
        return any(0 <= address - start < size for start, size in blocks)

    @contextmanager
    def on_stream(self, ledger: Ledger, stream: int, work: Work) -> Iterator[None]:
        """The driver calls inside an engine's declared run are part of that run."""
        if self._thread.is_queueing:
            yield
            return
        try:
            self._thread.is_queueing = True
            with ExitStack() as stack:
                for observer in self.observers:
                    stack.enter_context(observer.on_stream(ledger, stream, work))
                yield
        finally:
            self._thread.is_queueing = False

    @contextmanager
    def on_host(self, work: Work) -> Iterator[None]:
        with ExitStack() as stack:
            for observer in self.observers:
                stack.enter_context(observer.on_host(work))
            yield

    def touch(self, work: Work) -> None:
        """The host's access from now on, as when memory is handed to the caller."""
        with self.on_host(work):
            pass

    def renew(self, span: Span, ready: Handle | None = None) -> None:
        for observer in self.observers:
            observer.renewed(span, ready)


watch = Watch()
os.register_at_fork(after_in_child=lambda: setattr(watch, "lock", threading.RLock()))
