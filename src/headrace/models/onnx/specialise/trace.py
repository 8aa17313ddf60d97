"""Walks the model once. Each node is folded, or rewritten by its rule, or kept as it is if no padding reaches it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from headrace.errors import InputError
from headrace.models.onnx.specialise.fold import fold
from headrace.models.onnx.specialise.graph import Graph
from headrace.models.onnx.specialise.infer import keep, values_read_inside
from headrace.models.onnx.specialise.moves import compact
from headrace.models.onnx.specialise.rules import RULES
from headrace.models.onnx.specialise.selections import Selections
from headrace.models.onnx.specialise.sizes import Size, Sym, input_size
from headrace.models.onnx.specialise.step import AS_NUMBER, Step
from headrace.models.onnx.specialise.tensors import FLOAT, INT64, Array, NoRule, Rejected, Tensor, Unsupported

Shape = tuple[int, ...]
Member = tuple[str, int]

_FIRST_OPSET = 7  # earlier ones broadcast by other rules
_LARGEST_SIZE = 2**24  # what a study assumes of any axis
_SIZING = {"ConstantOfShape", "Range"}
_SIZED_BY_LATER_INPUTS = {
    "CastLike",
    "Expand",
    "Reshape",
    "Resize",
    "Slice",
    "Split",
    "Tile",
}  # Their rules judge these.
_PLACEHOLDERS = {"none", "null", "unk", "unknown", "dynamic"}
_LITERALS = {"value_int": INT64, "value_ints": INT64, "value_float": FLOAT, "value_floats": FLOAT}


def inlined(model: ir.Model) -> ir.Model:
    """The model without functions. A copy shares its weights."""
    return InlinePass()(model.clone()).model if model.functions else model


def label(node: ir.Node) -> str:
    return f"{node.op_type} '{node.name or next((value.name for value in node.outputs if value.name), '')}'"


def is_dynamic(value: ir.Value, axis: int) -> bool:
    return value.shape is None or not isinstance(dim := value.shape[axis], int) or dim < 0


class Trace:
    """One walk over a model, in which the sizes of `members` are expressions and all other sizes are numbers."""

    def __init__(
        self,
        model: ir.Model,
        studying: bool,
        pause: Callable[[], None],
        ties: Sequence[int] = (),
        selections: Selections | None = None,
    ) -> None:
        """`ties` gives for each member the first one that an earlier trace found it to equal."""
        self._ties, self.selections = ties, selections
        self.model, self._pause = inlined(model), pause
        self.g = Graph(self.model.opset_imports, studying)
        self.members: list[Member] = []
        self.inputs: dict[ir.Value, Tensor] = {}
        self.together: dict[tuple[Size, ...], str] = {}  # a study's note of the dimensions that share a tensor
        self._tensors: dict[ir.Value, Tensor] = {}
        self._table: dict[Any, Sym] = {}

    def declare(
        self,
        shapes: Mapping[str, Shape],
        sample: Mapping[str, Shape],
        padded: Collection[Member] | None,
        guards: Mapping[str, Array],
    ) -> None:
        """Set up the inputs. `padded` is None for every dynamic axis. A default that is not overridden is a weight."""
        for value in self.model.graph.inputs:
            name = value.name or ""
            if name in shapes or name in guards:
                shape = tuple(map(int, shapes[name] if name in shapes else np.shape(guards[name])))
                true = tuple(map(int, sample.get(name, shape)))
                _check(value, shape, true)
                dims: list[Size] = list(shape)
                for axis in range(len(shape)):
                    is_free = value.shape is not None and is_dynamic(value, axis)  # or else the rank may change too
                    wanted = is_free if padded is None else (name, axis) in padded
                    if wanted and name not in guards:
                        dims[axis] = self._member(value, axis, shape[axis], true[axis])
                self.inputs[value] = Tensor(value.dtype or ir.DataType.UNDEFINED, tuple(dims), name=name)
            elif value.const_value is not None:
                continue
            elif isinstance(value.type, ir.TensorType):
                raise InputError(f"no shape is given for input {name!r}")
            if not isinstance(value.type, ir.TensorType):
                self.inputs[value] = Tensor(ir.DataType.UNDEFINED, None, name=name)
            tensor = self._tensors[value] = self.inputs[value]
            if name in guards:
                self._tensors[value] = self.g.constant(guards[name], tensor.dtype)
            self.together.setdefault(tensor.known_dims or (), f"input '{name}'")

    def _member(self, value: ir.Value, axis: int, bucket: int, sample: int) -> Size:
        name, studying = value.name or "", self.g.studying
        if not is_dynamic(value, axis):
            raise InputError(f"axis {axis} of input {name!r} has a fixed size, so it cannot be padded")
        if bucket < 2 and not studying:
            return bucket
        if sample == 0 and not studying:
            raise Unsupported(f"axis {axis} of input {name!r} is empty")
        number = frozenset([len(self.members)])
        self.members.append((name, axis))
        dim = None if value.shape is None else value.shape[axis]
        title = dim.value or "" if isinstance(dim, ir.SymbolicDim) else ""
        self.g.names.append(title if any(map(str.isalpha, title)) and title.lower() not in _PLACEHOLDERS else None)
        self.g.sizes.append(input_size(self._table, number, bucket, sample, _LARGEST_SIZE if studying else bucket))
        if self._ties:
            self.g.equate(self.g.sizes[self._ties[len(self.members) - 1]], self.g.sizes[-1])
        return self.g.tied(self.g.sizes[-1])

    def run(self) -> list[Tensor]:
        """The outputs. Outside a study, their real data is in the corner."""
        outputs = self._walk(self.model.graph)
        for index, value in enumerate(self.model.graph.outputs):
            self.g.where = f"output '{value.name}'"
            if outputs[index].items is not None:
                self.g.refuse(outputs[index].expressions(), "is a sequence")
            if outputs[index].known_dims is not None and not self.g.studying:
                outputs[index] = compact(self.g, outputs[index])
        return outputs

    def _walk(self, graph: ir.Graph) -> list[Tensor]:
        for value in graph.initializers.values():
            if value not in self._tensors and value.const_value is not None:
                self._tensors[value] = _weight(value.const_value, value.name)
        visit = self._visit if self.selections is None else partial(self.selections.visit, self._visit, self._table)
        for node in graph:
            self._pause()
            self.g.where = where = label(node)
            step = Step(self.g, node, [None if value is None else self._read(value) for value in node.inputs])
            for value, tensor in zip(node.outputs, visit(step), strict=False):
                self._tensors[value] = tensor
                if self.g.studying:
                    self.together.setdefault(tensor.known_dims or (), where)
        return [self._read(value) for value in graph.outputs]

    def _read(self, value: ir.Value) -> Tensor:
        if value not in self._tensors:
            raise Unsupported(f"{self.g.where} reads {value.name!r}, which nothing before it defines")
        return self._tensors[value]

    def _visit(self, step: Step) -> list[Tensor]:
        g, node, inputs = self.g, step.node, list(step.inputs)
        op = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
        if op == "Constant" and (constant := self._constant(node)) is not None:
            return [constant]
        captured = {value: self._tensors[value] for value in values_read_inside(node) if value in self._tensors}
        if op == "If" and (condition := step[0].read()) is not None and condition.size == 1:
            if step[0].carried():  # A study sees one branch, and the other may mix any rows that it can reach.
                g.depend([*step[0].carried(), *_expressions(captured.values())], "branches on a size")
            return self._walk(step.attribute("then_branch" if g.decide(condition.item()) else "else_branch"))
        problem: Exception = NoRule("has no mask rule")
        if g.opset >= _FIRST_OPSET:
            if (folded := fold(step)) is not None:
                return folded
            try:
                if op in RULES:
                    results = list(RULES[op](step))
                    if g.studying and op not in _SIZING and results[0].data is None:
                        self._note_numbers(op, inputs)
                    if not any(map(step.uses, range(len(results), len(node.outputs)))):
                        return results
                    problem = NoRule(f"has no mask rule for its output {len(results)}")
            except NoRule as error:
                problem = error
            except (ValueError, LookupError, ArithmeticError, TypeError):  # ranks or attributes that do not fit
                problem = Rejected("does not accept these shapes")
        step.inputs = inputs
        padded = _expressions([*filter(None, inputs), *captured.values()])
        g.refuse(padded, str(problem))
        return keep(step, captured, not padded and not isinstance(problem, Rejected))

    def _note_numbers(self, op: str, inputs: list[Tensor | None]) -> None:
        for index, tensor in enumerate(inputs):
            if tensor is not None and not (index and op in _SIZED_BY_LATER_INPUTS):
                self.g.depend(tensor.carried(), AS_NUMBER)

    def _constant(self, node: ir.Node) -> Tensor | None:
        for name, attribute in node.attributes.items():
            if name == "value":
                return _weight(attribute.value, None)
            if name in _LITERALS:
                return self.g.constant(attribute.value, _LITERALS[name])
        return None


def _weight(tensor: ir.TensorProtocol, name: str | None) -> Tensor:
    return Tensor(tensor.dtype, tuple(tensor.shape.numpy()), name=name, weight=tensor)


def _expressions(tensors: Collection[Tensor]) -> list[Sym]:
    return [size for tensor in tensors for size in tensor.expressions()]


def _check(value: ir.Value, shape: Shape, sample: Shape) -> None:
    if len(sample) != len(shape) or any(not 0 <= true <= size for true, size in zip(sample, shape, strict=True)):
        raise InputError(f"the sample's shape {sample} of input {value.name!r} does not fit into {shape}")
    declared = value.shape
    if declared is not None and (
        len(declared) != len(shape) or any(not is_dynamic(value, a) and declared[a] != n for a, n in enumerate(shape))
    ):
        raise InputError(f"input {value.name!r} is declared as {declared}, and cannot have the shape {shape}")
