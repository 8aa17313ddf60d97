"""Finds the small inputs whose values decide a branch or a size."""

import math

import onnx_ir as ir

from headrace.models.onnx.specialise.infer import subgraphs
from headrace.models.onnx.specialise.trace import inlined, is_dynamic

_LARGEST_GUARD = 16
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"

_DECIDING = {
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

_Sources = frozenset[str] | None
"""The small inputs that a value is computed from, besides constants and shapes. None if it needs other data too."""


def find_guards(model: ir.Model) -> tuple[str, ...]:
    """Their names, in the model's order. An input is left out if what it decides also depends on larger data."""
    graph = inlined(model).graph
    sources: dict[ir.Value, _Sources] = {
        value: frozenset([value.name or ""]) if _is_small(value) else None
        for value in graph.inputs
        if value.const_value is None
    }
    found: set[str] = set()
    _walk(graph, sources, found)
    return tuple(value.name for value in graph.inputs if value.name is not None and value.name in found)


def _is_small(value: ir.Value) -> bool:
    if not isinstance(value.type, ir.TensorType) or value.shape is None or value.dtype == ir.DataType.STRING:
        return False
    is_static = not any(is_dynamic(value, axis) for axis in range(len(value.shape)))
    return is_static and math.prod(value.shape.numpy()) <= _LARGEST_GUARD


def _walk(graph: ir.Graph, sources: dict[ir.Value, _Sources], found: set[str]) -> None:
    def of(*values: ir.Value | None) -> _Sources:
        each = [sources.get(value, frozenset()) for value in values if value is not None]
        return None if None in each else frozenset().union(*filter(None, each))

    for node in graph:
        found |= (
            of(*(node.inputs[index] for index in _DECIDING.get(node.op_type, ()) if index < len(node.inputs))) or set()
        )
        read = [] if node.op_type in ("Shape", "Size") else list(node.inputs)
        for inner in subgraphs(node):
            sources.update(dict.fromkeys(inner.inputs))
            _walk(inner, sources, found)
            read.extend(inner.outputs)
        sources.update(dict.fromkeys(node.outputs, of(*read)))
