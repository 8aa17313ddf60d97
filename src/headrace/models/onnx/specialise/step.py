"""One node of the original model, as a rule sees it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from headrace.models.onnx.specialise.graph import Graph
from headrace.models.onnx.specialise.moves import compact
from headrace.models.onnx.specialise.sizes import Size, Sym
from headrace.models.onnx.specialise.tensors import NoRule, Op, Tensor

AS_NUMBER = "uses its size as a number"


class Step:
    """A node with its traced inputs. A rule replaces those that it masks or moves, and then emits the node."""

    def __init__(self, g: Graph, node: ir.Node, inputs: list[Tensor | None]) -> None:
        self.g, self.node, self.inputs = g, node, inputs

    def __getitem__(self, index: int) -> Tensor:
        """An input as it is, perhaps with merged dimensions. Only a rule that ignores the order of rows may use it."""
        if index >= len(self.inputs) or (tensor := self.inputs[index]) is None:
            raise NoRule("lacks an input")
        return tensor

    def __setitem__(self, index: int, tensor: Tensor | None) -> None:
        self.inputs += [None] * (index + 1 - len(self.inputs))
        self.inputs[index] = tensor

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def given(self, *indices: int) -> list[int]:
        return [index for index in indices or range(len(self.inputs)) if self.has(index)]

    def compacted(self, index: int, *axes: int) -> Tensor:
        """An input with its real rows at the front of these axes, or of all."""
        self[index] = compact(self.g, self[index], axes or None)
        return self[index]

    def uses(self, output: int) -> bool:
        outputs = self.node.outputs
        return output < len(outputs) and bool(outputs[output].uses() or outputs[output].is_graph_output())

    def attribute(self, name: str, default: Any = None) -> Any:
        found = self.node.attributes.get(name)
        return default if found is None else found.value

    def axis(self, default: int, name: str = "axis") -> int:
        return range(self[0].rank)[int(self.attribute(name, default))]

    def sizes(self, index: int, attribute: str = "") -> list[Any]:
        """The elements of an input, or of the attribute that it was in older opsets. They may be expressions."""
        if not self.has(index):
            found = self.attribute(attribute, [])
            return [found] if isinstance(found, int | float) else list(found)
        if (data := self[index].read()) is None:
            raise NoRule("takes a size from a tensor's values")
        return list(data.ravel().tolist())

    def constants(self, index: int, attribute: str = "") -> list[Any]:
        values = self.sizes(index, attribute)
        if any(isinstance(value, Sym) for value in values):
            raise NoRule("takes a parameter from a padded size")
        return values

    def fixed(self, *indices: int) -> None:
        """These inputs are weights or parameters, which cannot be padded."""
        self.g.refuse([dim for index in self.given(*indices) for dim in self[index].dims], "has it in its parameters")

    def as_op(self) -> Op:
        node = self.node
        return Op(node.op_type, list(self.inputs), list(node.attributes.values()), node.domain, node.name)

    def emit(
        self,
        *shapes: Sequence[Size],
        dtypes: Sequence[ir.DataType] = (),
        attributes: Mapping[str, Any] | None = None,
    ) -> list[Tensor]:
        """The node on its present inputs. Outputs have the first input's type by default; None drops an attribute."""
        kept = list(self.node.attributes.values())
        if attributes:
            kept = [each for each in kept if each.name not in attributes]
            kept += ir.convenience.convert_attributes({k: v for k, v in attributes.items() if v is not None})
        op = self.as_op()
        op.attributes = kept
        types = [*dtypes, *[dtypes[-1] if dtypes else self[0].dtype] * len(shapes)]
        results = self.g.add(op, zip(types, shapes[: len(self.node.outputs)], strict=False))
        for tensor, value in zip(results, self.node.outputs, strict=False):
            tensor.name = value.name
        return results


Rule = Callable[[Step], Sequence[Tensor]]
