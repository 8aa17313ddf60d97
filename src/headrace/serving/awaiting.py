"""Awaiting a future in asyncio. Futures that end together wake their loop once."""

import asyncio
import concurrent.futures
from collections import deque
from collections.abc import Generator
from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")


class _Inbox:
    """The futures that one event loop has yet to hear of."""

    def __init__(self) -> None:
        self._alarms: deque[asyncio.Future[None]] = deque()
        self._is_due = False

    def post(self, alarm: asyncio.Future[None]) -> None:
        """From any thread."""
        self._alarms.append(alarm)
        if not self._is_due:
            self._is_due = True
            with suppress(RuntimeError):  # the loop has closed
                alarm.get_loop().call_soon_threadsafe(self._ring)

    def _ring(self) -> None:
        self._is_due = False
        while self._alarms:
            if not (alarm := self._alarms.popleft()).done():
                alarm.set_result(None)


_inboxes: WeakValueDictionary[asyncio.AbstractEventLoop, _Inbox] = WeakValueDictionary()
"""An inbox lives as long as a future that posts to it. Its alarms refer to the loop, so a weak key would never die."""


def result_of(future: concurrent.futures.Future[T]) -> Generator[Any, None, T]:
    """Cancelling the task cancels the future, and the other way round."""
    if not future.done():
        loop = asyncio.get_running_loop()
        alarm, inbox = loop.create_future(), _inboxes.get(loop) or _inboxes.setdefault(loop, _Inbox())
        # The base's method calls back on the thread that completes futures, which posting does not hold up.
        concurrent.futures.Future.add_done_callback(future, lambda _: inbox.post(alarm))
        try:
            yield from alarm
        except asyncio.CancelledError:
            future.cancel()
            raise
    if future.cancelled():
        raise asyncio.CancelledError
    return future.result()
