"""A request that has started. Whatever runs it, the layers above see only `Pending`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from types import MappingProxyType
from typing import Any, Protocol, TypeVar

from headrace.device.stream import Event
from headrace.runtime.route import Route

Results = dict[str, Any]
T = TypeVar("T")


class Place(Protocol):
    """A request's place in a line."""

    def join(self) -> None: ...
    def leave(self) -> None: ...


class Pending(ABC):
    """A request whose results come with `finish`."""

    done: Event | None = None
    """After its work on a device. None if `finish` does the work, or waits for it, by itself."""
    nbytes = 0
    """What it holds meanwhile."""
    waits = True
    """False if stream order makes the results usable before `done`."""
    tensors: Mapping[str, Any] = MappingProxyType({})
    """Its results on the device, which can be used at once in stream order."""
    future: Future[Results] | None = None
    """If it has one already. It is then counted as in flight too."""
    place: Place | None = None
    """If it waits for those ahead of it. It joins their line as it is queued, so that they reach a worker first."""
    route: Route | None = Route.REPLAY
    """For its latency. None where a merger decides that later."""

    @abstractmethod
    def finish(self) -> Results:
        """Call it once."""


class OnThread(Pending):
    """A request that occupies the thread that finishes it."""

    route = None

    def __init__(self, work: Callable[[], Results], nbytes: int = 0, place: Place | None = None) -> None:
        self._work, self.nbytes, self.place = work, nbytes, place

    def finish(self) -> Results:
        return self._work()


def in_flight(future: Future[Results], nbytes: int) -> Pending:
    pending = OnThread(future.result, nbytes)
    pending.future = future
    return pending


def settled(outcome: Results | BaseException) -> Pending:
    """A request that has run already."""

    def finish() -> Results:
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    return OnThread(finish)


def outcome_of(finish: Callable[[], T], caught: type[BaseException] = BaseException) -> T | BaseException:
    try:
        return finish()
    except caught as error:
        return error
