"""Whether MIGraphX's GPU target would lose digits of a model's 64-bit values.

Up to 2.15 it computes int64, uint64, uint32 and float64 in float32, and later versions still do in a few operators. A
check on one request cannot show that, since the next may hold larger numbers. Token ids and masks are int64 too, so
the type alone cannot decide: what counts is where a rounded number ends up.
"""

from math import inf, prod

import numpy as np
import onnx_ir as ir

from headrace.models.onnx import screen
from headrace.models.onnx.specialise import LARGEST_READ
from headrace.models.onnx.specialise.infer import subgraphs

_EXACT = 2**24
"""float32 holds every integer up to this."""
_USUAL = 2**11
"""The size assumed of a length, an index, or an integer that was made from a float."""
_WIDE = {ir.DataType.INT64, ir.DataType.UINT64, ir.DataType.UINT32}
_SMALL = {ir.DataType.BOOL: 1, ir.DataType.INT8: 2**7, ir.DataType.UINT8: 2**8}
_SMALL |= {ir.DataType.INT16: 2**15, ir.DataType.UINT16: 2**16, ir.DataType.INT32: 2**31}


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ALWAYS_NARROWED = _names("MatMul Gemm Einsum Conv ArgMax ArgMin CumSum")
_UNTOUCHED = _names("Identity Cast Constant")
_MOVE_FIRST = _names(
    "Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile Slice Split Gather GatherElements GatherND Trilu Abs Neg "
    "ReduceMax ReduceMin ReduceSum CumSum Identity Cast"
)
"""Their other inputs are indices, axes or sizes, which are small or else out of range."""
_MOVE_ALL = _names("Concat Where Max Min Clip Pad")
_SUMS = _names("ReduceSum ReduceL1 CumSum")
_SCATTERS = _names("ScatterND ScatterElements")
_COMPARISONS = _names("Equal Less Greater LessOrEqual GreaterOrEqual")
_TAKE_ONLY_SIZES = _names("Shape Size ConstantOfShape Range Resize OneHot Sign")
_GIVE_INDICES = _names("Shape Size ArgMax ArgMin NonZero")


def narrowing(model: ir.Model, keeps_most: bool) -> str | None:
    """Where the first digits would be lost. `keeps_most` is whether only `_ALWAYS_NARROWED` operators round."""
    bounds: dict[ir.Value, float] = {}
    """The largest magnitude of each wide integer that is known to be one."""
    doubles: set[ir.Value] = set()
    rounded: set[ir.Value] = set()

    def note(value: ir.Value) -> None:
        tensor = ir.convenience.get_const_tensor(value)
        if (kind := value.dtype if tensor is None else tensor.dtype) == ir.DataType.DOUBLE:
            doubles.add(value)
        elif kind in _WIDE and tensor is None:
            bounds[value] = inf
        elif kind in _WIDE and tensor is not None:
            is_read = tensor.size <= LARGEST_READ or not isinstance(tensor, ir.ExternalTensor)
            bounds[value] = float(np.abs(tensor.numpy().astype(np.float64)).max(initial=0)) if is_read else inf

    def take_from_branches(value: ir.Value) -> None:
        """An If is met before its branches, so its results are looked at when they are read."""
        if (node := value.producer()) is None or node.op_type != "If":
            return
        for branch in subgraphs(node):
            take_from_branches(inner := branch.outputs[value.index() or 0])
            if inner in bounds:
                bounds[value] = max(bounds[inner], bounds.get(value, 0))
            for kind in (doubles, rounded):
                kind.update([value] * (inner in kind))

    for value in (*model.graph.inputs, *(v for graph in model.graphs() for v in graph.initializers.values())):
        note(value)
    for node, varying in screen.on_data(model.graph):
        op, inputs = node.op_type, [value for value in node.inputs if value is not None]
        for value in inputs:
            take_from_branches(value)
        rounds = op in _ALWAYS_NARROWED or not (keeps_most or op in _UNTOUCHED)
        if op == "Constant":
            note(node.outputs[0])
            continue
        to = node.attributes.get_int("to") if op == "Cast" else None
        has_double = op not in _TAKE_ONLY_SIZES and not doubles.isdisjoint(inputs)
        if has_double and rounds and varying:
            return f"{screen.label(node)} would compute float64 values in float32"
        if to == ir.DataType.DOUBLE or (has_double and to is None and op not in _COMPARISONS | _GIVE_INDICES):
            doubles.update(node.outputs)
        operands = _operands(node, inputs)
        large = [value for value in operands if bounds.get(value, 0) >= _EXACT]
        is_rounded = bool(large) and (rounds or not rounded.isdisjoint(large))
        # What is worked out from shapes alone is as small as they are.
        if (bound := _bound(node, operands, bounds, to)) is not None:
            bound = bound if varying or large else min(bound, _USUAL)
            bounds.update(dict.fromkeys(node.outputs, bound))
            if bound >= _EXACT and (rounds or is_rounded):
                rounded.update(node.outputs)
        if is_rounded and varying and not _tolerates(op, len(large), to):
            return f"{screen.label(node)} would round integers above 2^24, since it computes them in float32"
    for value in model.graph.outputs:
        take_from_branches(value)
    name = next((value.name for value in model.graph.outputs if value in rounded), None)
    return name and f"integers above 2^24 would be rounded to float32 on their way to {name!r}"


def _operands(node: ir.Node, inputs: list[ir.Value]) -> list[ir.Value]:
    """The inputs whose numbers reach its results."""
    if node.op_type in _TAKE_ONLY_SIZES:
        return []
    if node.op_type in _SCATTERS or node.op_type == "Pad":
        return [value for value in node.inputs[:3:2] if value is not None]
    if node.domain:  # The integers of a fused operator are lengths, positions, ids and masks.
        return []
    if node.op_type in ("LSTM", "GRU", "RNN", "ReverseSequence", "RotaryEmbedding", "TopK"):
        return inputs[:1]
    return inputs[:1] if node.op_type in _MOVE_FIRST or node.op_type.startswith("Reduce") else inputs


def _bound(node: ir.Node, operands: list[ir.Value], bounds: dict[ir.Value, float], to: int | None) -> float | None:
    """None if its results are not wide integers."""
    op = node.op_type
    if to is not None:
        source = operands[0]
        return bounds.get(source, _SMALL.get(source.dtype or ir.DataType.FLOAT, _USUAL)) if to in _WIDE else None
    if op in _GIVE_INDICES:
        return _USUAL
    if op in _COMPARISONS or not (known := [bounds[value] for value in operands if value in bounds]):
        return None
    if op == "Mod" and operands[1] in bounds:
        return bounds[operands[1]]
    if op in _SUMS and known[0] in _SMALL.values():  # Pixels or samples may fill their type, and there are many.
        return known[0] * float(_USUAL) ** _summed_axes(node)
    if op in ("Mul", "MatMul"):
        return prod(known) if all(known) else 0
    return inf if op in ("Pow", "BitShift") else sum(known) if op in ("Add", "Sub") else max(known)


def _summed_axes(node: ir.Node) -> int:
    """How many long axes a sum runs over. Two at most are taken to be long, as those of an image are."""
    if node.op_type == "CumSum":
        return 1
    given = node.inputs[1] if len(node.inputs) > 1 else None
    axes = None if given is None else ir.convenience.get_const_tensor(given)
    count = len(node.attributes.get_ints("axes", ())) if axes is None else axes.size
    return 1 if count == 1 else 2


def _tolerates(op: str, count: int, to: int | None) -> bool:
    """Whether a small result is still exact when `count` of the operands are rounded, and a large one only rounded."""
    if to is not None:
        return to in _WIDE or to in (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.BOOL)
    if op in _COMPARISONS or op in ("Add", "Sub"):
        return count == 1
    return op in _MOVE_FIRST | _MOVE_ALL | _SCATTERS or op == "Mul"
