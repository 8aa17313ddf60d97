"""A batch that gives up the GIL once. Beside a thread that is busy in Python, each further time would cost 5 ms."""

from typing import Any

import numpy as np

from headrace.device import staging
from headrace.device.batch import Batch
from headrace.device.graph import Graph
from headrace.device.memory import Memory
from headrace.device.pool import Pool, Traffic
from headrace.device.stream import Event, Stream, no_capture
from headrace.drivers.gpu import GpuDriver
from headrace.drivers.protocol import Handle
from headrace.shapes.specs import Array

_COPY, _COPY_ROWS, _FILL, _FILL_ROWS, _LAUNCH, _ORDER, _RECORD = range(7)  # as in _batch.c
_GATHER, _COPY_TABLE = 10, 11
_BYTES_PER_BLOCK, _MOST_BLOCKS = 32 << 10, 64
SPIN_NANOSECONDS = 5_000_000
"""Ctrl-C gets through only after this. The ordinary wait takes over from there."""


class NativeBatch(Batch):
    """Work that is only listed here. `submit` hands the list to _batch.c, which gathers and calls the driver."""

    __slots__ = ("_driver", "_events", "_steps", "_traffic", "_unmet")

    def __init__(self, stream: Stream, driver: GpuDriver) -> None:
        self.stream, self._driver = stream, driver
        self._steps: list[tuple[Any, ...]] = []
        self._events: list[Event] = []
        """Kept, or their handles would be recorded again for other work."""
        self._unmet: list[int] = []
        self._traffic: Traffic | None = None

    def wait(self, event: Event | None) -> None:
        if event is None or event.finished or event.stream is self.stream:
            return
        if event.device.driver.kind != self._driver.kind:
            Batch.wait(self, event)
        elif address := self._driver.event_address(event.handle):
            self._events.append(event)
            self._unmet.append(address)

    def is_behind(self) -> bool:
        return bool(self._unmet)

    def gather(self, pinned: int, arrays: list[Any], table: bytes, threads: int, target: int, traffic: Traffic) -> None:
        self._steps.append((_GATHER, pinned, target, threads, arrays, table))
        self._traffic = traffic

    def copy(self, target: int, source: int, size: int) -> None:
        self._steps.append((_COPY, target, source, size))

    def copy_rows(self, target: int, target_pitch: int, source: int, source_pitch: int, width: int, rows: int) -> None:
        self._steps.append((_COPY_ROWS, target, target_pitch, source, source_pitch, width, rows))

    def copy_table(self, table: Array, pinned: Pool) -> list[Memory]:
        if len(table) < 3 or (kernel := self._driver.copy_kernel) is None:
            return super().copy_table(table, pinned)
        block = pinned.take(len(table) * 48)  # the host writes it now, so no earlier work may still read it
        block.uses[self.stream] = None
        np.ndarray((len(table), 6), np.int64, block.block.view)[...] = table[:, :6]
        blocks = min(_MOST_BLOCKS, 1 + int((table[:, 4] * table[:, 5]).max()) // _BYTES_PER_BLOCK)
        self._steps.append((_COPY_TABLE, *kernel, block.address, len(table), blocks))
        return [block]

    def fill(self, target: int, pattern: bytes, count: int) -> None:
        if len(set(pattern)) == 1:
            self._steps.append((_FILL, target, pattern[0], len(pattern) * count))
        else:
            self._steps += [(_FILL_ROWS, target + at, len(pattern), byte, count) for at, byte in enumerate(pattern)]

    def record(self, event: Handle) -> None:
        self._steps.append((_RECORD, self._driver.prepare_record(event, self.stream.handle)))

    def launch(self, graph: Graph) -> None:
        self._steps.append((_LAUNCH, int(graph.handle.executable)))

    def submit(self, blocks: bool = False) -> Event:
        stream, driver, unmet = self.stream, self._driver, self._unmet
        done = Event(stream.device, stream, record=False)
        address = driver.prepare_record(done.handle, stream.handle)
        status, function, uploads, is_done = staging.submit(
            driver.entry_points, stream.handle, unmet, self._steps, address, blocks * SPIN_NANOSECONDS
        )
        if self._traffic is not None:
            self._traffic.uploads += uploads
        if status:
            error = driver.native_error(function, status)
            if function != _ORDER or driver.event_address(self._events[-len(unmet)].handle):
                raise error
            del unmet[0]  # another thread began a capture on that event's stream just then, so its work is done
            return self.submit(blocks)
        done.finished = done.succeeded = is_done
        return done


def load_copy_kernel(stream: Stream) -> None:
    """Ahead of any request, and away from any capture."""
    if isinstance(driver := stream.device.ledger.driver, GpuDriver):
        with no_capture:
            driver.copy_kernel  # noqa: B018


def open_batch(stream: Stream) -> Batch:
    """A native one, unless the driver is no GPU's or something stands in front of it to see each call."""
    driver = stream.device.driver
    return NativeBatch(stream, driver) if staging.IS_NATIVE and isinstance(driver, GpuDriver) else Batch(stream)
