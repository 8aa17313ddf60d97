"""Reading what a captured HIP graph holds."""

import ctypes
import re
from collections import Counter
from typing import Any

from headrace.drivers.memory_file import memory_file
from headrace.drivers.rocm import Rocm
from headrace.errors import CaptureError

_VERBOSE = 1
_COPY = re.compile(rb"\{srcPtr \| dstPtr\} \| \{[^}]*\} \| \{([^}]*)\}")
_ADDRESS = re.compile(rb"0x[0-9a-f]+")


def node_kinds(rocm: Rocm, graph: Any) -> Counter[int]:
    handle, count = ctypes.c_void_p(int(graph)), ctypes.c_size_t()
    status = rocm.library.hipGraphGetNodes(handle, None, ctypes.byref(count))
    nodes = (ctypes.c_void_p * count.value)()
    if status or (count and rocm.library.hipGraphGetNodes(handle, nodes, ctypes.byref(count))):
        raise CaptureError(f"HIP {rocm.version} does not list the nodes of a graph")
    return Counter(rocm.bindings.hipGraphNodeGetType(node)[1] for node in nodes)


def copied_addresses(rocm: Rocm, graph: Any, copies: int) -> set[int]:
    """Both ends of each. hipGraphMemcpyNodeGetParams gives zeros for a flat copy, but the graph's drawing has them."""
    if not copies:
        return set()
    with open(memory_file("graph"), "rb") as drawing:  # HIP needs a path, and the disk may be read-only
        rocm.bindings.hipGraphDebugDotPrint(graph, f"/proc/self/fd/{drawing.fileno()}", _VERBOSE)
        ends = [_ADDRESS.findall(fields) for fields in _COPY.findall(drawing.read())]
    if [len(pair) for pair in ends] != [2] * copies:
        raise CaptureError(f"HIP {rocm.version} does not show whether the engine's copies stay on the device")
    return {int(address, 16) for pair in ends for address in pair}
