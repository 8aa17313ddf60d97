"""What the nodes further on ask of a value. One walk from the outputs back finds it all."""

import onnx_ir as ir

from headrace.models.onnx.capturable import SIZES
from headrace.models.onnx.cut.dependence import is_heavy
from headrace.models.onnx.specialise.guards import DECIDING

_GROWING = {"Range", "ConstantOfShape", "Expand", "Tile"}
_ASSEMBLING = {"Concat", "Unsqueeze", "Squeeze", "Reshape", "Identity", "Where", "Equal"}
_ONE_OPERAND = {"Unsqueeze", "Squeeze", "Reshape"}
_ROUNDING = {"Ceil", "Floor", "Round"}
_COUNTING = {*_ASSEMBLING, "Cast", "Clip", "Max", "Add", "Mul", "Gather", "Slice", "CumSum", "ReduceSum", "ReduceMax"}
_SELECTING = {"NonZero", "Compress", "NonMaxSuppression"}
_LOGIC = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "And", "Or", "Not", "Cast", "Expand", "Unsqueeze"}
_LONGEST_COUNT = 12


class Hints:
    """Facts about the uses of values, for the whole model."""

    def __init__(self, model: ir.Model) -> None:
        self.sizes: dict[ir.Value, ir.Node] = {}
        """The numbers from which a shape is put together, each with a node that makes a tensor of that shape."""
        self.deciding: set[ir.Value] = set()
        """All that a bucket must work out in order to know a shape or a branch."""
        self.thresholds: set[ir.Node] = set()
        """The nodes that only make a mask for others to select by."""
        self.before_selection: set[ir.Node] = set()
        """The nodes from which only light ones lead to a selection."""
        for node in reversed(list(model.graph.all_nodes())):
            self._note_deciding(node)
            if node.op_type in _GROWING:
                self.sizes.update(dict.fromkeys(_inputs(node, SIZES[node.op_type]), node))
            if node.op_type in _ASSEMBLING and node.outputs[0] in self.sizes:
                operands = _inputs(node, (0,) if node.op_type in _ONE_OPERAND else range(len(node.inputs)))
                self.sizes.update(dict.fromkeys(operands, self.sizes.pop(node.outputs[0])))
            users = [user for value in node.outputs for user in value.consumers()]
            if node.op_type in _SELECTING or not (self.before_selection.isdisjoint(users) or is_heavy(node)):
                self.before_selection.add(node)
            if (
                node.op_type in _LOGIC
                and users
                and all(user.op_type in _SELECTING or user in self.thresholds for user in users)
            ):
                self.thresholds.add(node)
        self.counting = {node for size in self.sizes for node in _since_rounding(size, _LONGEST_COUNT)}
        """The nodes from a rounding to a size, as from predicted durations to a number of frames."""

    def _note_deciding(self, node: ir.Node) -> None:
        self.deciding.update(_inputs(node, DECIDING.get(node.op_type, ())))
        if node.op_type not in ("Shape", "Size") and not self.deciding.isdisjoint(node.outputs):
            self.deciding.update(filter(None, node.inputs))


def _inputs(node: ir.Node, positions: "tuple[int, ...] | range") -> list[ir.Value]:
    return [value for index, value in enumerate(node.inputs) if value is not None and index in positions]


def _since_rounding(value: ir.Value | None, steps: int) -> list[ir.Node]:
    if value is None or (node := value.producer()) is None or not steps:
        return []
    if node.op_type in _ROUNDING:
        return [node]
    earlier = _since_rounding(node.inputs[0], steps - 1) if node.op_type in _COUNTING else []
    return earlier and [*earlier, node]
