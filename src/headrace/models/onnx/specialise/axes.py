"""Finds which dynamic axes move together, whether their rows are independent, and whether they can be masked."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from headrace.models.onnx.specialise.graph import Graph
from headrace.models.onnx.specialise.selections import Selections, has_selections
from headrace.models.onnx.specialise.sizes import Size, Sym, at_sample, factors
from headrace.models.onnx.specialise.step import AS_NUMBER
from headrace.models.onnx.specialise.tensors import Array, Unsupported, needed
from headrace.models.onnx.specialise.trace import Member, Shape, Trace, label
from headrace.shapes.axes import Axis

_RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
_MOST_TRIES, _GROWTH, _LARGEST_GROWN = 5, 8, 512


@dataclass(frozen=True)
class Study:
    """What holds for requests with the same inputs and guard values as the sample."""

    axes: list[Axis]
    """Ordered by lowest axis, and then by input."""


def study(
    model: ir.Model,
    shapes: Mapping[str, Shape],
    guards: Mapping[str, Array] | None = None,
    pause: Callable[[], None] = lambda: None,
) -> Study:
    """Trace one request with every dynamic axis as an unknown. Axes are tied by operators, never by equal sizes."""
    studies = []
    for _ in range(_MOST_TRIES):
        trace, found = _studied(model, shapes, None, guards or {}, pause, has_selections(model))
        if found is None:
            trace, found = _studied(model, shapes, None, guards or {}, pause, False)
        assert found is not None
        studies.append(found)
        # An engine may accept a request so small that a pool leaves nothing of it. That says little about the next.
        small = {n for member in trace.g.unmet or () if (n := at_sample(trace.g.sizes[member])) <= _LARGEST_GROWN}
        if not small:
            break
        shapes = {
            name: tuple(n * _GROWTH if n in small and (name, a) in trace.members else n for a, n in enumerate(shape))
            for name, shape in shapes.items()
        }
    return min(studies, key=lambda each: sum(len(axis.inputs) for axis in each.axes if axis.no_rule))


def find_selections(
    model: ir.Model,
    shapes: Mapping[str, Shape],
    padded: Collection[Member],
    guards: Mapping[str, Array],
    pause: Callable[[], None],
) -> Selections | None:
    """None unless the model has some, and treats each row of every one alone. It must have no functions."""
    if not has_selections(model):
        return None
    trace, found = _studied(model, shapes, padded, guards, pause, True)
    return None if found is None else trace.selections


def _studied(
    model: ir.Model,
    shapes: Mapping[str, Shape],
    padded: Collection[Member] | None,
    guards: Mapping[str, Array],
    pause: Callable[[], None],
    selects: bool,
) -> tuple[Trace, Study | None]:
    trace = Trace(model, True, pause, selections=Selections() if selects else None)
    trace.declare(shapes, shapes, padded, guards)
    return trace, _study(trace)


def _study(trace: Trace) -> Study | None:
    """None if it took a NonZero for a selection of independent rows, and they were not."""
    g = trace.g
    if not trace.members and trace.selections is None:
        return Study([])
    exits: list[tuple[int, Member]] = []
    try:
        exits = _exits(trace)
    except Unsupported as error:
        g.obstacles = g.no_rules = dict.fromkeys(range(len(g.sizes)), str(error))
    for node in trace.model.graph.all_nodes():
        if node.op_type in _RANDOM:
            g.where = label(node)
            g.refuse(g.sizes, "is random")
    for dims, g.where in trace.together.items():
        roots = _roots(g, dims)
        g.depend([g.sizes[root] for root in roots if roots.count(root) > 1], "has it twice in one tensor")
    if trace.selections is not None and not trace.selections.are_independent(g, [number for number, _ in exits]):
        return None
    _tie_namesakes(trace)

    inputs, outputs = defaultdict(list), defaultdict(list)
    for number, member in enumerate(trace.members):
        inputs[g.root(number)].append(member)
    for number, place in exits:
        outputs[g.root(number)].append(place)
    obstacles, no_rules = _first_of_each_group(g, g.obstacles), _first_of_each_group(g, g.no_rules)
    order = sorted(inputs, key=lambda root: min(axis for _, axis in inputs[root]))
    return Study([Axis(tuple(inputs[n]), tuple(outputs[n]), obstacles.get(n), no_rules.get(n)) for n in order])


def _exits(trace: Trace) -> list[tuple[int, Member]]:
    """Each output axis that is an input axis, with that one's number."""
    g, found, outputs = trace.g, [], trace.run()
    live = needed(g.ops, outputs)[1]
    for tensor, where in g.ranges.items():
        g.where = where
        g.depend(tensor.dims if tensor in live else (), "counts along it")
    for name, tensor in dict(
        zip((value.name or "" for value in trace.model.graph.outputs), outputs, strict=True)
    ).items():
        g.where = f"output '{name}'"
        g.depend(tensor.carried(), AS_NUMBER)
        for axis, dim in enumerate(tensor.known_dims or ()):
            if isinstance(dim, Sym) and dim.op == "input":
                found.append((min(dim.members), (name, axis)))
            else:
                g.depend([dim], f"has it merged into axis {axis}")
    return found


def _roots(g: Graph, dims: tuple[Size, ...]) -> list[int]:
    return [root for factor in factors(*dims)[1] for root in {g.root(member) for member in factor.members}]


def _first_of_each_group(g: Graph, reasons: dict[int, str]) -> dict[int, str]:
    return {g.root(member): reason for member, reason in reversed(reasons.items())}


def _tie_namesakes(trace: Trace) -> None:
    """Independent axes with one name, such as the batches of two towers, are one axis unless a tensor has both."""
    g = trace.g
    blocked, namesakes = _first_of_each_group(g, g.obstacles), defaultdict(list)
    for number, title in enumerate(g.names):
        if title is not None and g.root(number) not in blocked:
            namesakes[title, at_sample(g.sizes[number])].append(number)
    for numbers in namesakes.values():
        roots = {g.root(number) for number in numbers}
        if len(roots) > 1 and all(len(roots.intersection(_roots(g, dims))) < 2 for dims in trace.together):
            for root in roots:
                g.tie(root, min(roots))
