"""The floor: ONNX Runtime's kernels between one pinned upload and one pinned download, as one CUDA graph."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np
import onnxruntime as ort
from cuda.bindings import driver as cu

from benchmarks.bare_cuda import Stream, ok
from benchmarks.ort_peers import capturable, open_session
from benchmarks.workloads import Feed

ALIGNMENT = 64


class _Block:
    """Arrays laid end to end in pinned memory, and again on the device."""

    def __init__(self, stream: Stream, like: Sequence[np.ndarray]) -> None:
        *self.offsets, size = accumulate((a.nbytes + -a.nbytes % ALIGNMENT for a in like), initial=0)
        self.pinned, self.device = stream.pinned(size), stream.device(size)
        self.views = [np.ndarray(a.shape, a.dtype, self.pinned, at) for a, at in zip(like, self.offsets, strict=True)]

    def bind(self, bind: Callable[..., None], names: Sequence[str]) -> None:
        for name, view, offset in zip(names, self.views, self.offsets, strict=True):
            bind(name, "cuda", 0, view.dtype.type, list(view.shape), self.device + offset)


class BareGraph:
    """Lives as long as `stream`. It serves one shape, because another can free what the graph points at."""

    _graph: cu.CUgraphExec

    def __init__(self, stream: Stream, example: Feed, results: Sequence[np.ndarray]) -> None:
        self._stream = stream
        self._inputs, self._outputs = _Block(stream, list(example.values())), _Block(stream, results)
        stream.callback(vars(self).clear)  # the engine must go before its stream does

    def launch(self, _: object = None) -> None:
        """What is timed: no host work, so the input stays as it was."""
        self._stream.launch(self._graph)
        self._stream.wait()

    def run(self, feed: Feed) -> list[np.ndarray]:
        """What is checked: the same graph on a new input, with the old output poisoned."""
        self._fill(feed)
        self._outputs.pinned.fill(0xFF)
        self.launch()
        return [view.copy() for view in self._outputs.views]

    def _fill(self, feed: Feed) -> None:
        for view, array in zip(self._inputs.views, feed.values(), strict=True):
            view[...] = array


class Floor(BareGraph):
    def __init__(self, stream: Stream, model: bytes | Path, example: Feed, results: Sequence[np.ndarray]) -> None:
        super().__init__(stream, example, results)
        self._session = open_session(capturable(model), "cuda:0", user_compute_stream=str(int(stream.handle)))
        self._binding = self._session.io_binding()
        self._inputs.bind(self._binding.bind_input, list(example))
        self._outputs.bind(self._binding.bind_output, [output.name for output in self._session.get_outputs()])
        options = ort.RunOptions()
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")

        upload = partial(stream.upload, self._inputs.device, self._inputs.pinned)
        compute = partial(self._session.run_with_iobinding, self._binding, options)
        download = partial(stream.download, self._outputs.pinned, self._outputs.device)
        self._fill(example)
        upload()
        for _ in range(3):  # until the engine has chosen its kernels and grown its arena
            compute()
            stream.wait()
        self._graph = self._build(upload, compute, download)
        self._stages = {"upload": upload, "compute": partial(stream.launch, self._build(compute)), "download": download}

    def repeat(self, stage: str, times: int, _: object = None) -> None:
        """Run "upload", "compute" or "download" alone, back to back, with one wait at the end."""
        for _ in range(times):
            self._stages[stage]()
        self._stream.wait()

    def _build(self, *steps: Callable[[], object]) -> cu.CUgraphExec:
        graph = self._stream.capture(*steps)
        count = cu.cuGraphGetNodes(graph)[2]
        for node in ok(cu.cuGraphGetNodes(graph, count)):
            if ok(cu.cuGraphNodeGetType(node)) == cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_MEMCPY:
                self._keep_table_on_device(node)
        return self._stream.instantiate(graph)

    def _keep_table_on_device(self, node: cu.CUgraphNode) -> None:
        """Kernels such as Concat upload a table from temporary pinned memory. Read a private copy of it instead."""
        copy = ok(cu.cuGraphMemcpyNodeGetParams(node))
        source = _host_source(copy)
        if source is None or source == self._inputs.pinned.ctypes.data:
            return
        table = self._stream.device(copy.WidthInBytes)
        ok(cu.cuMemcpyHtoDAsync(table, source, copy.WidthInBytes, self._stream.handle))
        self._stream.wait()
        copy.srcMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_DEVICE
        copy.srcDevice, copy.srcHost, copy.srcXInBytes = table, 0, 0
        ok(cu.cuGraphMemcpyNodeSetParams(node, copy))


def _host_source(copy: cu.CUDA_MEMCPY3D) -> int | None:
    host = cu.CUmemorytype.CU_MEMORYTYPE_HOST
    if copy.srcMemoryType == host:
        return int(copy.srcHost) + copy.srcXInBytes
    if copy.srcMemoryType == cu.CUmemorytype.CU_MEMORYTYPE_UNIFIED:
        address = int(copy.srcDevice) + copy.srcXInBytes
        if ok(cu.cuPointerGetAttribute(cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address)) == int(host):
            return address
    return None
