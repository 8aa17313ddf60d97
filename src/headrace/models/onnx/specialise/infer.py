"""Keeps a node that has no rule as it is, with whatever ONNX's own shape inference can say about its outputs."""

from collections.abc import Iterator, Mapping

import onnx
import onnx_ir as ir

from headrace.models.onnx.specialise.graph import Op, Tensor
from headrace.models.onnx.specialise.step import Step

_UNDEFINED = ir.DataType.UNDEFINED


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield attribute.value
        elif attribute.type == ir.AttributeType.GRAPHS:
            yield from attribute.value


def values_read_inside(node: ir.Node) -> Iterator[ir.Value]:
    for graph in subgraphs(node):
        yield from graph.outputs
        for inner in graph:
            yield from (value for value in inner.inputs if value is not None)
            yield from values_read_inside(inner)


def keep(step: Step, captured: Mapping[ir.Value, Tensor], opsets: Mapping[str, int], infers: bool) -> list[Tensor]:
    node = step.node
    op = Op(node.op_type, step.inputs, list(node.attributes.values()), node.domain, node.name, captured=captured)
    types = infer(step, opsets) if infers and not any(True for _ in subgraphs(node)) else {}
    results = step.g.add(op, [(_UNDEFINED, None)] * len(node.outputs))
    for index, (tensor, value) in enumerate(zip(results, node.outputs, strict=True)):
        tensor.name, tensor.inferred = value.name, types.get(f"out{index}")
        if tensor.inferred is not None and tensor.inferred.HasField("tensor_type"):
            found = tensor.inferred.tensor_type
            tensor.dtype = ir.DataType(found.elem_type)
            if found.HasField("shape") and all(d.HasField("dim_value") and d.dim_value >= 0 for d in found.shape.dim):
                tensor.known_dims = tuple(dim.dim_value for dim in found.shape.dim)
    return results


def infer(step: Step, opsets: Mapping[str, int]) -> dict[str, onnx.TypeProto]:
    """The types of the outputs, as `out0` and so on, at the inputs' allocated sizes."""
    node, types, data = step.node, {}, {}
    for index in step.given():
        tensor, name = step[index], f"in{index}"
        if tensor.known_dims is not None:
            types[name] = onnx.helper.make_tensor_type_proto(tensor.dtype, tensor.shape)
        elif tensor.inferred is not None:
            types[name] = tensor.inferred
        else:
            return {}
        if (array := tensor.read()) is not None and array.dtype != object:
            data[name] = onnx.numpy_helper.from_array(array)
    proto = onnx.helper.make_node(
        node.op_type,
        [f"in{index}" if step.has(index) else "" for index in range(len(step.inputs))],
        [f"out{index}" if value.name else "" for index, value in enumerate(node.outputs)],
        domain=node.domain,
    )
    proto.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
    imports = [onnx.helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    try:
        schema = onnx.defs.get_schema(node.op_type, opsets.get(node.domain, 1), node.domain)
        return onnx.shape_inference.infer_node_outputs(schema, proto, types, data, opset_imports=imports)
    except (onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return {}
