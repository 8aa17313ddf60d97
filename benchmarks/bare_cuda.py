"""The CUDA driver with nothing of Headrace in between, for the figures that Headrace is held against."""

import ctypes
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
from cuda.bindings import driver as cu


def ok(answer: tuple[Any, ...]) -> Any:
    """The first value that a driver call returned, or its error raised."""
    if answer[0] != cu.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"a CUDA driver call failed: {answer[0]!r}")
    return answer[1] if len(answer) > 1 else None


class Stream(ExitStack):
    """A non-blocking stream in the first GPU's primary context. Closing it frees all that was made through it."""

    def __init__(self) -> None:
        super().__init__()
        ok(cu.cuInit(0))
        ok(cu.cuCtxSetCurrent(ok(cu.cuDevicePrimaryCtxRetain(ok(cu.cuDeviceGet(0))))))
        self.handle = ok(cu.cuStreamCreate(int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))
        self.callback(cu.cuStreamDestroy, self.handle)

    def device(self, size: int) -> int:
        address = int(ok(cu.cuMemAlloc(size)))
        self.callback(cu.cuMemFree, address)
        return address

    def pinned(self, size: int) -> np.ndarray:
        address = int(ok(cu.cuMemHostAlloc(size, 0)))
        self.callback(cu.cuMemFreeHost, address)
        return np.frombuffer((ctypes.c_ubyte * size).from_address(address), np.uint8)

    def upload(self, address: int, pinned: np.ndarray) -> None:
        ok(cu.cuMemcpyHtoDAsync(address, pinned.ctypes.data, pinned.nbytes, self.handle))

    def download(self, pinned: np.ndarray, address: int) -> None:
        ok(cu.cuMemcpyDtoHAsync(pinned.ctypes.data, address, pinned.nbytes, self.handle))

    def launch(self, graph: cu.CUgraphExec) -> None:
        ok(cu.cuGraphLaunch(graph, self.handle))

    def wait(self) -> None:
        ok(cu.cuStreamSynchronize(self.handle))

    def capture(self, *steps: Callable[[], object]) -> cu.CUgraph:
        ok(cu.cuStreamBeginCapture(self.handle, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            for step in steps:
                step()
        finally:
            ended = cu.cuStreamEndCapture(self.handle)
        graph = ok(ended)
        self.callback(cu.cuGraphDestroy, graph)
        return graph

    def instantiate(self, graph: cu.CUgraph) -> cu.CUgraphExec:
        executable = ok(cu.cuGraphInstantiate(graph, 0))
        self.callback(cu.cuGraphExecDestroy, executable)
        return executable
