"""An asynchronous driver over ordinary memory: the device without a GPU, and the one that exposes missing waits."""

import ctypes
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from headrace.drivers.protocol import Driver
from headrace.drivers.schedule import Schedule, Step
from headrace.errors import CaptureError, DeviceError, OutOfMemoryError

T = TypeVar("T")
Work = Callable[[], object]
_ALIGNMENT = 256
_POISON = 0xFF  # NaN as a float, -1 as an integer


@dataclass
class CpuEvent:
    """An event. Recording it queues steps, and it is done once they have run."""

    steps: list[Step] = field(default_factory=list)
    timed: bool = False


class CpuDriver:
    """The driver protocol on the host, with a schedule that decides when queued work runs."""

    kind = "cpu"
    description = "CPU"
    dlpack_device = (1, 0)
    default_streams: tuple[int, ...] = ()
    is_host = True

    def __init__(self, index: int, schedule: Schedule, capacity: int | None = None) -> None:
        self.index = index
        self._schedule = schedule
        self._capacity = capacity or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._used = 0
        self._counting = threading.Lock()
        self._poisons = schedule.order != "threads"
        self._device: dict[int, NDArray[np.uint8]] = {}
        self._pinned: dict[int, NDArray[np.uint8]] = {}
        self._streams: set[int] = set()
        self._captures: dict[int, list[Work]] = {}

    def allocate(self, size: int) -> int:
        with self._counting:
            if self._used + size > self._capacity:
                raise OutOfMemoryError(f"cpu:{self.index} has no room for {size:,} bytes")
            address = self._allocate(self._device, size)
            self._used += size
        return address

    def allocate_pinned(self, size: int) -> int:
        return self._allocate(self._pinned, size)

    def free(self, address: int) -> None:
        memory = self._device.pop(address)
        with self._counting:
            self._used -= memory.size
        self._free(memory)

    def free_pinned(self, address: int) -> None:
        self._free(self._pinned.pop(address))

    def _allocate(self, blocks: dict[int, NDArray[np.uint8]], size: int) -> int:
        try:
            memory = np.empty(size + _ALIGNMENT, np.uint8)
        except MemoryError as error:
            raise OutOfMemoryError(f"the host has no room for {size:,} bytes") from error
        memory = memory[-memory.ctypes.data % _ALIGNMENT :][:size]
        if self._poisons:
            memory.fill(_POISON)
        blocks[memory.ctypes.data] = memory
        return memory.ctypes.data

    def _free(self, memory: NDArray[np.uint8]) -> None:
        if self._poisons:
            memory.fill(_POISON)
            # Work that outlives its memory should read poison, not crash the process.
            for step in self._schedule.last_steps():
                self._schedule.add(Step(step.queue, lambda: memory))

    def owns(self, address: int) -> bool:
        return any(0 <= address - start < block.size for start, block in list(self._device.items()))

    def memory(self) -> tuple[int, int]:
        return self._used, self._capacity

    def create_stream(self) -> int:
        stream = self._schedule.open_queue()
        self._streams.add(stream)
        return stream

    def destroy_stream(self, stream: int) -> None:
        self._streams.remove(stream)
        del self._schedule.queues[stream]

    def create_event(self, timed: bool = False) -> CpuEvent:
        return CpuEvent(timed=timed)

    def destroy_event(self, event: CpuEvent) -> None:
        event.steps = []

    def record(self, event: CpuEvent, stream: int) -> None:
        event.steps = [self._add(stream, is_event=not event.timed)]  # a failure travels with the next untimed one

    def record_all(self, event: CpuEvent) -> None:
        event.steps = self._schedule.last_steps()

    def wait_event(self, stream: int, event: CpuEvent) -> None:
        for step in event.steps:
            self._add(stream, after=step)

    def query(self, event: CpuEvent) -> bool:
        return all(step.finished_at is not None for step in event.steps)

    def synchronize(self, event: CpuEvent) -> None:
        for step in event.steps:
            self._schedule.finish(step)
            if step.failure is not None:
                raise step.failure

    def elapsed(self, start: CpuEvent, end: CpuEvent) -> float:
        began, ended = start.steps[0].finished_at, end.steps[0].finished_at
        if began is None or ended is None:
            raise DeviceError("elapsed() needs two events that are done")
        return ended - began

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        self.enqueue(lambda: ctypes.memmove(target, source, size), stream)

    def copy_rows(
        self, target: int, target_pitch: int, source: int, source_pitch: int, width: int, rows: int, stream: int
    ) -> None:
        def work() -> None:
            for row in range(rows):
                ctypes.memmove(target + row * target_pitch, source + row * source_pitch, width)

        self.enqueue(work, stream)

    def fill(self, target: int, pattern: bytes, count: int, stream: int) -> None:
        self.enqueue(lambda: ctypes.memmove(target, pattern * count, len(pattern) * count), stream)

    def enable_peer(self, peer: Driver) -> bool:
        return peer.kind == self.kind

    def enqueue(self, work: Work, stream: int) -> None:
        if stream in self._captures:
            self._captures[stream].append(work)
        else:
            self._add(stream, work=work)

    def execute(self, work: Callable[[], T], stream: int) -> T:
        self.synchronize(CpuEvent([self._add(stream, is_event=True)]))
        return work()

    def capture(self, record: Work, stream: int) -> list[Work]:
        graph: list[Work] = []
        self._captures[stream] = graph
        try:
            record()
        finally:
            del self._captures[stream]
        return graph

    def recover(self, stream: int) -> int:
        return stream

    def launch(self, graph: list[Work], stream: int) -> None:
        self.enqueue(lambda: [work() for work in graph], stream)

    def destroy_graph(self, graph: list[Work]) -> None:
        graph.clear()

    def free_graph_memory(self) -> None:
        """Graphs allocate nothing here."""

    def _add(self, stream: int, work: Work | None = None, after: Step | None = None, is_event: bool = False) -> Step:
        if stream not in self._streams:
            raise DeviceError(f"{stream} is not a stream of cpu:{self.index}")
        if stream in self._captures:
            raise CaptureError("a stream cannot be waited for while it is captured")
        return self._schedule.add(Step(self._schedule.queues[stream], work, after, is_event))
