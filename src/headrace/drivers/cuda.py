"""What is particular to NVIDIA. The runtime API uses the primary context, which the engines share."""

import ctypes
import logging
from collections.abc import Callable
from functools import cached_property
from typing import Any

from headrace.drivers.copy_kernel import NAME, PTX, CopyKernel
from headrace.drivers.entry_points import CUDA
from headrace.drivers.gpu import RELAXED, GpuDriver, Runtime
from headrace.errors import CaptureError, DeviceError, OutOfMemoryError

_TABLE_ALIGNMENT = 256


def count_devices() -> int:
    """The number of NVIDIA GPUs, or an error that says why there is none."""
    try:
        from cuda.bindings import runtime
    except ImportError as error:
        raise DeviceError("cuda-bindings is not installed; install Headrace with its `cuda` extra") from error
    try:
        status, count = runtime.cudaGetDeviceCount()
    except RuntimeError as error:
        raise DeviceError(f"the CUDA runtime cannot be loaded ({error}); install the `cuda` extra") from error
    if status == runtime.cudaError_t.cudaErrorInitializationError:
        raise DeviceError("CUDA cannot start, as in a process forked after its use; start workers with 'spawn'")
    if status:
        raise DeviceError(
            f"no usable NVIDIA GPU ({status.name}); CUDA 13 needs driver 580 or later, and the `cuda12` extra 525"
        )
    return int(count)


class CudaRuntime(Runtime):
    """It switches contexts and not devices, since cudaSetDevice would create a context on the caller's device."""

    def __init__(self, module: Any, index: int | None, driver: Any, context: Any) -> None:
        super().__init__(module, "cuda", index)
        self._driver, self._context = driver, context

    def _with_device_current(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            self._driver.cuCtxPushCurrent(self._context)
            try:
                return function(*arguments)
            finally:
                self._driver.cuCtxPopCurrent()

        return call


class CudaDriver(GpuDriver):
    """The driver of one NVIDIA GPU."""

    kind = "cuda"
    default_streams: tuple[int, ...] = (1, 2)

    def __init__(self, index: int) -> None:
        count = count_devices()
        if index >= count:
            raise DeviceError(f"there is no cuda:{index}; this machine has cuda:0 to cuda:{count - 1}")
        from cuda.bindings import driver, runtime

        _, device = driver.cuDeviceGet(index)
        status, self._context = driver.cuDevicePrimaryCtxRetain(device)
        if status:
            kind = OutOfMemoryError if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY else DeviceError
            raise kind(f"cuDevicePrimaryCtxRetain failed on cuda:{index} with {status.name}")
        super().__init__(CudaRuntime(runtime, index if count > 1 else None, driver, self._context), index)
        self.dlpack_device = (2, index)
        self._driver_api = driver
        self._pinned: dict[int, int] = {}
        self._call("Free", 0)  # starts the runtime in that context
        self.description = driver.cuDeviceGetName(128, device)[1].split(b"\0")[0].decode()
        self.entry_points = CUDA.table(ctypes.CDLL("libcuda.so.1"), int(self._context))

    def native_error(self, function: int, status: int) -> DeviceError:
        return self._failure(CUDA[function], self._driver_api.CUresult(status))

    def wait_for_device(self) -> None:
        """No part of the protocol: it serves a program that asks the drop-in for this very wait."""
        self._call("DeviceSynchronize")

    @cached_property
    def copy_kernel(self) -> CopyKernel | None:
        api = self._driver_api
        api.cuCtxPushCurrent(self._context)
        try:
            status, module = api.cuModuleLoadData(PTX + b"\0")
            if not status:
                status, function = api.cuModuleGetFunction(module, NAME)
        finally:
            api.cuCtxPopCurrent()
        if status:
            logging.getLogger("headrace").warning("States are copied one value at a time, after %s.", status.name)
            return None
        launch = ctypes.cast(ctypes.CDLL("libcuda.so.1").cuLaunchKernel, ctypes.c_void_p)
        return CopyKernel(launch.value or 0, int(function))

    def allocate_pinned(self, size: int) -> int:
        address = super().allocate_pinned(size)
        self._pinned[address] = size
        return address

    def free_pinned(self, address: int) -> None:
        self._pinned.pop(address, None)
        super().free_pinned(address)

    def _allow_during_captures(self) -> None:
        self._call("ThreadExchangeStreamCaptureMode", self._api.StreamCaptureMode(RELAXED))

    def _adopt_tables(self, graph: Any, tables: list[int], stream: int) -> None:
        # Some kernels upload a table from pinned memory that their engine later frees; a replay would read it again.
        api = self._api
        _, count = self._call("GraphGetNodes", graph)
        uploads = []
        for node in self._call("GraphGetNodes", graph, count)[0] if count else []:
            kind = self._call("GraphNodeGetType", node)
            if kind == api.GraphNodeType.cudaGraphNodeTypeHost:
                raise CaptureError("the engine calls back to the host during a run")
            if kind != api.GraphNodeType.cudaGraphNodeTypeMemcpy:
                continue
            copy = self._call("GraphMemcpyNodeGetParams", node)
            source, target = int(copy.srcPtr.ptr), int(copy.dstPtr.ptr)
            from_memory, to_memory = (self._call("PointerGetAttributes", end).type for end in (source, target))
            if from_memory == to_memory == api.MemoryType.cudaMemoryTypeDevice:
                continue
            is_flat = copy.extent.height <= 1 and copy.extent.depth <= 1
            from_pinned = from_memory == api.MemoryType.cudaMemoryTypeHost
            if not (is_flat and from_pinned and to_memory == api.MemoryType.cudaMemoryTypeDevice):
                raise CaptureError("the engine copies through host memory during a run")
            if any(0 <= source - start < size for start, size in list(self._pinned.items())):
                continue  # a mapped input of ours, which each replay must read afresh
            uploads.append((node, target, source, copy.extent.width))
        if not uploads:
            return
        slots = [-(-size // _TABLE_ALIGNMENT) * _TABLE_ALIGNMENT for *_, size in uploads]
        tables.append(table := self.allocate(sum(slots)))
        for (node, target, source, size), slot in zip(uploads, slots, strict=True):
            self.copy(table, source, size, stream)
            self._call("GraphMemcpyNodeSetParams1D", node, target, table, size, api.MemcpyKind.cudaMemcpyDeviceToDevice)
            table += slot
        self._call("StreamSynchronize", stream)
