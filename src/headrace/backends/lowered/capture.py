"""Capturing PyTorch's kernels with the driver's own graph.

PyTorch's graph object would take over its random generator for the time of a capture, so that another thread of the
program could not draw a number. A lowered model draws none, and needs only a memory pool that outlives the capture.
"""

from collections.abc import Callable
from functools import partial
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
        pool = _pools.get(stream) or Pool()
        self._leave_pool = partial(torch._C._cuda_releasePool, where.index, pool.handle)
        try:
            with allocating_in(pool.handle, where):
                super().__init__(record, stream)
        except BaseException:
            self._leave_pool()
            raise
        self.pool = _pools[stream] = pool
        pool.measure()

    def close(self) -> None:
        super().close()
        self._leave_pool()
        self.pool = None
        give_back_memory()
