"""Finds the small inputs whose values decide a branch or a size."""

import math
from collections.abc import Iterator

import onnx_ir as ir

from headrace.models.onnx.specialise.infer import subgraphs
from headrace.models.onnx.specialise.trace import inlined, is_dynamic

_LARGEST_GUARD = 16
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"

DECIDING = {
    **dict.fromkeys(["If", "ConstantOfShape", "BlackmanWindow", "HammingWindow", "HannWindow"], (0,)),
    **dict.fromkeys(["Range", "MelWeightMatrix"], (0, 1, 2, 3, 4)),
    **dict.fromkeys(["Reshape", "Expand", "Tile", "TopK", "OneHot", "Split", "Squeeze", "Unsqueeze"], (1,)),
    **dict.fromkeys(["Upsample", "AffineGrid", "CenterCropPad", "SplitToSequence", "CumSum", "Trilu"], (1,)),
    **dict.fromkeys([f"Reduce{name}" for name in _REDUCTIONS.split()], (1,)),
    **dict.fromkeys(["Slice", "Resize", "Col2Im", "DFT", "Pad"], (1, 2, 3, 4)),
    **dict.fromkeys(["MaxUnpool", "ConvTransposeWithDynamicPads", "Dropout"], (2,)),
    "STFT": (1, 3),
    "GroupQueryAttention": (6,),
}
"""The inputs that decide an operator's output shape, or that a GPU engine reads on the host."""


def find_guards(model: ir.Model) -> tuple[str, ...]:
    """Their names, in the model's order. An input is left out if what it decides also depends on larger data."""
    graph = inlined(model).graph
    large = {value for value in graph.inputs if value.const_value is None and not is_small(value)}
    reads: dict[ir.Node, list[ir.Value]] = {}
    waiting = list(_deciding(graph, large, reads))
    reached = set(waiting)
    while waiting:
        if (node := waiting.pop().producer()) is not None:
            waiting += (new := [value for value in reads.pop(node, ()) if value not in reached])
            reached.update(new)
    return tuple(value.name for value in graph.inputs if value.name and value in reached and value.const_value is None)


def is_small(value: ir.Value) -> bool:
    if not isinstance(value.type, ir.TensorType) or value.shape is None or value.dtype == ir.DataType.STRING:
        return False
    is_static = not any(is_dynamic(value, axis) for axis in range(len(value.shape)))
    return is_static and math.prod(value.shape.numpy()) <= _LARGEST_GUARD


def _deciding(graph: ir.Graph, large: set[ir.Value], reads: dict[ir.Node, list[ir.Value]]) -> Iterator[ir.Value]:
    """The deciding values that need no large data. Fills in the values that need some, and what each node reads."""
    for node in graph:
        indexes = DECIDING.get(node.op_type, ())
        deciding = [value for index, value in enumerate(node.inputs) if index in indexes and value is not None]
        if large.isdisjoint(deciding):
            yield from deciding
        read = [] if node.op_type in ("Shape", "Size") else [value for value in node.inputs if value is not None]
        for inner in subgraphs(node):
            large.update(inner.inputs)
            yield from _deciding(inner, large, reads)
            read.extend(inner.outputs)
        reads[node] = read
        if not large.isdisjoint(read):
            large.update(node.outputs)
