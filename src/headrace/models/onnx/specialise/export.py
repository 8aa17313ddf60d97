"""Turns the part of a traced graph that its outputs need into a model of its own."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from itertools import count

import numpy as np
import onnx_ir as ir

from headrace.models.onnx.specialise.sizes import Size
from headrace.models.onnx.specialise.tensors import INT64, Op, Tensor, needed
from headrace.models.onnx.specialise.trace import Trace

SIZES = "headrace.sizes"


class Export:
    """Builds the model. `slots` gives the place in the `SIZES` input of each size that the device reads."""

    def __init__(self, trace: Trace, outputs: list[Tensor], pause: Callable[[], None]) -> None:
        source = trace.model
        self.slots: dict[Size, int] = {}
        self._nodes: list[ir.Node] = []
        self._initializers: list[ir.Value] = []
        self._values: dict[Tensor, ir.Value] = {}
        self._numbers = count()
        self._node_names: set[str] = set()
        self._names = {SIZES, *(value.name for value in (*trace.inputs, *source.graph.outputs))}
        self._sizes = ir.Value(name=SIZES, type=ir.TensorType(INT64))
        for value, tensor in trace.inputs.items():
            self._values[tensor] = _declared(value, tensor)
        inputs = list(self._values.values())

        ops, self._live = needed(trace.g.ops, outputs)
        self.masks = sum(op.is_mask for op in ops)
        results = {value.name: value for value in inputs}
        copied: list[tuple[ir.Value, Tensor]] = []
        for value, tensor in zip(source.graph.outputs, outputs, strict=True):
            if value.name not in results:
                results[value.name] = _declared(value, tensor)
                if tensor.op is not None and tensor not in self._values:
                    self._values[tensor] = results[value.name]
                else:
                    copied.append((results[value.name], tensor))
        for tensor in self._live:  # Weights come first, so that they keep their names.
            if tensor.weight is not None:
                self._value(tensor)
        for op in ops:
            pause()
            self._add(op)
        for value, tensor in copied:
            self._node("Identity", [self._value(tensor)], value)
        if self.slots:
            self._sizes.shape = ir.Shape([len(self.slots)])
            inputs.append(self._sizes)
        graph = ir.Graph(
            inputs,
            [results[value.name] for value in source.graph.outputs],
            nodes=_pausing(self._nodes, pause),
            initializers=self._initializers,
            opset_imports=dict(source.opset_imports),
            name=source.graph.name or "main",
        )
        # Before IR version 4, each initializer had to be an input too.
        self.model = ir.Model(graph, ir_version=max(source.ir_version, 4), producer_name="headrace")

    def _fresh(self, name: str | None = None) -> ir.Value:
        while not name or name in self._names:
            name = f"headrace.{next(self._numbers)}"
        self._names.add(name)
        return ir.Value(name=name)

    def _node_name(self, name: str | None, op_type: str) -> str:
        while not name or name in self._node_names:
            name = f"headrace.{op_type}.{next(self._numbers)}"
        self._node_names.add(name)
        return name

    def _node(self, op_type: str, inputs: list[ir.Value], output: ir.Value, *attributes: ir.Attr) -> ir.Value:
        name = self._node_name(None, op_type)
        self._nodes.append(ir.Node("", op_type, inputs, attributes, outputs=[output], name=name))
        return output

    def _add(self, op: Op) -> None:
        inputs = [None if tensor is None else self._value(tensor) for tensor in op.inputs]
        scope = {value: self._value(tensor) for value, tensor in op.captured.items()}
        for tensor in op.outputs:
            if tensor not in self._values:
                is_absent = tensor.name == "" and tensor not in self._live
                self._values[tensor] = ir.Value(name="") if is_absent else self._fresh(tensor.name)
        outputs, kind = [self._values[tensor] for tensor in op.outputs], "mask" if op.is_mask else op.op_type
        attributes, name = self._attributes(op.attributes, scope), self._node_name(op.name, kind)
        self._nodes.append(ir.Node(op.domain, op.op_type, inputs, attributes, outputs=outputs, name=name))

    def _value(self, tensor: Tensor) -> ir.Value:
        if tensor in self._values:
            return self._values[tensor]
        if tensor.allocated is not None:
            value = self._value(tensor.allocated)
        elif tensor.weight is not None and (_keeps_name(tensor) or tensor.read() is None):
            value = self._weight(tensor.weight, tensor.name, self._initializers, self._nodes)
        elif tensor.carried():
            assert tensor.data is not None
            places = [self.slots.setdefault(size, len(self.slots)) for size in tensor.data.ravel().tolist()]
            index = self._value(Tensor(INT64, tensor.dims, data=np.array(places, np.int64).reshape(tensor.shape)))
            value = self._node("Gather", [self._sizes, index], self._fresh())
            if tensor.dtype != INT64:
                value = self._node("Cast", [value], self._fresh(), ir.AttrInt64("to", int(tensor.dtype)))
        else:
            value = self._fresh()
            array = ir.Tensor(np.array(tensor.data, order="C"), dtype=tensor.dtype, name=value.name)
            self._initializers.append(_holding(value, array))
        self._values[tensor] = value
        return value

    def _weight(
        self, weight: ir.TensorProtocol, name: str | None, initializers: list[ir.Value], nodes: list[ir.Node]
    ) -> ir.Value:
        """Saving a model renames each initializer's tensor, which is shared. So one with a new name is a Constant."""
        value = self._fresh(name)
        if value.name == name:
            initializers.append(_holding(value, weight))
        elif isinstance(weight, ir.ExternalTensor):  # only an initializer may lie in a file
            initializers.append(_holding(value, copy(weight)))
        else:
            attributes, name = [ir.AttrTensor("value", weight)], self._node_name(None, "Constant")
            nodes.append(ir.Node("", "Constant", [], attributes, outputs=[value], name=name))
        return value

    def _attributes(self, attributes: Iterable[ir.Attr], scope: Mapping[ir.Value, ir.Value]) -> list[ir.Attr]:
        result = []
        for each in attributes:
            if each.type == ir.AttributeType.GRAPH:
                each = ir.AttrGraph(each.name, self._subgraph(each.value, scope))
            elif each.type == ir.AttributeType.GRAPHS:
                each = ir.AttrGraphs(each.name, [self._subgraph(graph, scope) for graph in each.value])
            result.append(each)
        return result

    def _subgraph(self, graph: ir.Graph, outer: Mapping[ir.Value, ir.Value]) -> ir.Graph:
        scope = dict(outer)
        nodes: list[ir.Node] = []
        initializers: list[ir.Value] = []

        def copy(value: ir.Value) -> ir.Value:
            scope[value] = new = self._fresh(value.name) if value.name else ir.Value(name="")
            new.type = value.type
            return new

        for value in graph.inputs:
            copy(value).shape = None if value.shape is None else value.shape.copy()
        for value in graph.initializers.values():
            if value not in scope and value.const_value is not None:
                scope[value] = self._weight(value.const_value, value.name, initializers, nodes)
        for node in graph:
            inputs = [None if value is None else scope[value] for value in node.inputs]
            attributes = self._attributes(node.attributes.values(), scope)
            outputs, name = [copy(value) for value in node.outputs], self._node_name(node.name, node.op_type)
            nodes.append(ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs, name=name))
        inputs_, outputs = [scope[value] for value in graph.inputs], [scope[value] for value in graph.outputs]
        return ir.Graph(inputs_, outputs, nodes=nodes, initializers=initializers, name=graph.name)


def _keeps_name(weight: Tensor) -> bool:
    """ONNX Runtime's fusions give their axes and lengths fixed names, and fail where an earlier run has left those."""
    return weight.name is not None and weight.dtype != INT64


def _pausing(nodes: list[ir.Node], pause: Callable[[], None]) -> Iterator[ir.Node]:
    for node in nodes:
        pause()
        yield node


def _holding(value: ir.Value, tensor: ir.TensorProtocol) -> ir.Value:
    value.const_value, value.type, value.shape = tensor, ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
    return value


def _declared(original: ir.Value, tensor: Tensor) -> ir.Value:
    if tensor.known_dims is None or not tensor.dtype:
        return ir.Value(name=original.name, type=original.type)
    return ir.Value(name=original.name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(tensor.shape))
