"""Walks the graph once, applying each operator's rule to symbolic shapes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import onnx

from headrace.engines.onnx.axes import elementwise, layout, mixing
from headrace.engines.onnx.axes.dims import Dim, Product, lone_symbol, symbols
from headrace.engines.onnx.axes.groups import Groups
from headrace.engines.onnx.axes.step import AS_NUMBER, CannotJudge, Step, Tensor, from_proto
from headrace.shapes.axes import Axis

_RULES = elementwise.RULES | layout.RULES | mixing.RULES
_STANDARD_DOMAINS = ("", "ai.onnx")
_FIRST_OPSET = 7  # earlier ones broadcast by other rules
_RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
_PLACEHOLDER_NAMES = {"none", "null", "unk", "unknown", "dynamic"}
_UNKNOWN = Tensor(None)


def trace_axes(model: onnx.ModelProto) -> list[Axis]:
    """Groups the dynamic input axes, ordered by lowest axis and then by input.

    A group without an obstacle can be padded by repeating the last row of every member, and its outputs sliced back,
    on any request in which the members have one size and no input is empty.
    """
    graph = model.graph
    tensors = {proto.name: from_proto(proto) for proto in graph.initializer}
    tensors |= {proto.values.name: Tensor(list(proto.dims)) for proto in graph.sparse_initializer}
    dynamic = [
        (value.name, axis, dim.dim_param)
        for value in graph.input
        if value.name not in tensors
        for axis, dim in enumerate(value.type.tensor_type.shape.dim)
        if not _is_fixed(dim)
    ]
    if not dynamic:
        return []
    members = [(name, axis) for name, axis, _ in dynamic]
    groups = Groups(len(members))
    _add_inputs(model, members, tensors, groups)
    _walk(model, tensors, groups)
    exits = list(_exits(graph, tensors, groups, len(members)))

    obstacles = groups.obstacles()
    namesakes = defaultdict(list)
    for number, (_, _, dim_name) in enumerate(dynamic):
        meaningful = any(map(str.isalpha, dim_name)) and dim_name.lower() not in _PLACEHOLDER_NAMES
        if meaningful and groups.root(number) not in obstacles:
            namesakes[dim_name].append(number)
    for numbers in namesakes.values():
        groups.join_if_apart({groups.root(number) for number in numbers})

    inputs, outputs = defaultdict(list), defaultdict(list)
    for number, member in enumerate(members):
        inputs[groups.root(number)].append(member)
    for number, place in exits:
        outputs[groups.root(number)].append(place)
    order = dict.fromkeys(groups.root(number) for number in sorted(range(len(members)), key=lambda n: members[n][1]))
    return [Axis(tuple(inputs[group]), tuple(outputs[group]), obstacles.get(group)) for group in order]


def shares_statistics(model: onnx.ModelProto) -> bool:
    """Whether rows are quantised by a range they share, so that they may be padded but not split or merged."""
    return any(node.op_type.startswith("DynamicQuantize") for node in _all_nodes(model))


def _is_fixed(dim: onnx.TensorShapeProto.Dimension) -> bool:
    return dim.HasField("dim_value") and dim.dim_value >= 0


def _add_inputs(
    model: onnx.ModelProto, members: list[tuple[str, int]], tensors: dict[str, Tensor], groups: Groups
) -> None:
    sizes: dict[tuple[str, int], Dim] = {member: Product((frozenset([n]),)) for n, member in enumerate(members)}
    for value in model.graph.input:
        # From IR version 4, a request may override an initializer that is also an input.
        if value.name in tensors and model.ir_version < 4:
            continue
        shape = [
            dim.dim_value if _is_fixed(dim) else sizes.get((value.name, axis)) or groups.computed()
            for axis, dim in enumerate(value.type.tensor_type.shape.dim)
        ]
        tensors[value.name] = Tensor(shape) if value.type.tensor_type.HasField("shape") else _UNKNOWN
        groups.note_shape(shape, f"input '{value.name}'")


def _walk(model: onnx.ModelProto, tensors: dict[str, Tensor], groups: Groups) -> None:
    opset = max((entry.version for entry in model.opset_import if entry.domain in _STANDARD_DOMAINS), default=0)
    functions = {(function.domain, function.name) for function in model.functions}
    for node in model.graph.node:
        step = Step(node, [tensors.get(name, _UNKNOWN) if name else None for name in node.input], opset, groups)
        reads = list(_names_read(node))
        if not all(name in tensors for name in reads):
            groups.block_all(f"{step.where} comes before the node that it reads from")
        rule = _RULES.get(node.op_type if node.domain in _STANDARD_DOMAINS else f"{node.domain}.{node.op_type}")
        try:
            if rule is None or opset < _FIRST_OPSET or (node.domain, node.op_type) in functions:
                raise CannotJudge
            results = rule(step)
            if any(node.output[len(results) :]) or any(tensors.get(name) is _UNKNOWN for name in reads):
                raise CannotJudge
            step.block_unread()
        # Besides CannotJudge: ranks, axes or sizes that do not fit together, which is the engine's to report.
        except (ValueError, LookupError, OverflowError):
            for name in reads:
                tensor = tensors.get(name, _UNKNOWN)
                step.block([*(tensor.shape or []), *tensor.carried()], "cannot be judged")
            results = [_UNKNOWN] * len(node.output)
        for name, result in zip(node.output, results, strict=False):
            tensors[name] = result
            groups.note_shape(result.shape or [], step.where)
    for node in _all_nodes(model):
        if _is_random(node, tensors):
            groups.block_all(f"{node.op_type} '{node.name or node.output[0]}' is random")


def _exits(
    graph: onnx.GraphProto, tensors: dict[str, Tensor], groups: Groups, input_axes: int
) -> Iterator[tuple[int, tuple[str, int]]]:
    """Each output axis that is an input axis, with that one's number. Blocks what leaves in any other form."""
    for name in dict.fromkeys(value.name for value in graph.output):
        tensor = tensors.get(name, _UNKNOWN)
        groups.block(symbols(tensor.carried()), f"output '{name}' {AS_NUMBER}")
        for axis, dim in enumerate(tensor.shape or []):
            symbol = lone_symbol(dim)
            if symbol is None:
                groups.block(symbols([dim]), f"output '{name}' has it merged into axis {axis}")
            elif numbers := [number for number in symbol if 0 <= number < input_axes]:
                yield numbers[0], (name, axis)


def _is_random(node: onnx.NodeProto, tensors: dict[str, Tensor]) -> bool:
    if node.op_type == "Dropout" and any(node.input[2:]):
        return tensors.get(node.input[2], _UNKNOWN).carried() != [False]
    return node.op_type in _RANDOM


def _subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.type == attribute.GRAPH:
            yield attribute.g
        elif attribute.type == attribute.GRAPHS:
            yield from attribute.graphs


def _names_read(node: onnx.NodeProto) -> Iterator[str]:
    """The node's inputs, and what its subgraphs take from the enclosing scope."""
    yield from filter(None, node.input)
    for graph in _subgraphs(node):
        local = {value.name for value in graph.input} | {proto.name for proto in graph.initializer}
        for inner in graph.node:
            yield from (name for name in _names_read(inner) if name not in local)
            local.update(inner.output)
        yield from (value.name for value in graph.output if value.name not in local)


def _all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    pending: list[Iterable[onnx.NodeProto]] = [model.graph.node, *(function.node for function in model.functions)]
    while pending:
        for node in pending.pop():
            yield node
            pending.extend(graph.node for graph in _subgraphs(node))
