"""The graph as ONNX Runtime optimised it, from which each further session is made.

The engine gives that graph out only by writing it to a path. The paths here name anonymous files in memory, so no
copy of a model reaches a disk, and none outlives the process.
"""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import LiftSubgraphInitializersToMainGraphPass

from headrace.backends.ort.releases import from_dlpack, lend_file
from headrace.device.device import copy
from headrace.device.pool import Pools
from headrace.device.tensor import Tensor
from headrace.drivers.memory_file import memory_file
from headrace.models.onnx import screen
from headrace.models.onnx.load import DTYPES
from headrace.shapes.layout import Layout
from headrace.shapes.specs import Array

_WEIGHTS = "weights"
"""What the graph calls the file of its large weights."""


class _Weight(ir.ExternalTensor):
    """A large weight. A graph only points to it, and its values are read from the file in memory."""

    data: Array

    def numpy(self) -> Array:
        return self.data.view(self.dtype.numpy()).reshape(self.shape.numpy())


@contextmanager
def saving(options: Any) -> Iterator[tuple[int, int]]:
    """Have the session that is made with these options write its graph and its weights to the two files yielded."""
    with open(memory_file("graph"), "rb") as graph, open(memory_file(_WEIGHTS), "rb") as weights:
        options.optimized_model_filepath = f"/proc/self/fd/{graph.fileno()}"
        options.add_session_config_entry("session.save_model_format", "ONNX")
        options.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", str(weights.fileno())
        )
        yield graph.fileno(), weights.fileno()


class Optimised:
    """The graph, and one copy of its weights on the host and one on the device for all the sessions made from it."""

    def __init__(self, graph_file: int, weights_file: int) -> None:
        size = os.fstat(weights_file).st_size
        self._file = np.frombuffer(mmap.mmap(weights_file, size) if size else b"", np.uint8)
        self._tensors: dict[int | None, Tensor] = {}
        self._on_device: dict[int | None, Any] = {}
        proto = onnx.load(f"/proc/self/fd/{graph_file}", "protobuf", load_external_data=False)
        if proto.graph.sparse_initializer:
            raise ValueError("it has sparse weights")
        self.model = model = ir.from_proto(proto)
        self.obstacle, self.made_on_the_cpu = screen.capture_obstacle(model), screen.made_on_the_cpu(model)
        _drop_copies(model.graph)
        if model.ir_version < 4:  # which lists every weight as an input
            model.graph.inputs[:] = [value for value in model.graph.inputs if not value.is_initializer()]
            model.ir_version = 4
        _lift_weights(model)
        for value in model.graph.initializers.values():
            if isinstance(saved := value.const_value, ir.ExternalTensor):
                value.const_value = self._weight(saved)
        # Exporters leave stale sizes on outputs. A plain run ignores them, but a bound one is refused.
        for node in model.graph:
            for value in node.outputs:
                if value.shape is not None:
                    value.shape = ir.Shape([None if isinstance(dim, int) else dim for dim in value.shape])

    def _weight(self, saved: ir.ExternalTensor) -> _Weight:
        weight = _Weight(_WEIGHTS, saved.offset, saved.nbytes, saved.dtype, shape=saved.shape, name=saved.name or "")
        weight.data = self._file[saved.offset :][: saved.nbytes]
        return weight

    def upload(self, pools: Pools) -> None:
        device = pools.device.device
        # The engine's DLPack import lacks bfloat16, so each session has its own copy of such a weight.
        weights = [w for w in _weights(self.model).values() if w.dtype in DTYPES and w.dtype != ir.DataType.BFLOAT16]
        layout = Layout([weight.shape.numpy() for weight in weights], [DTYPES[weight.dtype] for weight in weights])
        memory = pools.device.take(layout.size)
        for weight, place in zip(weights, layout.places, strict=True):
            tensor = Tensor(device, memory, place.shape, place.dtype, place.offset)
            copy(tensor, weight.numpy()).synchronize()
            self._tensors[weight.offset] = tensor
            self._on_device[weight.offset] = from_dlpack(tensor)
        device.own.pinned.trim()

    def on_device(self, weight: ir.TensorProtocol) -> Tensor | None:
        return self._tensors.get(weight.offset) if isinstance(weight, _Weight) else None

    def lend_weights(self, model: ir.Model, options: Any) -> None:
        """Give them to the session that `options` will make of `model`, which is this graph or a rewriting of it."""
        if weights := _weights(model):
            lend_file(options, _WEIGHTS, self._file, {name: (w.numpy(), int(w.dtype)) for name, w in weights.items()})
        for name, weight in weights.items():
            if weight.offset in self._on_device:
                options.add_initializer(name, self._on_device[weight.offset])


def _weights(model: ir.Model) -> dict[str, _Weight]:
    initializers = model.graph.initializers
    return {name: value.const_value for name, value in initializers.items() if isinstance(value.const_value, _Weight)}


def _lift_weights(model: ir.Model) -> None:
    """Move the branches' weights to the main graph, since the engine shares no others between sessions.

    They are renamed first, because a weight of one branch may have the name of a value in another.
    """
    for index, graph in enumerate(model.graph.subgraphs()):
        for value in list(graph.initializers.values()):
            if not value.is_graph_input():
                value.name = f"headrace.{index}.{value.name}"
    LiftSubgraphInitializersToMainGraphPass()(model)


def _drop_copies(graph: ir.Graph) -> None:
    """Each session puts in its own copies to and from the host, where it needs them."""
    for node in list(graph.all_nodes()):
        if node.op_type in screen.COPIES and node.domain == "":
            source, copied = node.inputs[0], node.outputs[0]
            assert source is not None and node.graph is not None
            if copied.is_graph_output():
                node.op_type = "Identity"
            else:
                copied.replace_all_uses_with(source)
                node.graph.remove(node, safe=True)
