"""A device as the objects that it makes see it. They cannot import `Device`, which imports them."""

from abc import ABC, abstractmethod
from collections import deque
from typing import Any, Self

from headrace.check.observer import Ledger
from headrace.drivers.protocol import Driver, Handle
from headrace.errors import ClosedError
from headrace.shapes.specs import Array

FORKED = "this process was forked after Headrace was used; start workers with the 'spawn' method"


class BaseDevice(ABC):
    """What streams, pools and tensors need of their `Device`, which gives the types that are `Any` here."""

    driver: Driver
    """A tap on it while anything is checked or traced, so do not keep it."""
    ledger: Ledger
    name: str
    description: str
    forked: bool
    spare_events: deque[Handle]
    spare_streams: deque[int]
    pools: set[Any]
    routes: dict["BaseDevice", str]
    own: Any
    own_stream: Any

    def usable(self) -> Self:
        if self.forked:
            raise ClosedError(FORKED)
        return self

    @abstractmethod
    def stream(self) -> Any: ...

    @abstractmethod
    def idle_stream(self) -> Any: ...

    @abstractmethod
    def upload(self, array: Any, stream: Any = None) -> Any: ...

    @abstractmethod
    def download(self, tensor: Any, stream: Any = None) -> Array: ...

    @abstractmethod
    def borrow(self, address: int, owner: object) -> Any: ...

    @abstractmethod
    def sweep(self) -> None: ...
