"""What decides each value of a graph, and which nodes that keeps out of a capture."""

from collections.abc import Callable, Iterable, Iterator, Set
from enum import IntEnum

import onnx_ir as ir

from headrace.models.onnx import screen
from headrace.models.onnx.cut import noise
from headrace.models.onnx.specialise.guards import is_small
from headrace.models.onnx.specialise.infer import subgraphs, values_read_inside

_HEAVY = ("Conv", "MatMul", "Gemm", "Einsum", "Attention", "LSTM", "GRU", "RNN")
_REORDERING = {"TopK", "NonZero", "NonMaxSuppression", "Unique", "Compress"}
Refuses = Callable[[ir.Node, bool], str | None]
"""Why the engine does not take a node, given whether a request's values reach it."""


class Source(IntEnum):
    """What a value depends on. A bucket knows all but the last."""

    CONSTANT = 0
    SHAPE = 1
    GUARD = 2
    DATA = 3


def reads(node: ir.Node) -> list[ir.Value]:
    """Its inputs, and what its subgraphs take from outside them."""
    values = [value for value in node.inputs if value is not None]
    if graphs := subgraphs(node):
        inner = {each for graph in graphs for each in (graph, *graph.subgraphs())}
        values += [value for value in values_read_inside(node) if value.graph not in inner]
    return values


def inside(node: ir.Node) -> Iterator[ir.Node]:
    for graph in subgraphs(node):
        yield from graph.all_nodes()


def is_heavy(node: ir.Node) -> bool:
    """Whether it, or a node within it, does so much work that it belongs in a graph."""
    return any(word in each.op_type for each in (node, *inside(node)) for word in _HEAVY)


class Dependence:
    """What each value of a model depends on. It must be shown the nodes in their order."""

    def __init__(self, model: ir.Model, on_cpu: Set[str], refuses: Refuses | None = None) -> None:
        """`on_cpu` names the values that the engine cannot make on the device."""
        self._opset, self._on_cpu, self._refuses = model.opset_imports.get("", 0), on_cpu, refuses
        self.sources = {
            value: Source.GUARD if is_small(value) else Source.DATA
            for value in model.graph.inputs
            if not value.is_initializer()
        }
        self.selections: dict[ir.Node, set[ir.Node]] = {}
        """Each NonZero that needs no cut, with the nodes that work on the rows that it selects."""
        self.open_selections: set[ir.Node] = set()
        """Those that must not count as such."""

    def source(self, values: Iterable[ir.Value]) -> Source:
        return max((self.sources.get(value, Source.CONSTANT) for value in values), default=Source.CONSTANT)

    def visit(self, node: ir.Node) -> str | None:
        """Note what decides its outputs. Returns why no graph can hold it."""
        given = [value for value in node.inputs if value is not None]
        if graphs := subgraphs(node):
            return self._visit_control(node, given, graphs)
        source, problem = self.source(given), None
        if self._refuses and (problem := self._refuses(node, source is Source.DATA)):
            source = Source.DATA
        elif screen.draws_numbers(node) and not noise.is_off(node):
            source = Source.DATA
            problem = None if noise.can_compute(node, self._opset) else screen.problem(node, set())
        elif node.op_type in ("Shape", "Size"):
            source = min(source, Source.SHAPE)
        elif source and node.op_type != "Dropout":  # the engine folds what is constant
            varying = {at for at, value in enumerate(node.inputs) if value and self.sources.get(value) is Source.DATA}
            if (problem := screen.problem(node, varying)) is not None:
                source, problem = Source.DATA, None if self._selects(node) else problem
            elif varying and any(value.name in self._on_cpu for value in node.outputs):
                problem = f"the engine runs {screen.label(node)} on the CPU"
        self.sources.update(dict.fromkeys(node.outputs, source))
        return problem

    def _visit_control(self, node: ir.Node, given: list[ir.Value], graphs: list[ir.Graph]) -> str | None:
        for graph in graphs:
            self.sources.update(dict.fromkeys(graph.inputs, Source.DATA))
        problems = [problem for graph in graphs for inner in graph if (problem := self.visit(inner))]
        if node.op_type != "If" or self.source(given) is Source.DATA:
            problems.insert(0, f"{screen.label(node)} decides at run time what to run")
        for index, value in enumerate(node.outputs):
            self.sources[value] = Source.DATA if problems else self.source(given + [g.outputs[index] for g in graphs])
        return problems[0] if problems else None

    def has_problem_inside(self, node: ir.Node) -> bool:
        return any(self.visit(inner) for graph in subgraphs(node) for inner in graph)

    def _selects(self, node: ir.Node) -> bool:
        """Whether it is the NonZero of `y[mask] = f(x[mask])`, whose count a bucket's rewriting can do without."""
        if node.op_type != "NonZero" or node in self.open_selections:
            return False
        region, sized, waiting = set[ir.Node](), set(node.outputs), list(node.outputs)
        while waiting:
            if (value := waiting.pop()).is_graph_output():
                return False
            for user, index in value.uses():
                if user.graph is not node.graph or user.op_type in _REORDERING or is_heavy(user):
                    return False
                if subgraphs(user) or screen.problem(user, set()):
                    return False
                region.add(user)
                if user.op_type != "ScatterND" or index == 0:
                    waiting += [output for output in user.outputs if output not in sized]
                    sized.update(user.outputs)
        self.selections[node] = region
        return True


def needs_cut(model: ir.Model, on_cpu: Set[str] = frozenset()) -> bool:
    """Whether it has a node that no bucket's rewriting would make fit for a capture."""
    dependence = Dependence(model, on_cpu)
    return any(dependence.visit(node) or screen.draws_numbers(node) for node in model.graph)
