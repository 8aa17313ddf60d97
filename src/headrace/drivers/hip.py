"""What is particular to AMD."""

import ctypes
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from headrace.drivers import rocm
from headrace.drivers.entry_points import HIP
from headrace.drivers.gpu import PORTABLE, RELAXED, GpuDriver, GpuGraph, Runtime
from headrace.drivers.hip_graph import copied_addresses, node_kinds
from headrace.errors import CaptureError, DeviceError

_COHERENT = 0x40000000


@dataclass(slots=True)
class Stretch:
    """A stream's work up to its next capture or its end, either of which waits for that work."""

    is_done: bool = False


@dataclass(eq=False, slots=True)
class HipEvent:
    """HIP looks at an event's stream whenever it is asked about the event.

    That spoils a capture begun since, fails after a failed one, and reads freed memory once the stream is destroyed.
    So HIP is not asked once the event's stretch is done.
    """

    native: Any
    stretch: Stretch = field(default_factory=Stretch)


class HipDriver(GpuDriver):
    """The driver of one AMD GPU."""

    kind = "hip"
    default_streams: tuple[int, ...] = (0,)
    _own_faults = (*GpuDriver._own_faults, "hipErrorStreamCaptureUnsupported", "hipErrorCapturedEvent")

    def __init__(self, index: int) -> None:
        count = rocm.count_devices()
        if index >= count:
            raise DeviceError(f"there is no hip:{index}; this machine has hip:0 to hip:{count - 1}")
        self._rocm = rocm.load()
        super().__init__(Runtime(self._rocm.bindings, "hip", index if count > 1 else None), index)
        self.dlpack_device = (10, index)
        self.description = str(self._call("DeviceGetName", 256, index))
        self._stretches: defaultdict[int, Stretch] = defaultdict(Stretch)
        self.entry_points = HIP.table(self._rocm.library, index)

    def native_error(self, function: int, status: int) -> DeviceError:
        return self._failure(HIP[function], self._rocm.bindings.hipError_t(status))

    def event_address(self, event: HipEvent) -> int:
        return 0 if event.stretch.is_done else int(event.native)

    def prepare_record(self, event: HipEvent, stream: int) -> int:
        event.stretch = self._stretches[stream]
        return super().prepare_record(event.native, stream)

    def allocate_pinned(self, size: int) -> int:
        return int(self._call("HostMalloc", size, PORTABLE | _COHERENT))

    def free_pinned(self, address: int) -> None:
        self._call("HostFree", address)

    def destroy_stream(self, stream: int) -> None:
        self._finish(stream)  # as hipStreamDestroy would
        super().destroy_stream(stream)

    def _finish(self, stream: int) -> None:
        stretch = self._stretches.pop(stream, Stretch())
        self._call("StreamSynchronize", stream)
        stretch.is_done = True

    def create_event(self, timed: bool = False) -> HipEvent:
        return HipEvent(super().create_event(timed))

    def destroy_event(self, event: HipEvent) -> None:
        super().destroy_event(event.native)

    def record(self, event: HipEvent, stream: int) -> None:
        super().record(event.native, stream)
        event.stretch = self._stretches[stream]

    def wait_event(self, stream: int, event: HipEvent) -> None:
        _unless_done(event, super().wait_event, stream, event.native)

    def query(self, event: HipEvent) -> bool:
        return _unless_done(event, super().query, event.native) is not False

    def _block_on(self, event: HipEvent) -> None:
        _unless_done(event, super()._block_on, event.native)

    def elapsed(self, start: HipEvent, end: HipEvent) -> float:
        return super().elapsed(start.native, end.native)

    def record_all(self, event: HipEvent) -> None:
        super().record_all(event.native)
        event.stretch = Stretch()

    def _allow_during_captures(self) -> None:
        self._rocm.library.hipThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(RELAXED)))

    def capture(self, record: Callable[[], object], stream: int) -> GpuGraph:
        self._finish(stream)
        try:
            return super().capture(record, stream)
        finally:
            self._stretches.pop(stream, Stretch()).is_done = True  # nothing in it was run

    def recover(self, stream: int) -> int:
        if not self._call("StreamIsCapturing", stream):
            return stream
        # The old stream is never destroyed, since an engine may hold it. An unjoined fork leaves it capturing, and so
        # swallowing work; after a query it refuses work. To end its capture again can crash.
        self._api.StreamQuery(stream)
        return self.create_stream()

    def _adopt_tables(self, graph: Any, tables: list[int], stream: int) -> None:
        # HIP captures copies from any host memory, even pageable. MIGraphX needs none, so none is adopted.
        kinds, kind = node_kinds(self._rocm, graph), self._api.GraphNodeType
        if kinds[kind.hipGraphNodeTypeHost]:
            raise CaptureError("the engine calls back to the host during a run")
        for address in copied_addresses(self._rocm, graph, kinds[kind.hipGraphNodeTypeMemcpy]):
            if self._call("PointerGetAttributes", address).type != self._api.MemoryType.hipMemoryTypeDevice:
                raise CaptureError("the engine copies through host memory during a run")


def _unless_done(event: HipEvent, call: Callable[..., object], *arguments: Any) -> object:
    try:
        return None if event.stretch.is_done else call(*arguments)
    except DeviceError:
        if event.stretch.is_done:  # another thread began a capture just then
            return None
        raise
