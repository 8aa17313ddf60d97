"""Reads from the graph how each carried output derives from its input, and which inputs index a table."""

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from headrace.shapes.flow import Branch, Flow, Update

_SAME = {"Identity", "MemcpyFromHost", "MemcpyToHost"}
_SAME_NUMBERS = _SAME | {"Cast", "Expand", "Flatten", "Reshape", "Squeeze", "Unsqueeze"}
_FIRST_PAST = {("", "Attention"): 4, ("com.microsoft", "MultiHeadAttention"): 6}
"""These append to the keys at this input and the values at the next, and return them as outputs 1 and 2."""
_SIDES = {"then_branch": True, "else_branch": False}


def read_flow(model: ir.Model, carry: Mapping[str, str]) -> Flow:
    graph = model.graph
    inputs, outputs = ({value.name: value for value in values} for values in (graph.inputs, graph.outputs))
    return Flow(
        {name: list(_updates(outputs[output], inputs[name], {})) for name, output in carry.items()},
        list(_tables(graph, {})),
        min((_rows(node) or 0 for node in graph.all_nodes() if _rows(node) and _counts(node.inputs[1])), default=None),
    )


def _origin(value: ir.Value | None, through: set[str] = _SAME) -> ir.Value | None:
    while value is not None and (node := value.producer()) is not None and node.op_type in through:
        value = node.inputs[0]
    return value


def _switch(node: ir.Node) -> str | None:
    """The input that an `If` branches on, if it reads one directly."""
    condition = _origin(node.inputs[0], _SAME_NUMBERS)
    return condition.name if condition is not None and _is_input(condition, ir.DataType.BOOL) else None


def _is_input(value: ir.Value, *dtypes: ir.DataType) -> bool:
    return value.is_graph_input() and value.const_value is None and value.dtype in dtypes


def _updates(output: ir.Value, past: ir.Value, branch: Branch) -> Iterator[tuple[Branch, Update]]:
    value = _origin(output)
    while value and (cast := value.producer()) and cast.op_type == "Cast" and cast.attributes["to"].value == past.dtype:
        value = _origin(cast.inputs[0])
    assert value is not None
    node, constant = value.producer(), ir.convenience.get_const_tensor(value)
    # Both branches of a merged decoder must have the same outputs, so one fills in for a cache with an empty constant.
    if value is past or (branch and constant is not None and not constant.size):
        yield branch, "keep"
    elif node is None:
        return
    elif node.op_type == "If" and (switch := _switch(node)) is not None:
        for side, is_true in _SIDES.items():
            inner = node.attributes[side].value.outputs[node.outputs.index(value)]
            yield from _updates(inner, past, {**branch, switch: is_true})
    elif node.op_type == "Concat" and _origin(node.inputs[0]) is past and past.shape is not None:
        yield branch, node.attributes["axis"].value % len(past.shape)
    elif first := _FIRST_PAST.get((node.domain, node.op_type)):
        caches = zip(map(_origin, node.inputs[first : first + 2]), node.outputs[1:], strict=False)
        yield from [(branch, 2)] * ((past, value) in caches)


def _tables(graph: ir.Graph, branch: Branch) -> Iterator[tuple[Branch, str, range]]:
    for node in graph:
        if node.op_type == "If" and (switch := _switch(node)) is not None:
            for side, is_true in _SIDES.items():
                yield from _tables(node.attributes[side].value, {**branch, switch: is_true})
        elif rows := _rows(node):
            index, offset = _less_offset(_origin(node.inputs[1], _SAME_NUMBERS))
            if index is not None and _is_input(index, ir.DataType.INT64, ir.DataType.INT32):
                yield branch, str(index.name), range(-rows - offset, rows - offset)


def _less_offset(value: ir.Value | None) -> tuple[ir.Value | None, int]:
    """What a constant was added to, and that constant."""
    if value is not None and (node := value.producer()) is not None and node.op_type == "Add":
        added = _origin(node.inputs[1])
        if (
            added is not None
            and (constant := ir.convenience.get_const_tensor(added)) is not None
            and constant.size == 1
        ):
            return _origin(node.inputs[0], _SAME_NUMBERS), int(constant.numpy().item())
    return value, 0


def _rows(node: ir.Node) -> int | None:
    """Of the weight that the node looks something up in."""
    table = _origin(node.inputs[0]) if node.op_type == "Gather" else None
    weight = None if table is None else ir.convenience.get_const_tensor(table)
    return None if weight is None else weight.shape.numpy()[node.attributes.get_int("axis", 0)]


def _counts(index: ir.Value | None) -> bool:
    """Whether it is a count with some offset, and nothing keeps it in range."""
    index = _origin(index, _SAME_NUMBERS | {"Slice", "Tile"})
    if index is None or (node := index.producer()) is None:
        return False
    return node.op_type in ("CumSum", "Range") or (
        node.op_type in ("Add", "Mul", "Sub") and any(map(_counts, node.inputs))
    )
