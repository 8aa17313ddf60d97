"""PyTorch's floor: a module's kernels between one pinned upload and one pinned download, as one CUDA graph."""

from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
import torch
from cuda.bindings import driver as cu

from benchmarks.bare_cuda import Stream
from benchmarks.floor import BareGraph
from benchmarks.workloads import Feed


class TorchFloor(BareGraph):
    def __init__(self, stream: Stream, module: torch.nn.Module, example: Feed, results: Sequence[np.ndarray]) -> None:
        super().__init__(stream, example, results)
        block, on_stream = self._inputs, torch.cuda.ExternalStream(int(stream.handle))
        inputs = [_tensor(block.device + offset, view) for view, offset in zip(block.views, block.offsets, strict=True)]
        self._fill(example)
        torch.cuda.synchronize()
        stream.upload(block.device, block.pinned)
        with torch.cuda.stream(on_stream):
            for _ in range(3):
                module(*inputs)
        self._module, self._recorded = module, torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._recorded, stream=on_stream):
            stream.upload(block.device, block.pinned)
            output = module(*inputs).contiguous()
            stream.download(self._outputs.pinned[: output.nbytes], output.data_ptr())
        self._graph = cu.CUgraphExec(self._recorded.raw_cuda_graph_exec())  # `replay` would add host work


def _tensor(address: int, like: np.ndarray) -> torch.Tensor:
    interface = {"data": (address, False), "shape": like.shape, "typestr": like.dtype.str, "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
