"""Puts each node into the earliest piece that can hold it.

A graph runs in rounds, each of four places that may be empty: a captured piece, a few steps on the host, branches and
loops, and an eager piece. Whatever the host needs of a captured piece therefore comes down at one point.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Set
from functools import partial

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from headrace.models.onnx import screen
from headrace.models.onnx.cut import noise
from headrace.models.onnx.cut.assemble import Part, assemble
from headrace.models.onnx.cut.dependence import Dependence, Refuses, Source, inside, is_heavy, reads
from headrace.models.onnx.cut.hints import Hints
from headrace.models.onnx.cut.steps import Block, Branch, Cut, Kind, Loop, Piece, Step
from headrace.models.onnx.load import graphs, read
from headrace.models.onnx.specialise.infer import subgraphs
from headrace.shapes.specs import Array

_CAPTURED, _HOST, _CONTROL, _EAGER, _ROUND = range(5)
_LEAST_KERNELS = 3
"""A piece with fewer, none of them heavy, saves less than it costs."""
_SEQUENCES = {"SplitToSequence", "SequenceConstruct", "SequenceInsert", "SequenceErase", "Optional"}


def cut(model: object, on_cpu: Set[str] = frozenset(), refuses: Refuses | None = None) -> Cut | None:
    """None if no piece would be worth capturing, or if the model as it is makes the only piece."""
    source, proto = read(model)
    if any(graph.sparse_initializer for graph in graphs(proto.graph)):
        raise ValueError("it has sparse weights")  # which the next line would drop
    whole = ir.from_proto(proto)
    if source.weight_files:
        ir.external_data.set_base_dir(whole.graph, os.path.dirname(os.fsdecode(source.content)))
        ir.external_data.load_to_model(whole)
    whole = InlinePass()(whole).model if whole.functions else whole
    whole.graph.sort()
    _make_names_unique(whole.graph)
    noise.infer_types(whole)
    planner = _Planner(whole, on_cpu, refuses)
    while spread := planner.place(whole.graph):
        planner = _Planner(whole, on_cpu, refuses, planner.dependence.open_selections | spread)
    main = planner.block(whole.graph)
    pieces = list(main.pieces())
    is_whole = main.steps == pieces[:1] and not any(piece.seeds or piece.sizes for piece in pieces)
    if is_whole or not planner.pays:
        return None
    return Cut(main, planner.constants, lambda: bytes(ir.to_proto(whole).SerializeToString()))


def _make_names_unique(main: ir.Graph) -> None:
    """ONNX lets two branches use one name, but the steps keep all values in one table. The main graph's stay."""
    inner = list(main.subgraphs())
    nodes = [node for graph in (main, *inner) for node in graph]
    values = [value for graph in (main, *inner) for value in (*graph.inputs, *graph.initializers.values())]
    values += [value for node in nodes for value in node.outputs]
    values.sort(key=lambda value: value.graph is not main)
    groups: list[Iterable[ir.Node | ir.Value]] = [nodes, dict.fromkeys(values)]
    for group in groups:
        seen = set()
        for number, each in enumerate(group):
            if each.name and each.name in seen:
                each.name = f"headrace.{each.name}.{number}"
            seen.add(each.name)


def _next(place: int, kind: int) -> int:
    """The first place of this kind that is not before the given one."""
    return place + (kind - place) % _ROUND


class _Planner:
    """`place` goes forwards through the graph, and `block` then backwards, keeping only what is needed."""

    def __init__(
        self, model: ir.Model, on_cpu: Set[str], refuses: Refuses | None, open_selections: Iterable[ir.Node] = ()
    ) -> None:
        self._model, self.dependence, self._hints = model, Dependence(model, on_cpu, refuses), Hints(model)
        self.dependence.open_selections = set(open_selections)
        self._order = {node: number for number, node in enumerate(model.graph.all_nodes())}
        self._places: dict[ir.Node, int] = {}
        self._problems: dict[ir.Node, str] = {}
        self._sizes: set[ir.Value] = set()
        self._needed: set[ir.Value] = set()
        self.constants: dict[str, Array] = {}
        self.pays = False

    def place(self, graph: ir.Graph) -> set[ir.Node]:
        """Returns the selections whose rows would pass from one piece to another."""
        self._take_sizes(graph.inputs)
        spread = set()
        for node in graph:
            self._places[node] = place = self._place(node, graph)
            if place % _ROUND == _CONTROL:
                for inner in subgraphs(node):
                    spread |= self.place(inner)
            if place % _ROUND != _EAGER:
                self._take_sizes(node.outputs)
        selected = set().union(*self.dependence.selections.values())
        for node in reversed(graph):
            if node not in selected and node not in self._problems and self._sizes.isdisjoint(node.outputs):
                self._put_off(node, graph)
        for node, region in self.dependence.selections.items():
            if node.graph is graph and any(self._places[each] != self._places[node] for each in region):
                spread.add(node)
        return spread

    def _put_off(self, node: ir.Node, graph: ir.Graph) -> None:
        """Move a node to the later piece that has all its readers, where that is better."""
        users = [user for value in node.outputs for user in value.consumers()]
        if any(value.is_graph_output() for value in node.outputs) or any(user.graph is not graph for user in users):
            return
        if len(places := {self._places[user] for user in users}) != 1 or self._places[node] in places:
            return
        place = places.pop()
        operands = [value for value in reads(node) if self.dependence.source([value]) >= Source.GUARD]
        # Rounding can flip a comparison, and so fail a piece's check. With one operand, no more values pass on.
        is_threshold = place % _ROUND == _EAGER and node in self._hints.thresholds
        if is_threshold or (place % _ROUND == self._places[node] % _ROUND == _CAPTURED and len(operands) <= 1):
            self._places[node] = place

    def _is_data(self, node: ir.Node) -> bool:
        return self.dependence.source(node.outputs) is Source.DATA

    def _take_sizes(self, values: Iterable[ir.Value]) -> None:
        """The host reads these, so to the pieces that follow they are as good as shapes."""
        for value in values:
            if value in self._hints.sizes and self.dependence.source([value]) is Source.DATA:
                self._sizes.add(value)
                self.dependence.sources[value] = Source.SHAPE

    def _place(self, node: ir.Node, graph: ir.Graph) -> int:
        earliest = 0
        for value in reads(node):
            if (producer := value.producer()) is not None and producer.graph is graph:
                place = self._places[producer]
                earliest = max(earliest, _next(place + 1, _CAPTURED) if value in self._sizes else place)
        follows_eager = earliest % _ROUND == _EAGER
        if (problem := self.dependence.visit(node)) is not None:
            self._problems[node] = problem
            return _next(earliest, _CONTROL if self._is_control(node, follows_eager) else _EAGER)
        if follows_eager and not is_heavy(node):
            return earliest
        # Scores that swap places, or a duration that rounds the other way, would fail a piece's check.
        if node.op_type == "TopK" and node in self._hints.before_selection and self._is_data(node):
            return _next(earliest, _EAGER)
        if node in self._hints.counting and self._is_data(node):
            return _next(earliest, _HOST)
        return _next(earliest, _CAPTURED)

    def _is_control(self, node: ir.Node, follows_eager: bool) -> bool:
        """Whether the host should run it, with pieces for its subgraphs."""
        if node.domain or node.op_type not in ("If", "Loop"):
            return False
        ends = [value for graph in subgraphs(node) for value in (*graph.inputs, *graph.outputs)]
        if any(isinstance(value.type, ir.SequenceType | ir.OptionalType) for value in ends):
            return False
        kernels = [each for each in inside(node) if self._is_data(each) and each.op_type != "Identity"]
        is_plain = not follows_eager and not self.dependence.has_problem_inside(node)
        return is_heavy(node) or (is_plain and len(kernels) >= _LEAST_KERNELS)

    def block(self, graph: ir.Graph) -> Block:
        is_main, by_place = graph is self._model.graph, defaultdict(list)
        outputs = [value if is_main else _original(value) for value in graph.outputs]
        if graph.inputs and not is_main:  # a loop's body
            outputs[0] = _original(outputs[0], is_condition=True)
        names = tuple(map(self._need, outputs))
        for node in graph:
            by_place[self._places[node]].append(node)
        self._merge_slight_pieces(by_place)
        steps: list[Step] = []
        for place in sorted(by_place, reverse=True):
            if place % _ROUND == _CONTROL:
                live = (node for node in reversed(by_place[place]) if not self._needed.isdisjoint(node.outputs))
                steps += map(self._control, live)
            elif not self._needed.isdisjoint(value for node in by_place[place] for value in node.outputs):
                steps.append(self._piece(place, by_place[place], steps[-1] if steps else None))
        return Block(_names(graph.inputs), steps[::-1], names)

    def _need(self, value: ir.Value) -> str:
        """Of a value that the host passes on."""
        if (constant := ir.convenience.get_const_tensor(value)) is not None:
            self.constants[str(value.name)] = constant.numpy()
        else:
            self._needed.add(value)
        return str(value.name)

    def _is_worth_capturing(self, nodes: list[ir.Node]) -> bool:
        work = [node for node in nodes if self.dependence.source(node.outputs) >= Source.GUARD]
        return len(work) >= _LEAST_KERNELS or any(map(is_heavy, work)) or any(map(_noisy, work))

    def _merge_slight_pieces(self, by_place: dict[int, list[ir.Node]]) -> None:
        for place in [place for place in by_place if place % _ROUND == _CAPTURED]:
            nodes, is_last = by_place[place], place + _HOST not in by_place and place + _CONTROL not in by_place
            has_sizes = any(value in self._sizes for node in nodes for value in (*reads(node), *node.outputs))
            if is_last and place + _EAGER in by_place and not has_sizes and not self._is_worth_capturing(nodes):
                by_place[place + _EAGER][:0] = by_place.pop(place)

    def _control(self, node: ir.Node) -> Branch | Loop:
        reason, outputs = self._problems[node], _names(node.outputs)
        if node.op_type == "If":
            first, second = (self.block(node.attributes[name].as_graph()) for name in ("then_branch", "else_branch"))
            return Branch(reason, self._need(_original(reads(node)[0], is_condition=True)), (first, second), outputs)
        body = self.block(graph := node.attributes["body"].as_graph())
        limit, condition = [*node.inputs, None, None][:2]
        return Loop(
            reason,
            None if limit is None else self._need(_original(limit)),
            None if condition is None else self._need(_original(condition, is_condition=True)),
            tuple(self._need(_original(value)) for value in node.inputs[2:] if value is not None),
            (body,),
            outputs,
            tuple((1,) if value.shape else () for value in graph.inputs[:2]),
        )

    def _piece(self, place: int, own: list[ir.Node], following: Step | None) -> Piece:
        kind = {_CAPTURED: Kind.CAPTURED, _HOST: Kind.HOST, _EAGER: Kind.EAGER}[place % _ROUND]
        outputs = [value for node in own for value in node.outputs if value in self._needed]
        part = self._gather(set(own), outputs, kind is Kind.CAPTURED)
        work = (
            node for node in part.nodes if self.dependence.source(reads(node)) >= Source.GUARD or self._is_data(node)
        )
        if kind is Kind.CAPTURED and not part.sizes and all(node.op_type in ("Shape", "Size") for node in work):
            kind = Kind.HOST
        self._needed.update(part.inputs + part.sizes)
        self.pays |= kind is Kind.CAPTURED and self._is_worth_capturing(part.nodes)
        noisy = [each for node in part.nodes for each in _noisy(node)] if kind is Kind.CAPTURED else []
        return Piece(
            kind,
            _names(part.inputs),
            _names(part.sizes),
            _names(outputs),
            sum(node.op_type != "Constant" for node in part.nodes),
            self._reason(kind, part, following),
            partial(assemble, self._model, part, bool(noisy)),
            (len(noisy), *noise.SEEDS_SHAPE) if noisy else None,
            screen.label(noisy[0]) if noisy else None,
            _labels(part),
        )

    def _reason(self, kind: Kind, part: Part, following: Step | None) -> str:
        if kind is Kind.EAGER:
            return next((self._problems[n] for n in part.nodes if n in self._problems), "it has too little to capture")
        if size := next((value for value in part.outputs if value in self._sizes), None):
            return f"the output shape of {screen.label(self._hints.sizes[size])} depends on values"
        if kind is Kind.HOST:
            return "it only works out sizes"
        return "" if following is None else following.reason

    def _gather(self, own: set[ir.Node], outputs: list[ir.Value], is_captured: bool) -> Part:
        """The nodes that give these outputs. A piece repeats those of others that its buckets can fold."""
        part, nodes, seen, waiting = Part(outputs), set[ir.Node](), set(outputs), list(outputs)
        while waiting:
            node = (value := waiting.pop()).producer()
            if value.is_initializer():
                part.weights.append(value)
            elif node not in own and value in self._sizes:
                (part.sizes if is_captured else part.inputs).append(value)
            elif node is None or not (node in own or self._is_repeated(node, value, is_captured)):
                part.inputs.append(value)
            elif node not in nodes:
                nodes.add(node)
                waiting += (new := [value for value in dict.fromkeys(reads(node)) if value not in seen])
                seen.update(new)
        part.nodes = sorted(nodes, key=self._order.__getitem__)
        order = {value: index for index, value in enumerate(self._model.graph.inputs)}
        part.inputs.sort(key=lambda value: order.get(value, len(order)))
        return part

    def _is_repeated(self, node: ir.Node, value: ir.Value, is_captured: bool) -> bool:
        source = self.dependence.source(node.outputs)
        if source is Source.CONSTANT or node.op_type in _SEQUENCES:  # only tensors pass between pieces
            return True
        return is_captured and (source is Source.SHAPE or (source is Source.GUARD and value in self._hints.deciding))


def _labels(part: Part) -> frozenset[str]:
    found: set[ir.Value] = set()
    for node in part.nodes:
        if node.op_type in ("ArgMax", "ArgMin") or not (found.isdisjoint(node.inputs) or node.op_type == "Shape"):
            found.update(node.outputs)
    return frozenset(() if found.issuperset(part.outputs) else _names(found.intersection(part.outputs)))


def _noisy(node: ir.Node) -> list[ir.Node]:
    """The random operators among it and the nodes within it."""
    return [each for each in (node, *inside(node)) if screen.draws_numbers(each) and not noise.is_off(each)]


def _names(values: Iterable[ir.Value]) -> tuple[str, ...]:
    return tuple(value.name or "" for value in values)


def _original(value: ir.Value, is_condition: bool = False) -> ir.Value:
    """The value that this one only repeats."""
    while (node := value.producer()) is not None and (source := next(iter(node.inputs), None)) is not None:
        is_test = is_condition and node.op_type == "Cast" and node.attributes.get_int("to") == ir.DataType.BOOL
        if node.op_type != "Identity" and not is_test:
            break
        value = source
    return value
