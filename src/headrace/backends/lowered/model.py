"""One ONNX model's share of PyTorch: its weights, and the instances that use them. Importing this imports PyTorch."""

from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir

from headrace.backends.fused.instance import FusedForward, FusedInstance
from headrace.backends.fused.launches import Launches
from headrace.backends.lowered.any_shape import AnyShape
from headrace.backends.lowered.graph import Lowered, Style, Weights
from headrace.backends.lowered.instance import LoweredInstance, Target
from headrace.backends.lowered.styles import ANY_SHAPE, CAPTURED, fused_style
from headrace.backends.ort.optimised import Optimised
from headrace.backends.protocol import Call, Instance
from headrace.backends.torch.graph import give_back_memory
from headrace.device.device import Device
from headrace.device.stream import Stream
from headrace.models.torch.tensors import CPU, torch_device, view


class LoweredModel:
    """It borrows the weights that ONNX Runtime has on the device, so that they are there once."""

    def __init__(self, optimised: Optimised, device: Device, reference: Call, uses_tf32: bool) -> None:
        self._where = where = torch_device(device)
        self._target = Target(where, uses_tf32)

        def lend(weight: ir.TensorProtocol) -> Any:
            tensor = optimised.on_device(weight)
            return view(tensor, where) if tensor is not None and tensor.device == device else None

        self._weights, self._stream = Weights(where, lend), device.stream()
        self._any_shape_on: Callable[[Stream], AnyShape] = lambda stream: AnyShape(
            self._lower(optimised.model, ANY_SHAPE), reference, stream, self._target
        )
        self.any_shape = self._any_shape_on(self._stream)

    def _lower(self, model: ir.Model, style: Mapping[str, bool]) -> Lowered:
        with self._target.on(self._stream):
            return Lowered(model, self._weights, Style(**style))

    def shared(self) -> Instance:
        return LoweredInstance(self.any_shape, self._stream, self._target)

    def shared_on(self, stream: Stream) -> Instance:
        """Another that takes any shape, for an engine that has a stream already."""
        return LoweredInstance(self._any_shape_on(stream), stream, self._target)

    def instance(self, model: ir.Model, stream: Stream) -> Instance:
        return LoweredInstance(self._lower(model, CAPTURED), stream, self._target)

    def fused_instance(self, model: ir.Model, record: Mapping[str, Any], stream: Stream) -> Instance:
        lowered, graph = self._lower(model, fused_style(self._where == CPU)), model.graph
        names, outputs = ([str(value.name) for value in values] for values in (graph.inputs, graph.outputs))
        with self._target.on(stream):
            launches = Launches(record, self._where)
        return FusedInstance(FusedForward(lowered, names, outputs, launches), stream, self._target)

    def trim(self) -> None:
        """A build's eager runs leave their working memory in PyTorch's cache."""
        if self._where != CPU:
            give_back_memory()

    def close(self) -> None:
        del self._weights, self.any_shape, self._any_shape_on
        self.trim()
