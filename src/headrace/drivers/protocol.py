"""What the layers above need from a device."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

T = TypeVar("T")

Handle = Any
"""An event or a graph, meaningful only to the driver that made it."""


class Driver(Protocol):
    """One device. Addresses and streams are integers; a call that takes a stream returns before its work is done.

    There is no default stream, no host callback and no device-wide wait.
    """

    kind: str
    index: int
    description: str
    dlpack_device: tuple[int, int]
    default_streams: tuple[int, ...]
    """The numbers that DLPack gives other libraries' default streams here, the usual one first."""
    is_host: bool
    """Whether the device computes in ordinary memory, so that staging and graphs save nothing."""

    def allocate(self, size: int) -> int: ...
    def free(self, address: int) -> None: ...
    def allocate_pinned(self, size: int) -> int: ...
    def free_pinned(self, address: int) -> None: ...

    def owns(self, address: int) -> bool:
        """Whether the address, which another library may have allocated, is in this device's memory."""

    def memory(self) -> tuple[int, int]:
        """Bytes in use by anyone, and bytes in all."""

    def create_stream(self) -> int: ...

    def destroy_stream(self, stream: int) -> None:
        """Work already queued still runs."""

    def create_event(self, timed: bool = False) -> Handle:
        """A timed event need not report a failure of the work before it: the next ordinary one does."""

    def destroy_event(self, event: Handle) -> None: ...
    def record(self, event: Handle, stream: int) -> None: ...

    def record_all(self, event: Handle) -> None:
        """Record the work now queued on every stream, for memory last used on streams that we cannot name."""

    def wait_event(self, stream: int, event: Handle) -> None:
        """Order the stream's later work after the event's current record, which may be of another device."""

    def query(self, event: Handle) -> bool: ...

    def synchronize(self, event: Handle) -> None:
        """Block until the event is done. Ctrl-C gets through."""

    def elapsed(self, start: Handle, end: Handle) -> float:
        """Seconds between two timed events that are done."""

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        """Copy between any two of pinned memory, this device's memory and an enabled peer's."""

    def copy_rows(
        self, target: int, target_pitch: int, source: int, source_pitch: int, width: int, rows: int, stream: int
    ) -> None: ...

    def fill(self, target: int, pattern: bytes, count: int, stream: int) -> None: ...

    def enable_peer(self, peer: "Driver") -> bool:
        """Allow direct copies with another device; False where the hardware does not."""

    def enqueue(self, work: Callable[[], object], stream: int) -> None:
        """Put an engine's call, which works on this stream, in the stream's order."""

    def execute(self, work: Callable[[], T], stream: int) -> T:
        """As `enqueue`, for a call whose return value is needed now."""

    def capture(self, record: Callable[[], object], stream: int) -> Handle:
        """Turn what `record` queues on the stream into a graph, without running it."""

    def recover(self, stream: int) -> int:
        """After a failed capture: the stream to go on with. It is a new one where the failure ruined the old."""

    def launch(self, graph: Handle, stream: int) -> None: ...
    def destroy_graph(self, graph: Handle) -> None: ...

    def free_graph_memory(self) -> None:
        """Give back what graphs allocated for themselves. One still in use allocates again at its next launch."""
