"""What in a graph rules out a replay, which repeats the kernels of one run with their sizes and decisions."""

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from headrace.models.onnx.capturable import CHECKED, OPERATORS, SIZES

COPIES = ("MemcpyFromHost", "MemcpyToHost")
_RANDOM = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}
_DROPOUT = {"Dropout": 2, "BiasDropout": 4, "BitmaskDropout": 2}  # the input that turns training mode on
_SIZED_BY_DATA = {"NonZero", "NonMaxSuppression", "Unique", "Compress"}
_ENDS = {*COPIES, "Shape", "Size"}
_CONVOLUTIONS = {"Conv", "ConvTranspose", "FusedConv", "NhwcFusedConv"}


def nodes(model: ir.Model) -> Iterator[ir.Node]:
    """Those of its subgraphs and functions too."""
    yield from model.graph.all_nodes()
    for function in model.functions.values():
        yield from function.all_nodes()


def draws_numbers(node: ir.Node) -> bool:
    if node.op_type in _DROPOUT:
        return any(value is not None for value in node.inputs[_DROPOUT[node.op_type] :][:1])
    return node.op_type in _RANDOM or node.op_type == "Sampling"


def is_random(model: ir.Model) -> bool:
    return any(map(draws_numbers, nodes(model)))


def is_seeded(model: ir.Model) -> bool:
    """Whether it promises one sequence of random numbers, which a second copy of it would repeat."""
    return any(draws_numbers(node) and "seed" in node.attributes for node in nodes(model))


def has_convolution(model: ir.Model) -> bool:
    return any(node.op_type in _CONVOLUTIONS for node in nodes(model))


def has_constant_output(model: ir.Model) -> bool:
    varying = {value for node, places in on_data(model.graph) if places for value in node.outputs}
    return any(value not in varying and not value.is_graph_input() for value in model.graph.outputs)


def label(node: ir.Node) -> str:
    return f"{node.op_type} {node.name!r}" if node.name else node.op_type


def on_data(graph: ir.Graph, from_data: set[ir.Value] | None = None) -> Iterator[tuple[ir.Node, set[int]]]:
    """Each node, also of the graphs within, with the positions of its inputs that the values of a request decide."""
    from_data = set() if from_data is None else from_data
    from_data.update(value for value in graph.inputs if not value.is_initializer())
    for node in graph:
        varying = {index for index, value in enumerate(node.inputs) if value in from_data}
        yield node, varying
        for inner in (subgraphs := _subgraphs(node)):
            yield from on_data(inner, from_data)
        if subgraphs or (varying and node.op_type not in ("Shape", "Size")):
            from_data.update(node.outputs)


def _subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [attribute.as_graph() for attribute in node.attributes.values() if attribute.type == ir.AttributeType.GRAPH]


def capture_obstacle(model: ir.Model) -> str | None:
    """Give this the graph as the engine runs it, with functions inlined and its copies to the host in place."""
    copies = False
    for node, varying in on_data(model.graph):
        if node.op_type in COPIES:
            copies = True
        elif (found := problem(node, varying)) is not None:
            return found
    return "some of its operators run on the CPU" if copies else None


def made_on_the_cpu(model: ir.Model) -> frozenset[str]:
    """The values for which a GPU's engine brings data down. Give this the graph with its copies in place.

    Arithmetic on shapes runs on the CPU too, and so may what reads an input beside it. A bucket's rewriting ends that.
    """
    goes_up: set[ir.Value | None] = set()
    for node in reversed(model.graph):
        if node.op_type == "MemcpyFromHost" or (node.op_type not in _ENDS and not goes_up.isdisjoint(node.outputs)):
            goes_up.update(node.inputs)
    came_down: set[ir.Value | None] = set()
    made: set[ir.Value] = set()
    for node, varying in on_data(model.graph):
        operands = node.inputs[:1] if goes_up.isdisjoint(node.outputs) else node.inputs  # others may be sizes
        if node.op_type == "MemcpyToHost" and varying:
            came_down.update(node.outputs)
        elif node.op_type not in _ENDS and not came_down.isdisjoint(operands):
            made.update(node.outputs)
            came_down.update(goes_up.intersection(node.outputs))
    return frozenset(value.name for value in made if value.name)


def problem(node: ir.Node, varying: set[int]) -> str | None:
    """Why a graph cannot hold the node. `varying` has the positions of its inputs that a request's values decide."""

    def varies(table: Mapping[str, tuple[int, ...]]) -> bool:
        return not varying.isdisjoint(table.get(node.op_type, ()))

    if _subgraphs(node):
        return f"{label(node)} decides at run time what to run"
    if draws_numbers(node):
        return f"{label(node)} draws random numbers"
    if node.op_type in _SIZED_BY_DATA or varies(SIZES):
        return f"the output shape of {label(node)} depends on values"
    if node.domain not in OPERATORS:
        return f"{label(node)} is a custom operator"
    if node.op_type not in OPERATORS[node.domain]:
        return f"{label(node)} is not known to do the same work for all values"
    if varies(CHECKED):
        return f"{label(node)} reads the values of an input on the host"
    return None
