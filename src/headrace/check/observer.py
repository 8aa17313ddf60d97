"""What the checker and the timeline are told."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from headrace.check.spans import Span

if TYPE_CHECKING:
    from headrace.drivers.protocol import Driver, Handle


@dataclass(eq=False)
class Ledger:
    """What a device notes even while nothing watches, so that watching can begin at any moment."""

    driver: Driver
    """The driver itself. Calls on it are not seen."""
    name: str
    may_be_capturing: Callable[[], bool]
    """Of the calling thread. An engine can capture without the driver."""
    streams: dict[int, int] = field(default_factory=dict)
    """Our streams' numbers, by handle."""
    blocks: dict[int, int] = field(default_factory=dict)
    pinned: dict[int, int] = field(default_factory=dict)
    """Both are sizes by address."""

    def add_stream(self, stream: int) -> int:
        self.streams.setdefault(stream, len(self.streams) + 1)
        return stream

    def stream_name(self, stream: int) -> str:
        return f"stream {self.streams[stream]}" if stream in self.streams else f"foreign stream {stream:#x}"


@dataclass(slots=True)
class Work:
    """A piece of work, with the memory that it reads and writes."""

    name: str
    reads: Sequence[Span] = ()
    writes: Sequence[Span] = ()
    nbytes: int = 0
    """Moved by a copy or a fill."""
    made: Sequence[Span] = ()
    """Outputs that an engine allocated and wrote. They are known only after its call."""


class Observer:
    """Something that is told of all work, events and waits."""

    def on_stream(self, ledger: Ledger, stream: int, work: Work) -> AbstractContextManager[None]:
        """Surrounds the call that queues the work."""
        raise NotImplementedError

    def on_host(self, work: Work) -> AbstractContextManager[None]:
        raise NotImplementedError

    def created(self, ledger: Ledger, stream: int) -> None:
        """A new stream, which therefore has no earlier work."""

    def replaced(self, ledger: Ledger, stream: int, successor: int) -> None:
        """The stream's order goes on under another handle."""

    def recorded(self, ledger: Ledger, stream: int | None, event: Handle) -> None:
        """None stands for every stream of the device."""

    def stream_waited(self, ledger: Ledger, stream: int, event: Handle) -> None: ...

    def host_saw(self, event: Handle, waited: bool) -> None: ...

    def renewed(self, span: Span, ready: Handle | None = None) -> None:
        """An allocator or another library answers for all earlier uses of these bytes, as of the event if given."""
