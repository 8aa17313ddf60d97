"""One ONNX model's share of PyTorch: its weights, and the instances that use them. Importing this imports PyTorch."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import onnx_ir as ir

from headrace.backends.fused.instance import FusedForward, FusedInstance
from headrace.backends.fused.launches import Launches
from headrace.backends.lowered.any_shape import AnyShape
from headrace.backends.lowered.graph import Lowered, Weights
from headrace.backends.lowered.instance import LoweredInstance, Target
from headrace.backends.lowered.style import ANY_SHAPE, CAPTURED, Style, fused_style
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

        self.weights, self._stream = Weights(where, lend), device.stream()
        self._model, self._reference = optimised.model, reference

    @cached_property
    def any_shape(self) -> AnyShape:
        """Made only if it is used, since it would keep the merged weights of kernels that lost their contest."""
        return self._any_shape_on(self._stream)

    def _any_shape_on(self, stream: Stream) -> AnyShape:
        return AnyShape(self._lower(self._model, ANY_SHAPE), self._reference, stream, self._target)

    def explain(self) -> str | None:
        if "any_shape" not in vars(self):
            return None
        if (fault := self.any_shape.fault) is not None:
            return f"ONNX Runtime runs the requests with no graph, since {fault}."
        failure = self.any_shape.failure
        return failure and f"ONNX Runtime has run a request with no graph, after this: {failure}"

    def _lower(self, model: ir.Model, style: Style) -> Lowered:
        with self._target.on(self._stream):
            return Lowered(model, self.weights, style)

    def shared(self) -> Instance:
        return LoweredInstance(self.any_shape, self._stream, self._target)

    def shared_on(self, stream: Stream) -> Instance:
        """Another that takes any shape, for an engine that has a stream already."""
        return LoweredInstance(self._any_shape_on(stream), stream, self._target)

    def leave_to_reference(self, reason: str) -> None:
        self.any_shape = AnyShape(None, self._reference, self._stream, self._target)
        self.any_shape.fault = reason

    def instance(self, model: ir.Model, stream: Stream, is_exact: bool = False) -> Instance:
        target = self._target._replace(uses_tf32=False) if is_exact else self._target
        return LoweredInstance(self._lower(model, CAPTURED), stream, target)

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
        vars(self).pop("any_shape", None)
        del self.weights
        self.trim()
