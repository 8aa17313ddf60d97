"""Knowing when every stream of a device, other libraries' too, has finished what it holds now.

HIP has no event for that, and CUDA's (cuCtxRecordEvent) spoils any capture that the program has open, as a device-wide
wait does. A free also waits for every stream, and spoils nothing. So a thread of ours frees a byte.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from headrace.drivers.protocol import Driver
from headrace.errors import OutOfMemoryError


class DeviceWaiter:
    """A thread that waits for one device. It starts with the first wait."""

    def __init__(self, driver: Driver, name: str, prepare_thread: Callable[[], object]) -> None:
        self._driver, self._thread = driver, ThreadPoolExecutor(1, name, prepare_thread)
        self._next: Future[None] | None = None

    def start(self) -> Future[None]:
        """A future that is done after all the work now queued."""
        wait = self._next
        if wait is None or wait.running() or wait.done():  # one that has yet to start covers this work too
            try:
                wait = self._next = self._thread.submit(self._wait_for_device)
            except RuntimeError:  # Python is exiting, and has stopped the thread
                self._wait_for_device()
                wait = Future()
                wait.set_result(None)
        return wait

    def _wait_for_device(self) -> None:
        try:
            self._driver.free(self._driver.allocate(1))
        except OutOfMemoryError:
            self._driver.free_pinned(self._driver.allocate_pinned(1))
