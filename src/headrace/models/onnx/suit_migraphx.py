"""Respell what MIGraphX is known to get wrong, with the same results. A program's check finds the rest."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
import onnx
import onnx.version_converter
import onnx_ir as ir

from headrace.models.onnx.load import graphs

_OLDEST_OPSET = 11
"""The parser reads Resize and Clip as this opset defines them, whatever the model's is."""
_CHANGED_IN_11 = {"Resize", "Upsample", "Clip", "Pad"}
_SOFTMAXES = {"Softmax", "LogSoftmax", "Hardmax"}
_TAKE_PADS = {"Conv", "MaxPool", "LpPool", "GlobalMaxPool", "GlobalLpPool"}
_MAY_VANISH = {"Identity", "Dropout", "Cast", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Expand"}
_END = 2**30
"""Past the end of any axis. The parser may work it out in floating point, which holds this exactly."""


def suit(proto: onnx.ModelProto) -> onnx.ModelProto:
    """The same object if there is nothing to respell. It is never changed."""
    operators = {node.op_type for graph in graphs(proto.graph) for node in graph.node}
    if operators.isdisjoint({"ConvTranspose", *_CHANGED_IN_11, *_SOFTMAXES}):
        return proto
    opset = next((each.version for each in proto.opset_import if each.domain in ("", "ai.onnx")), _OLDEST_OPSET)
    upgraded = proto
    if opset < _OLDEST_OPSET and not operators.isdisjoint(_CHANGED_IN_11):
        with suppress(RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError):
            upgraded, opset = onnx.version_converter.convert_version(proto, _OLDEST_OPSET), _OLDEST_OPSET
    model = ir.from_proto(upgraded)
    speller = _Speller(upgraded, opset, is_upgraded=upgraded is not proto)
    for node in list(model.graph.all_nodes()):
        if not node.domain:
            speller.respell(node)
    return ir.to_proto(model) if speller.has_changed else proto


def _constant(value: ir.Value | None) -> Any:
    """Its array, unless a request can override it or it lies in another file."""
    tensor = None if value is None or value.is_graph_input() else ir.convenience.get_const_tensor(value)
    return None if tensor is None or isinstance(tensor, ir.ExternalTensor) else tensor.numpy()


def _input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def _without_weights(proto: onnx.ModelProto) -> onnx.ModelProto:
    """They become inputs. Inference would copy them, and it holds the GIL."""
    graph, given = proto.graph, {value.name for value in proto.graph.input}
    light = onnx.GraphProto(node=graph.node, input=graph.input, output=graph.output)
    for tensor in graph.initializer:
        if tensor.data_type == onnx.TensorProto.INT64 and not tensor.external_data:  # It may be a shape.
            light.initializer.append(tensor)
        elif tensor.name not in given:
            light.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    return onnx.ModelProto(ir_version=proto.ir_version, opset_import=proto.opset_import, graph=light)


def _typed(main: onnx.GraphProto) -> dict[str, onnx.TypeProto.Tensor]:
    return {
        v.name: v.type.tensor_type for graph in graphs(main) for v in (*graph.input, *graph.value_info, *graph.output)
    }


def _become(node: ir.Node, op_type: str, *inputs: ir.Value) -> None:
    node.op_type = op_type
    node.attributes.clear()
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)


class _Speller:
    """Changes one model in place."""

    def __init__(self, proto: onnx.ModelProto, opset: int, is_upgraded: bool) -> None:
        self._proto = proto
        self._opset, self._is_upgraded, self.has_changed = opset, is_upgraded, is_upgraded
        self._names: Iterator[str] = (f"headrace.suited.{number}" for number in count())
        self._node: ir.Node

    def respell(self, node: ir.Node) -> None:
        self._node = node
        if node.op_type in _SOFTMAXES and self._opset < 13:
            self._flatten(node)
        elif node.op_type == "Resize" and self._is_upgraded:
            self._old_resize(node)
        elif node.op_type == "Pad" and self._opset >= _OLDEST_OPSET:
            self._crop(node)
        elif node.op_type == "ConvTranspose":
            self._output_padding(node)
        elif node.op_type in _TAKE_PADS and _would_lose_padding(node):
            # The pass that merges the two sees only a direct neighbour.
            node.replace_input_with(0, self._add("Max", node.inputs[0], node.inputs[0]))

    def _add(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """A new node before the present one. Numbers become constants."""
        values = [each if isinstance(each, ir.Value | None) else self._numbers(each) for each in inputs]
        node = ir.node(op_type, values, attributes, outputs=[ir.Value(name=next(self._names))])
        self._node.prepend(node)
        self.has_changed = True
        return node.outputs[0]

    def _numbers(self, numbers: Any, dtype: type = np.int64) -> ir.Value:
        return self._add("Constant", value=ir.tensor(np.array(numbers, dtype)))

    @cached_property
    def _ranks(self) -> dict[str, int]:
        """ONNX infers nothing after an old Reshape, although the length of its shape tells the rank."""
        first = onnx.shape_inference.infer_shapes(_without_weights(self._proto))
        known = _typed(first.graph)
        for node in (node for graph in graphs(first.graph) for node in graph.node if node.op_type == "Reshape"):
            result, sizes = known.get(node.output[0]), known.get(node.input[-1])
            if result is not None and sizes is not None and not result.HasField("shape"):
                for _ in range(sum(dim.dim_value for dim in sizes.shape.dim)):
                    result.shape.dim.add()
        known = _typed(onnx.shape_inference.infer_shapes(first).graph)
        return {name: len(kind.shape.dim) for name, kind in known.items() if kind.HasField("shape")}

    def _flatten(self, node: ir.Node) -> None:
        """Before opset 13 it works over all the axes from its own on. MIGraphX takes only the one."""
        source, axis = node.inputs[0], node.attributes.get_int("axis", 1)
        assert source is not None
        if axis == -1 or axis + 1 == self._ranks.get(str(source.name)):  # The GPU can then fuse it with its neighbours.
            return
        flat = self._add(node.op_type, self._add("Flatten", source, axis=axis), axis=1)
        _become(node, "Reshape", flat, self._add("Shape", source))

    def _old_resize(self, node: ir.Node) -> None:
        """ONNX's converter leaves it with the defaults of opset 11, which sample elsewhere."""
        shrinks = (scales := _constant(_input(node, 2))) is not None and (scales < 1).any()
        node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
        node.attributes.add(ir.AttrString("nearest_mode", "ceil" if shrinks else "floor"))
        node.replace_input_with(1, self._numbers([], np.float32))

    def _crop(self, node: ir.Node) -> None:
        """A negative pad makes MIGraphX write outside its buffer, so it becomes a Slice."""
        source, pads, axes = node.inputs[0], node.inputs[1], _input(node, 3)
        if (known := _constant(pads)) is not None:
            if (known >= 0).all():
                return
            before, after = np.minimum(known, 0).reshape(2, -1)
            rest, starts, ends = map(self._numbers, (np.maximum(known, 0), -before, np.where(after, after, _END)))
        else:  # The parser works these out, as it must the pads.
            rest = self._add("Mul", pads, self._integers(self._add("Greater", pads, 0)))
            cuts = self._add("Reshape", self._add("Sub", pads, rest), [2, -1])
            starts, after = self._add("Neg", self._add("Gather", cuts, 0)), self._add("Gather", cuts, 1)
            ends = self._add("Add", after, self._add("Mul", self._integers(self._add("Equal", after, 0)), _END))
        bounds = [starts, ends] if axes is None else [starts, ends, self._integers(axes)]
        if node.attributes.get_string("mode", "constant") == "constant":  # A cut may reach into the new values.
            _become(node, "Slice", self._add("Pad", source, rest, *node.inputs[2:]), *bounds)
        else:
            node.replace_input_with(0, self._add("Slice", source, *bounds))
            node.replace_input_with(1, rest)

    def _integers(self, value: ir.Value) -> ir.Value:
        return self._add("Cast", value, to=int(ir.DataType.INT64))

    def _output_padding(self, node: ir.Node) -> None:
        """MIGraphX fills it with zeros, even where it only gives back what `pads` has cut off."""
        extra, pads = (np.array(node.attributes.get_ints(name, ()), int) for name in ("output_padding", "pads"))
        if extra.any() and pads.any() and "output_shape" not in node.attributes:
            returned = np.minimum(extra, pads[len(extra) :])
            pads[len(extra) :] -= returned
            node.attributes.add(ir.AttrInt64s("pads", pads.tolist()))
            node.attributes.pop("output_padding")
            if (extra - returned).any():
                node.attributes.add(ir.AttrInt64s("output_padding", (extra - returned).tolist()))
            self.has_changed = True


def _would_lose_padding(node: ir.Node) -> bool:
    """MIGraphX merges a Pad into the next window, and drops its value, the window's own pads, and those of channels."""
    before = first = node.inputs[0].producer() if node.inputs[0] else None
    while before is not None and before.op_type in _MAY_VANISH and before.inputs[0] is not None:
        before = before.inputs[0].producer()
    if before is not None and before.op_type == "ConvTranspose":
        return "output_padding" in before.attributes or "output_shape" in before.attributes
    if before is None or before.op_type != "Pad" or before.attributes.get_string("mode", "constant") != "constant":
        return False
    pads, value = _constant(_input(before, 1)), _input(before, 2)
    is_zero = value is None or ((fill := _constant(value)) is not None and not fill.any())
    is_spatial = pads is not None and _input(before, 3) is None and not pads.reshape(2, -1)[:, :2].any()
    has_own = any(node.attributes.get_ints("pads", ())) or "SAME" in node.attributes.get_string("auto_pad", "")
    return not (node.op_type == "Conv" and before is first and is_zero and is_spatial and not has_own)
