"""Keeps a node that has no rule as it is, with whatever ONNX's own shape inference can say about its outputs."""

from collections.abc import Iterator, Mapping

import onnx
import onnx_ir as ir

from headrace.models.onnx.specialise.step import Step
from headrace.models.onnx.specialise.tensors import Tensor

_GRAPH, _GRAPHS = ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    found = []
    for attribute in node.attributes.data.values():  # Every pass asks this of every node, and the view is slow.
        if (kind := attribute.type) == _GRAPH:
            found.append(attribute.value)
        elif kind == _GRAPHS:
            found += attribute.value
    return found


def values_read_inside(node: ir.Node) -> Iterator[ir.Value]:
    for graph in subgraphs(node):
        yield from graph.outputs
        for inner in graph:
            yield from (value for value in inner.inputs if value is not None)
            yield from values_read_inside(inner)


def keep(step: Step, captured: Mapping[ir.Value, Tensor], infers: bool) -> list[Tensor]:
    node, op = step.node, step.as_op()
    op.captured = captured
    types = infer(step) if infers and not subgraphs(node) else {}
    inferred = [types.get(f"out{index}") for index in range(len(node.outputs))]
    results = step.g.add(op, map(static_type, inferred))
    lost_at = next((each.lost_at for each in step.inputs if each and each.lost_at), step.g.where)
    for tensor, value, found in zip(results, node.outputs, inferred, strict=True):
        tensor.name, tensor.inferred = value.name, found
        tensor.lost_at = lost_at if tensor.known_dims is None else None
    return results


def static_type(found: onnx.TypeProto | None) -> tuple[ir.DataType, tuple[int, ...] | None]:
    """The element type, and the shape if all of it is known."""
    if found is None or not found.HasField("tensor_type"):
        return ir.DataType.UNDEFINED, None
    dims = found.tensor_type.shape.dim
    is_known = found.tensor_type.HasField("shape") and all(d.HasField("dim_value") and d.dim_value >= 0 for d in dims)
    return ir.DataType(found.tensor_type.elem_type), tuple(dim.dim_value for dim in dims) if is_known else None


def infer(step: Step) -> dict[str, onnx.TypeProto]:
    """The types of the outputs, as `out0` and so on, at the inputs' allocated sizes."""
    node, opsets, types, data = step.node, step.g.opsets, {}, {}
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
