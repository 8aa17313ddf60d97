"""Capturing PyTorch's kernels with the driver's own graph.

PyTorch's graph object would take over its random generator for the time of a capture, so that another thread of the
program could not draw a number. A lowered model draws none, and needs only a memory pool that outlives the capture.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch

from headrace.backends.torch.graph import Pool, allocating_in, give_back_memory
from headrace.device.graph import DriverGraph
from headrace.device.stream import Stream

_pools: WeakValueDictionary[Stream, Pool] = WeakValueDictionary()


class PooledGraph(DriverGraph):
    """One capture, whose working memory is in the pool of all the graphs that were recorded on its stream."""

    def __init__(self, record: Callable[[], None], stream: Stream, where: Any) -> None:
        self._where, self._pool = where, _pools.get(stream) or Pool()
        before = self._pool.nbytes()
        try:
            with allocating_in(self._pool.handle, where):
                super().__init__(record, stream)
        except BaseException:
            self._leave_pool()
            raise
        _pools[stream] = self._pool
        self.nbytes = self._pool.nbytes() - before

    def _leave_pool(self) -> None:
        torch._C._cuda_releasePool(self._where.index, self._pool.handle)
        del self._pool

    def close(self) -> None:
        super().close()
        self._leave_pool()
        give_back_memory()
