"""Rewrites `y[mask] = f(x[mask])` so that no size depends on the mask.

Exporters spell it with NonZero, gathers and a ScatterND. The rewriting lists every position in place of the selected
ones, and an unselected position stands for the first selected. Those rows then write the same values to the same
place, which changes nothing. That holds only if `f` treats each row alone, so a study must first show it, with the
number of selected rows as one more unknown.
"""

from collections.abc import Callable, Collection
from math import prod
from typing import Any

import numpy as np
import onnx_ir as ir

from headrace.models.onnx.specialise.graph import Graph
from headrace.models.onnx.specialise.masks import choose, mask, positions, view
from headrace.models.onnx.specialise.moves import align, compact
from headrace.models.onnx.specialise.rules.indexing import all_equal
from headrace.models.onnx.specialise.sizes import Sym, input_size
from headrace.models.onnx.specialise.step import AS_NUMBER, Step
from headrace.models.onnx.specialise.tensors import BOOL, FLOAT, INT64, NoRule, Tensor

_SAMPLE_ROWS, _MOST_ROWS = 7919, 2**24
"""The first is unlike any size of a model, so that no rule takes the two for equal."""
_SAFE_OPERANDS = {"Gather": 0, "GatherElements": 0, "GatherND": 0, "ScatterElements": 0, "Div": 1, "Mod": 1}
"""If nothing is selected, the rows are computed all the same. These operators then get a second input that is valid."""
_FIRST_OPSET = 11
Visit = Callable[[Step], list[Tensor]]


def has_selections(model: ir.Model) -> bool:
    is_recent = model.opset_imports.get("", 0) >= _FIRST_OPSET
    return is_recent and any(node.op_type == "NonZero" for node in model.graph.all_nodes())


class Selections:
    """What a study finds of a model's NonZero nodes, and what a later trace of the same model then writes."""

    def __init__(self) -> None:
        self._numbers: dict[ir.Node, int] = {}
        """For each NonZero, and each node that needs care, the number of its selection among the study's unknowns."""
        self._counts: dict[Tensor, Sym] = {}
        self._is_any: dict[int, Tensor] = {}
        self._lists: dict[Tensor | None, tuple[Tensor, Tensor]] = {}
        """For each NonZero's result, its mask and the same positions as flat numbers."""

    def are_independent(self, g: Graph, exits: Collection[int]) -> bool:
        """After the study. `exits` are the unknowns that are sizes of outputs."""
        tied = {each for number in range(len(g.sizes)) if g.root(number) != number for each in (number, g.root(number))}
        return self._unknowns().isdisjoint({*tied, *g.obstacles, *exits})

    def visit(self, otherwise: Visit, table: dict[Any, Sym], step: Step) -> list[Tensor]:
        is_standard = not step.node.domain and all(each.known_dims is not None for each in filter(None, step.inputs))
        if not is_standard:
            return otherwise(step)
        return self._study(otherwise, table, step) if step.g.studying else self._rewrite(otherwise, step)

    def _unknowns(self) -> set[int]:
        """Those of the study that stand for a number of selected rows."""
        return {min(count.members) for count in self._counts.values()}

    def _selected(self, tensor: Tensor) -> set[int]:
        return self._unknowns().intersection(member for size in tensor.expressions() for member in size.members)

    def _study(self, otherwise: Visit, table: dict[Any, Sym], step: Step) -> list[Tensor]:
        g, node = step.g, step.node
        if node.op_type == "NonZero" and step[0].rank and step[0].dtype != ir.DataType.STRING:
            if (count := self._counts.get(step[0])) is None:
                rows = _SAMPLE_ROWS + 2 * len(self._counts)
                count = self._counts[step[0]] = input_size(table, frozenset([len(g.sizes)]), rows, rows, _MOST_ROWS)
                g.sizes.append(count)
                g.names.append(None)
            g.depend(step[0].expressions(), "selects from it")
            self._numbers[node] = min(count.members)
            return step.emit([step[0].rank, count], dtypes=[INT64])
        if not self._counts or not step.has(1) or len(selected := self._selected(step[1])) != 1:
            return otherwise(step)
        if node.op_type in _SAFE_OPERANDS and not step[1].dtype.is_floating_point() and not step[1].carried():
            self._numbers[node] = min(selected)
        elif node.op_type == "ScatterND" and not self._selected(step[0]):
            try:
                return self._study_scatter(step, min(selected))
            except (NoRule, ValueError):
                pass  # its own rule says what is wrong
        return otherwise(step)

    def _study_scatter(self, step: Step, number: int) -> list[Tensor]:
        g, (x, index, updates) = step.g, (step[0], step[1], step[2])
        depth, rank = index.dims[-1], index.rank - 1
        if step.attribute("reduction", "none") != "none" or not isinstance(depth, int):
            raise NoRule("adds up its rows")
        rest = range(rank, rank + x.rank - depth)
        align(g, [x, index, updates], [[*[None] * depth, *rest], [*range(rank), None], [*range(rank), *rest]])
        g.depend([size for each in (x, index, updates) for size in each.carried()], AS_NUMBER)
        others = [dim for dim in index.dims if isinstance(dim, Sym) and dim.members != {number}]
        g.depend([*x.dims[:depth], *others], "scatters along it")
        self._numbers[step.node] = number
        return step.emit(x.dims)

    def _rewrite(self, otherwise: Visit, step: Step) -> list[Tensor]:
        g, op = step.g, step.node.op_type
        if (number := self._numbers.get(step.node)) is None:
            return otherwise(step)
        if op == "NonZero":
            if 0 in step[0].shape:
                return otherwise(step)
            x = compact(g, step[0])
            places, self._is_any[number] = _every_position(g, x)
            grid = g.constant(np.indices(x.shape).reshape(x.rank, -1))
            self._lists[indices := g.emit("Gather", [grid, places], grid.dims, axis=1)] = x, places
            return [indices]
        if (is_any := self._is_any.get(number)) is None:
            return otherwise(step)
        if op == "GatherND" and (rows := self._selected_rows(step)) is not None:
            return [rows]
        if op != "ScatterND":
            step[1] = choose(g, is_any, step[1], _SAFE_OPERANDS[op])
            return otherwise(step)
        step[0] = before = compact(g, step[0])
        (after, before), _ = align(g, [*otherwise(step), before], [range(before.rank)] * 2)
        return [choose(g, is_any, after, before)]

    def _selected_rows(self, step: Step) -> Tensor | None:
        """`x[mask]` as one Gather. ONNX Runtime 1.30 cannot capture a GatherND."""
        g, turn = step.g, step[1].op
        if turn is None or turn.op_type != "Transpose" or turn.inputs[0] not in self._lists:
            return None
        (selector, places), x = self._lists[turn.inputs[0]], compact(g, step[0])
        rank = selector.rank
        is_turned = step[1].shape == (*places.shape, rank) != (rank, rank)
        if not is_turned or step.attribute("batch_dims") or x.shape[:rank] != selector.shape:
            return None
        if not all_equal(g, list(zip(x.dims, selector.dims, strict=False))):
            return None
        return g.emit("Gather", [view(g, x, dims := [*places.dims, *x.dims[rank:]]), places], dims)


def _every_position(g: Graph, x: Tensor) -> tuple[Tensor, Tensor]:
    """For each element of the allocation, the selected one that it stands for; and whether there is any."""
    count = prod(x.shape)
    is_selected = view(g, mask(g, g.cast(x, BOOL), None, 0), [count])
    weights = g.cast(is_selected, FLOAT)
    first = g.emit("ArgMax", [weights], [], INT64, axis=0, keepdims=0)
    places = g.math("Where", is_selected, positions(g, count), first)
    return places, g.math("Less", 0, g.emit("Gather", [weights, first], []))
