"""One request's work on a stream."""

from typing import Any

from headrace.device import staging
from headrace.device.memory import Memory
from headrace.device.pool import Pool, Traffic
from headrace.device.stream import Event, Stream
from headrace.drivers.protocol import Handle
from headrace.shapes.specs import Array


class Batch:
    """Work that reaches the driver call by call. `NativeBatch` holds the same work back until `submit`.

    The caller marks memory as used before it adds the work, and keeps that memory until it has submitted.
    """

    __slots__ = ("stream",)

    def __init__(self, stream: Stream) -> None:
        self.stream = stream

    def wait(self, event: Event | None) -> None:
        """Order the work that follows after the event."""
        self.stream.wait(event)

    def is_behind(self) -> bool:
        """Whether the stream has yet to be told of a `wait`. If so, it has been given none of the work either."""
        return False

    def gather(self, pinned: int, arrays: list[Any], table: bytes, threads: int, target: int, traffic: Traffic) -> None:
        """Pack the arrays into pinned memory, and upload each finished chunk to `target`, unless that is 0."""

        def send(offset: int, size: int) -> None:
            self.copy(target + offset, pinned + offset, size)
            traffic.uploads += 1

        staging.gather(pinned, arrays, table, threads, send if target else None)

    def copy(self, target: int, source: int, size: int) -> None:
        self.stream.device.driver.copy(target, source, size, self.stream.handle)

    def copy_rows(self, target: int, target_pitch: int, source: int, source_pitch: int, width: int, rows: int) -> None:
        self.stream.device.driver.copy_rows(target, target_pitch, source, source_pitch, width, rows, self.stream.handle)

    def copy_table(self, table: Array, pinned: Pool) -> list[Memory]:
        """Copies that do not depend on each other. Each row starts with the arguments of `copy_rows`.

        Returns the memory that this uses itself.
        """
        for row in table[:, :6].tolist():
            self.copy_rows(*row) if row[5] > 1 else self.copy(row[0], row[2], row[4])
        return []

    def fill(self, target: int, pattern: bytes, count: int) -> None:
        self.stream.device.driver.fill(target, pattern, count, self.stream.handle)

    def record(self, event: Handle) -> None:
        self.stream.device.driver.record(event, self.stream.handle)

    def submit(self, blocks: bool = False) -> Event:
        """An event after the work. A caller that `blocks` on it next lets a native batch begin that wait."""
        return self.stream.record()
