"""PyTorch's own graph object on a GPU, without the device-wide wait and the emptied caches of `torch.cuda.graph`."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch

from headrace.device.calls import model_calls
from headrace.device.graph import GraphPool
from headrace.device.stream import Stream
from headrace.drivers.gpu import GpuGraph
from headrace.errors import CaptureError, CaptureInterruptedError
from headrace.models.torch.tensors import running_on

_spoiled: list[Any] = []
"""After a failed capture, PyTorch's pinned allocator still points to the graph object."""
_workspace_pool = cache(lambda _device: torch.cuda.graph_pool_handle())
_allocating = threading.Lock()
_recorded_on: WeakKeyDictionary[Stream, Stream] = WeakKeyDictionary()


def keep_workspaces(where: Any) -> None:
    """Have cuBLAS take its workspaces, for this thread and the current stream, from a pool that is never released.

    A graph holds their addresses, and `torch.compile(mode="reduce-overhead")` frees all workspaces when it records.
    """
    matrix, product = torch.zeros((2, 16, 16), dtype=torch.float32, device=where)
    with allocating_in(_workspace_pool(where), where):
        torch.mm(matrix, matrix, out=product)
        torch.addmm(matrix[0], matrix, matrix, out=product)  # cuBLASLt has its own


@contextmanager
def allocating_in(pool: Any, where: Any) -> Iterator[None]:
    """This thread's tensors come from the pool, which counts one more user."""
    with _allocating:
        torch._C._cuda_beginAllocateCurrentThreadToPool(where.index, pool)
        try:
            yield
        finally:
            torch._C._cuda_endAllocateToPool(where.index, pool)


def recording_stream(eager: Stream) -> Stream:
    """A graph keeps its stream's cuBLAS workspace, which the eager runs of later builds must not write to."""
    if eager not in _recorded_on:
        _recorded_on[eager] = eager.device.stream()
    return _recorded_on[eager]


@model_calls.mark
def give_back_memory() -> None:
    """Nothing narrower frees the pool of a graph that is gone, or what was cached for a stream."""
    with _allocating:  # the allocator takes the use of a pool for a capture
        torch.cuda.empty_cache()


class Pool:
    """The working memory of all the graphs recorded on one stream, which belong to one lane and never overlap.

    Any order of replays is safe, because no tensor in it outlives its run. PyTorch ends it with its last graph.
    """

    def __init__(self) -> None:
        self.handle, self.size = torch.cuda.graph_pool_handle(), 0

    def measure(self) -> None:
        segments = torch.cuda.memory_snapshot()
        self.size = sum(each["total_size"] for each in segments if tuple(each["segment_pool_id"]) == tuple(self.handle))


_pools: WeakValueDictionary[Stream, Pool] = WeakValueDictionary()


class TorchGraph:
    """One capture, in its lane's pool."""

    def __init__(self, record: Callable[[], None], stream: Stream, where: Any) -> None:
        self._where, self._stream, self._launch = where, stream, stream.device.driver.launch
        pool = _pools.pop(stream, None) or Pool()  # a failed capture may leave it unfit for another
        with running_on(where, stream):
            keep_workspaces(where)
            self._graph = _capture(record, where, pool.handle)
            self.pool: GraphPool | None = pool
            _pools[stream] = pool
            pool.measure()
            # `replay` would need the stream made current. All that it adds serves random numbers, and we hold none.
            self.handle = GpuGraph(self._graph.raw_cuda_graph_exec())

    def launch(self, stream: Stream) -> None:
        self._launch(self.handle, stream.handle)

    def close(self) -> None:
        with running_on(self._where, self._stream):
            self._graph.reset()
            self.pool = None
            self._graph = None  # on ROCm its destructor waits for the device, so it must not be left for later
            give_back_memory()


def _capture(record: Callable[[], None], where: Any, pool: Any) -> Any:
    graph = torch.cuda.CUDAGraph()
    _begin(graph, pool, where)
    failure: BaseException | None = None
    try:
        record()
    except BaseException as error:
        failure = error
    try:
        graph.capture_end()
    except RuntimeError as error:
        _repair(graph, pool, where)
        is_own_fault = "not permitted when stream is capturing" in str(failure)
        is_spoiled = "previous error during capture" in str(error) and not is_own_fault
        kind = CaptureInterruptedError if is_spoiled else CaptureError
        raise kind("PyTorch could not capture it: " + str(failure or error).partition("\n")[0]) from failure or error
    if failure is not None:
        del graph
        raise CaptureError("PyTorch could not capture it: " + str(failure).partition("\n")[0]) from failure
    return graph


def _begin(graph: Any, pool: Any, where: Any) -> None:
    # All graphs share two tensors of the generator. The first makes them, and each capture writes to them. The
    # program's own graphs may be made in inference mode or out of it, and this order suits both.
    graph.register_generator_state(torch.cuda.default_generators[where.index])
    with torch.inference_mode():
        graph.capture_begin(pool=pool, capture_error_mode="relaxed")  # which leaves other threads free to allocate


def _repair(graph: Any, pool: Any, where: Any) -> None:
    """A failed `capture_end` leaves the allocator recording and the generator refusing to draw."""
    _abandon(graph, pool, where)
    # Only a capture that ends well frees the generator, and whatever spoiled the last may spoil this one too.
    for _ in range(8):
        blank, pool, scratch = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle(), torch.empty(1, device=where)
        _begin(blank, pool, where)
        with suppress(RuntimeError):
            scratch.zero_()  # an empty graph draws a warning
        try:
            blank.capture_end()
            return
        except RuntimeError:
            _abandon(blank, pool, where)


def _abandon(graph: Any, pool: Any, where: Any) -> None:
    _spoiled.append(graph)
    graph.reset()
    with suppress(RuntimeError):  # later releases of PyTorch have done this themselves
        torch._C._cuda_endAllocateToPool(where.index, pool)
        torch._C._cuda_releasePool(where.index, pool)
