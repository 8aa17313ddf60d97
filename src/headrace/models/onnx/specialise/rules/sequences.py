"""Sequences whose length is known, which exporters use to split and stack. They are taken apart while tracing."""

from collections.abc import Sequence

import onnx_ir as ir

from headrace.models.onnx.specialise.masks import view
from headrace.models.onnx.specialise.moves import compact
from headrace.models.onnx.specialise.rules.slices import concatenate, split
from headrace.models.onnx.specialise.sizes import Size, at_sample
from headrace.models.onnx.specialise.step import Rule, Step
from headrace.models.onnx.specialise.tensors import NoRule, Op, Tensor

_MOST_ITEMS = 256


def _sequence(step: Step, items: Sequence[Tensor]) -> list[Tensor]:
    """The node is there for a reader that needs a real sequence, and is dropped otherwise."""
    op = Op("SequenceConstruct", items, []) if items else step.as_op()
    (result,) = step.g.add(op, [(ir.DataType.UNDEFINED, None)])
    result.items = list(items)
    return [result]


def _items(step: Step) -> list[Tensor]:
    if (items := step[0].items) is None:
        raise NoRule("reads a sequence whose length is not known")
    return list(items)


def _split_to_sequence(step: Step) -> list[Tensor]:
    g, axis = step.g, step.axis(0)
    x = compact(g, step[0], [axis])
    dim, lengths = x.dims[axis], step.sizes(1) if step.has(1) else [1]
    if not step.has(1) or step[1].rank == 0:
        (each,) = lengths
        count: Size = (dim + each - 1) // each
        if not 0 < at_sample(count) <= _MOST_ITEMS:
            raise NoRule("makes too many items")
        if each == 1:
            g.refuse([dim], "makes an item of each row")
        g.equate(count, at_sample(count))
        lengths = [*[each] * (at_sample(count) - 1), dim - each * (at_sample(count) - 1)]
    items = split(g, x, axis, lengths)
    if not step.has(1) and not step.attribute("keepdims", 1):
        items = [view(g, item, item.resized(axis)) for item in items]
    return _sequence(step, items)


def _insert(step: Step) -> list[Tensor]:
    items = _items(step)
    (position,) = step.constants(2) or [len(items)]
    if abs(position) > len(items) or len(items) >= _MOST_ITEMS:
        raise NoRule("makes too many items, or inserts beyond the end")
    items.insert(position, step[1])
    return _sequence(step, items)


def _concat_from_sequence(step: Step) -> list[Tensor]:
    items, stacks = _items(step), step.attribute("new_axis", 0)
    axis = range(items[0].rank + stacks)[step.attribute("axis")]
    if stacks:
        items = [view(step.g, item, [*item.dims[:axis], 1, *item.dims[axis:]]) for item in items]
    return [concatenate(step.g, items, axis)]


RULES: dict[str, Rule] = {
    "ConcatFromSequence": _concat_from_sequence,
    "SequenceAt": lambda step: [_items(step)[step.constants(1)[0]]],
    "SequenceConstruct": lambda step: _sequence(step, [step[index] for index in step.given()]),
    "SequenceEmpty": lambda step: _sequence(step, []),
    "SequenceInsert": _insert,
    "SequenceLength": lambda step: [step.g.constant(len(_items(step)))],
    "SplitToSequence": _split_to_sequence,
}
