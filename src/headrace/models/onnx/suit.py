"""Respell what ONNX Runtime cannot capture, with the same results."""

import onnx_ir as ir

_WIDEST = 32
"""The GPU kernel of Concat takes this many pointers as arguments. With more, the engine refuses a capture."""


def suit(model: ir.Model) -> dict[str, str]:
    """In place. Returns the new name of each output that has one."""
    for node in list(model.graph.all_nodes()):
        if node.domain == "" and node.op_type == "Concat":
            _narrow_concat(node)
    return _write_outputs(model.graph)


def _narrow_concat(node: ir.Node) -> None:
    """Make a tree of a wide Concat."""
    graph, parts, level = node.graph, list(node.inputs), 0
    assert graph is not None
    while len(parts) > _WIDEST:
        groups = [parts[start : start + _WIDEST] for start in range(0, len(parts), _WIDEST)]
        parts, level = [], level + 1
        for index, group in enumerate(groups):
            if len(group) > 1:
                name = f"headrace.{node.outputs[0].name}.{level}.{index}"
                inner = ir.Node("", "Concat", group, node.attributes.values(), outputs=[ir.Value(name=name)], name=name)
                graph.insert_before(node, inner)
                group = list(inner.outputs)
            parts += group
    if level:
        node.resize_inputs(len(parts))
        for index, part in enumerate(parts):
            node.replace_input_with(index, part)


def _write_outputs(graph: ir.Graph) -> dict[str, str]:
    """The engine hands back an input or a weight as it is, and never writes the buffer that is bound to it."""
    names = {}
    for index, value in enumerate(list(graph.outputs)):
        if value.producer() is None:
            names[str(value.name)] = name = f"headrace.{value.name}.{index}"
            graph.outputs[index] = written = ir.Value(name=name, type=value.type)
            graph.append(ir.Node("", "Identity", [value], outputs=[written], name=name))
    return names
