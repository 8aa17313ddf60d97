"""The GPU driver, written against the runtime API that CUDA and HIP have in common."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from headrace.drivers.copy_kernel import CopyKernel
from headrace.drivers.device_wait import DeviceWaiter
from headrace.drivers.protocol import Driver, Handle
from headrace.errors import CaptureError, CaptureInterruptedError, DeviceError, OutOfMemoryError

T = TypeVar("T")

# Both vendors give these the same numbers.
_OUT_OF_MEMORY, _NOT_READY, _PEER_ALREADY_ENABLED, _CAPTURE_INVALIDATED = 2, 600, 704, 901
_NON_BLOCKING, _DISABLE_TIMING, PORTABLE, RELAXED = 1, 2, 1, 2
_FATAL = {214, 700, 702, 710, *range(714, 720)}
"""A memory fault, or a kernel that trapped or timed out. Every later call fails too."""
_ON_DEVICE = (2, 3)  # plain and managed memory
_SPIN_SECONDS = 0.005


class Runtime:
    """A vendor's bindings without their prefix, each call made with one device current."""

    def __init__(self, module: Any, prefix: str, index: int | None) -> None:
        self._module, self._prefix, self._index = module, prefix, index

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._module, self._prefix + name)
        if self._index is not None and not isinstance(member, type):
            member = self._with_device_current(member)
        setattr(self, name, member)
        return member

    def _with_device_current(self, function: Callable[..., Any]) -> Callable[..., Any]:
        get_device, set_device = (getattr(self._module, self._prefix + name) for name in ("GetDevice", "SetDevice"))

        def call(*arguments: Any) -> Any:
            _, previous = get_device()
            if previous == self._index:
                return function(*arguments)
            set_device(self._index)
            try:
                return function(*arguments)
            finally:
                set_device(previous)  # the caller's framework reads this too

        return call


@dataclass
class GpuGraph:
    """An instantiated graph, and the device copies of the tables that its nodes read."""

    executable: Any = None
    tables: list[int] = field(default_factory=list)


class GpuDriver(ABC):
    """The driver protocol for one GPU. A subclass adds what is particular to its vendor."""

    kind: str
    description: str
    dlpack_device: tuple[int, int]
    default_streams: tuple[int, ...]
    is_host = False
    entry_points: bytes
    """What `EntryPoints.table` gives for this device."""
    _own_faults: tuple[str, ...] = ("not permitted", "capturing blocking stream", "capture sequence")
    """Words in the error of work that spoiled its own capture."""

    def __init__(self, api: Runtime, index: int) -> None:
        self.index = index
        self._api = api
        self._any_direction = api.MemcpyKind(4)
        self._waiter = DeviceWaiter(self, f"headrace-{self.kind}:{index}", self._allow_during_captures)
        self._device_waits: dict[int, Future[None]] = {}
        """By an event's address, what stands for it after `record_all`."""

    @abstractmethod
    def _allow_during_captures(self) -> None:
        """Or this thread would spoil the program's own captures in the global mode, which is PyTorch's default."""

    @abstractmethod
    def _adopt_tables(self, graph: Any, tables: list[int], stream: int) -> None:
        """Make the graph independent of host memory, adding the device memory that this takes to `tables`."""

    @abstractmethod
    def native_error(self, function: int, status: int) -> DeviceError:
        """For the status that native code got from the entry point with this index."""

    @cached_property
    def copy_kernel(self) -> CopyKernel | None:
        """If the vendor has it. The first use loads it, which may wait for the whole device."""
        return None

    def event_address(self, event: Handle) -> int:
        """For native code that orders a stream after the event; 0 if there is nothing left to wait for."""
        return int(event)

    def prepare_record(self, event: Handle, stream: int) -> int:
        """The address of an event that native code is about to record on the stream."""
        self._device_waits.pop(address := int(event), None)
        return address

    def _error(self, name: str, status: Any) -> DeviceError:
        return self._failure(self.kind + name, status)

    def _failure(self, function: str, status: Any) -> DeviceError:
        self._api.GetLastError()
        kind = OutOfMemoryError if int(status) == _OUT_OF_MEMORY else DeviceError
        lost = "; the GPU is lost until this process restarts" if int(status) in _FATAL else ""
        return kind(f"{function} failed on {self.kind}:{self.index} with {status.name}{lost}")

    def _call(self, name: str, *arguments: Any) -> Any:
        status, *values = getattr(self._api, name)(*arguments)
        if status:
            raise self._error(name, status)
        return values[0] if len(values) == 1 else values

    def allocate(self, size: int) -> int:
        return int(self._call("Malloc", size))

    def free(self, address: int) -> None:
        self._call("Free", address)

    def allocate_pinned(self, size: int) -> int:
        return int(self._call("HostAlloc", size, PORTABLE))

    def free_pinned(self, address: int) -> None:
        self._call("FreeHost", address)

    def owns(self, address: int) -> bool:
        attributes = self._call("PointerGetAttributes", address)
        return int(attributes.type) in _ON_DEVICE and attributes.device == self.index

    def memory(self) -> tuple[int, int]:
        free, total = self._call("MemGetInfo")
        return total - free, total

    def create_stream(self) -> int:
        return int(self._call("StreamCreateWithFlags", _NON_BLOCKING))

    def destroy_stream(self, stream: int) -> None:
        self._call("StreamDestroy", stream)

    def create_event(self, timed: bool = False) -> Handle:
        return self._call("EventCreateWithFlags", 0 if timed else _DISABLE_TIMING)

    def destroy_event(self, event: Handle) -> None:
        self._device_waits.pop(int(event), None)
        self._call("EventDestroy", event)

    def record_all(self, event: Handle) -> None:
        self._device_waits[int(event)] = self._waiter.start()

    # The five calls that requests make most skip `_call`, which would double their cost.

    def record(self, event: Handle, stream: int) -> None:
        self._device_waits.pop(int(event), None)
        if status := self._api.EventRecord(event, stream)[0]:
            raise self._error("EventRecord", status)

    def wait_event(self, stream: int, event: Handle) -> None:
        if device_wait := self._device_waits.get(int(event)):
            device_wait.result()
        elif status := self._api.StreamWaitEvent(stream, event, 0)[0]:
            raise self._error("StreamWaitEvent", status)

    def query(self, event: Handle) -> bool:
        if device_wait := self._device_waits.get(int(event)):
            return device_wait.done() and device_wait.result() is None  # which raises its failure
        status = self._api.EventQuery(event)[0]
        if status and status != _NOT_READY:
            raise self._error("EventQuery", status)
        return not status

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        if status := self._api.MemcpyAsync(target, source, size, self._any_direction, stream)[0]:
            raise self._error("MemcpyAsync", status)

    def launch(self, graph: GpuGraph, stream: int) -> None:
        if status := self._api.GraphLaunch(graph.executable, stream)[0]:
            raise self._error("GraphLaunch", status)

    def synchronize(self, event: Handle) -> None:
        if threading.current_thread() is not threading.main_thread():
            self._block_on(event)
            return
        # Python handles Ctrl-C on the main thread, and only between calls.
        rest_after = time.perf_counter() + _SPIN_SECONDS
        while not self.query(event):
            if time.perf_counter() > rest_after:
                time.sleep(5e-5)

    def _block_on(self, event: Handle) -> None:
        if device_wait := self._device_waits.get(int(event)):
            device_wait.result()
        elif status := self._api.EventSynchronize(event)[0]:
            raise self._error("EventSynchronize", status)

    def elapsed(self, start: Handle, end: Handle) -> float:
        return float(self._call("EventElapsedTime", start, end)) / 1e3

    def copy_rows(
        self, target: int, target_pitch: int, source: int, source_pitch: int, width: int, rows: int, stream: int
    ) -> None:
        if rows == 1:  # a pitch cannot exceed 2 GiB, and one row needs none
            self.copy(target, source, width, stream)
            return
        self._call(
            "Memcpy2DAsync", target, target_pitch, source, source_pitch, width, rows, self._any_direction, stream
        )

    def fill(self, target: int, pattern: bytes, count: int, stream: int) -> None:
        if len(set(pattern)) == 1:
            self._call("MemsetAsync", target, pattern[0], len(pattern) * count, stream)
            return
        for position, byte in enumerate(pattern):
            self._call("Memset2DAsync", target + position, len(pattern), byte, 1, count, stream)

    def enable_peer(self, peer: Driver) -> bool:
        if peer.kind != self.kind or not self._call("DeviceCanAccessPeer", self.index, peer.index):
            return False
        status = self._api.DeviceEnablePeerAccess(peer.index, 0)[0]
        self._api.GetLastError()
        return int(status) in (0, _PEER_ALREADY_ENABLED)

    def enqueue(self, work: Callable[[], object], stream: int) -> None:
        work()

    def execute(self, work: Callable[[], T], stream: int) -> T:
        return work()

    def capture(self, record: Callable[[], object], stream: int) -> GpuGraph:
        # Relaxed mode leaves other threads free to allocate.
        self._call("StreamBeginCapture", stream, self._api.StreamCaptureMode(RELAXED))
        failure: Exception | None = None
        try:
            record()
        except Exception as error:
            failure = error
        finally:
            status, recorded = self._api.StreamEndCapture(stream)
        if status:
            is_own_fault = any(words in str(failure) for words in self._own_faults)
            kind = CaptureInterruptedError if int(status) == _CAPTURE_INVALIDATED and not is_own_fault else CaptureError
            ended = self._error("StreamEndCapture", status)
            raise kind(f"the engine broke its capture: {failure}" if is_own_fault else str(ended)) from failure
        graph = GpuGraph()
        try:
            if failure is not None:
                raise failure
            self._adopt_tables(recorded, graph.tables, stream)
            graph.executable = self._call("GraphInstantiateWithFlags", recorded, 0)
        except BaseException:
            with suppress(DeviceError):
                self.destroy_graph(graph)
            raise
        finally:
            self._api.GraphDestroy(recorded)
        return graph

    def recover(self, stream: int) -> int:
        return stream

    def destroy_graph(self, graph: GpuGraph) -> None:
        if graph.executable is not None:
            self._call("GraphExecDestroy", graph.executable)
        for table in graph.tables:
            self.free(table)

    def free_graph_memory(self) -> None:
        self._call("DeviceGraphMemTrim", self.index)
