"""The vendors' C functions that a request needs, for native code to call without the GIL."""

import ctypes
import struct
from typing import NamedTuple


class EntryPoints(NamedTuple):
    """One vendor's names for them, in the order that device/_batch.c expects."""

    copy: str
    copy_rows: str
    fill: str
    fill_rows: str
    launch: str
    order: str
    record: str
    query: str
    get_current: str
    set_current: str

    def table(self, library: ctypes.CDLL, current: int) -> bytes:
        """Their addresses, with the CUDA context or the HIP device that must be current for them."""
        addresses = [ctypes.cast(library[name], ctypes.c_void_p).value for name in self]
        return struct.pack(f"{len(self) + 2}Q", *addresses, self is CUDA, current)


# The runtime's streams, events and graphs are the driver API's too, and both number the default streams 1 and 2.
CUDA = EntryPoints(
    "cuMemcpyAsync",
    "cuMemcpy2DAsync_v2",
    "cuMemsetD8Async",
    "cuMemsetD2D8Async",
    "cuGraphLaunch",
    "cuStreamWaitEvent",
    "cuEventRecord",
    "cuEventQuery",
    "cuCtxGetCurrent",
    "cuCtxSetCurrent",
)
HIP = EntryPoints(
    "hipMemcpyAsync",
    "hipMemcpy2DAsync",
    "hipMemsetAsync",
    "hipMemset2DAsync",
    "hipGraphLaunch",
    "hipStreamWaitEvent",
    "hipEventRecord",
    "hipEventQuery",
    "hipGetDevice",
    "hipSetDevice",
)
