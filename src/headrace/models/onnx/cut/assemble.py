"""Writes one piece as a model. The types and ranks of its inputs are those that a real request gave them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from headrace.models.onnx.cut import noise
from headrace.models.onnx.cut.steps import Signature, length_input
from headrace.models.onnx.load import ELEMENT_TYPES
from headrace.shapes.specs import DType, Shape


@dataclass
class Part:
    """The nodes of a piece, and the values at its edges."""

    outputs: list[ir.Value]
    inputs: list[ir.Value] = field(default_factory=list)
    sizes: list[ir.Value] = field(default_factory=list)
    weights: list[ir.Value] = field(default_factory=list)
    nodes: list[ir.Node] = field(default_factory=list)


def assemble(whole: ir.Model, part: Part, is_noisy: bool, signature: Signature) -> bytes:
    opsets = [helper.make_opsetid(domain, version) for domain, version in whole.opset_imports.items()]
    model = onnx.ModelProto(ir_version=max(whole.ir_version, 4), opset_import=opsets, producer_name="headrace")
    graph = model.graph
    graph.name = "piece"
    for value in part.inputs:
        dtype, shape = signature[name := str(value.name)]
        graph.input.append(helper.make_tensor_value_info(name, ELEMENT_TYPES[dtype], _dims(whole, value, shape)))
    for value in part.sizes:
        graph.node.extend(_from_lengths(graph, str(value.name), *signature[str(value.name)]))
    for value in part.weights:
        assert value.const_value is not None
        ir.serde.serialize_tensor_into(weight := graph.initializer.add(), value.const_value)
        weight.name = str(value.name)
    for node in part.nodes:
        ir.serde.serialize_node_into(graph.node.add(), node)
    for value in part.outputs:
        output = graph.output.add(name=str(value.name))
        if isinstance(value.type, ir.TensorType) and value.is_graph_output():
            output.type.tensor_type.elem_type = value.type.dtype
    if is_noisy:
        noise.compute_from_seeds(graph, whole.opset_imports[""])
    return bytes(model.SerializeToString(deterministic=True))


def _dims(whole: ir.Model, value: ir.Value, shape: Shape) -> list[int | str | None]:
    """Only the model's own inputs keep their declared sizes. Exporters leave stale ones on other values."""
    if value.graph is whole.graph and value.is_graph_input() and value.shape is not None:
        return [dim.value if isinstance(dim, ir.SymbolicDim) else dim if dim >= 0 else None for dim in value.shape]
    return [None] * len(shape)


def _from_lengths(graph: onnx.GraphProto, name: str, dtype: DType, shape: Shape) -> Iterator[onnx.NodeProto]:
    """Adds an input for each element of a size, and gives the nodes that put the size together from their lengths."""
    lengths = []
    for index in range(prod(shape)):
        graph.input.append(helper.make_tensor_value_info(length_input(name, index), onnx.TensorProto.UINT8, [None]))
        lengths.append(f"headrace.{name}.{index}")
        yield helper.make_node("Shape", [length_input(name, index)], lengths[-1:])
    flat, form, whole = (f"headrace.{name}.{step}" for step in ("flat", "shape", "whole"))
    graph.initializer.append(numpy_helper.from_array(np.array(shape, np.int64), form))
    yield helper.make_node("Concat", lengths, [flat], axis=0)
    yield helper.make_node("Reshape", [flat, form], [whole])
    yield helper.make_node("Cast", [whole], [name], to=ELEMENT_TYPES[dtype])
