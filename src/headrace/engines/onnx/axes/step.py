"""What a rule sees of one node."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from headrace.engines.onnx.axes.dims import Dim, Product, element_count, lone_symbol, product, symbols
from headrace.engines.onnx.axes.groups import Groups

_MAX_VALUES = 1024
AS_NUMBER = "uses its size as a number"
_READ_UP_TO: dict[int, int] = {
    onnx.TensorProto.INT64: _MAX_VALUES,
    onnx.TensorProto.INT32: _MAX_VALUES,
    onnx.TensorProto.BOOL: _MAX_VALUES,
    onnx.TensorProto.FLOAT: 8,  # the scales of a Resize
}


class CannotJudge(ValueError):
    """The rule does not cover this use of the operator."""


@dataclass(frozen=True)
class Tensor:
    """What is known of a tensor.

    Every rule keeps this true for each group that it does not block: in the padded run, the tensor is that of the
    exact run with the last row of the group's factor repeated, or unchanged if it has no such factor. The only
    exception is an element of `values` that is itself a size.
    """

    shape: Sequence[Dim] | None
    values: NDArray[np.object_] | None = None
    """For small tensors: each element as a number, a Product, or None if unknown."""

    def carried(self) -> list[object]:
        return [] if self.values is None else list(self.values.flat)


def from_proto(proto: onnx.TensorProto) -> Tensor:
    shape = list(proto.dims)
    if proto.data_location == proto.EXTERNAL or prod(shape) > _READ_UP_TO.get(proto.data_type, -1):
        return Tensor(shape)
    return Tensor(shape, onnx.numpy_helper.to_array(proto).astype(object))


class Step:
    """One node and its inputs. Shapes and carried sizes that the rule does not ask for are blocked after it."""

    def __init__(self, node: onnx.NodeProto, inputs: list[Tensor | None], opset: int, groups: Groups) -> None:
        self.node = node
        self.opset = opset
        self.groups = groups
        self.where = f"{node.op_type} '{node.name or next(iter(node.output), '')}'"
        self._inputs = {index: tensor for index, tensor in enumerate(inputs) if tensor is not None}
        self._shapes_read: set[int] = set()
        self._values_read: set[int] = set()

    @property
    def given(self) -> list[int]:
        return list(self._inputs)

    def attribute(self, name: str, default: Any = None) -> Any:
        for attribute in self.node.attribute:
            if attribute.name == name:
                value = onnx.helper.get_attribute_value(attribute)
                return value.decode() if isinstance(value, bytes) else value
        return default

    def axis(self, default: int) -> int:
        """The `axis` attribute, as a non-negative axis of the first input."""
        return range(len(self.shape(0)))[int(self.attribute("axis", default))]

    def shape(self, index: int) -> list[Dim]:
        shape = self._inputs[index].shape
        if shape is None:
            raise CannotJudge
        self._shapes_read.add(index)
        return list(shape)

    def shape_only(self, index: int) -> list[Dim]:
        """For an input whose elements the operator never looks at."""
        self._values_read.add(index)
        return self.shape(index)

    def numbers(self, index: int, attribute: str = "") -> list[Any] | None:
        """A list that older opsets give as an attribute, with None for each element that is not a constant."""
        if index not in self._inputs:
            return self.attribute(attribute)  # type: ignore[no-any-return]
        return [None if isinstance(value, Product) else value for value in self._array(index).flat]

    def constants(self, index: int, attribute: str = "") -> list[int]:
        numbers = self.numbers(index, attribute) or []
        if None in numbers:
            raise CannotJudge
        return numbers

    def sizes(self, index: int) -> list[Dim | None]:
        self._values_read.add(index)
        return list(self._array(index).ravel())

    def fold(self, shape: Sequence[Dim], compute: Callable[..., Any], indices: Sequence[int] = (0,)) -> Tensor:
        """A result whose values are computed too, where the inputs at `indices` have any."""
        if all(self._inputs[index].values is None for index in indices):
            return Tensor(shape)
        if not all(map(_is_small, [shape, *(self._inputs[index].shape for index in indices)])):
            return Tensor(shape)
        self._values_read.update(indices)
        return Tensor(shape, np.asarray(compute(*map(self._array, indices)), object))

    def block(self, dims: Iterable[object], verb: str) -> None:
        self.groups.block(symbols(dims), f"{self.where} {verb}")

    def or_computed(self, size: Dim | None) -> Dim:
        return self.groups.computed() if size is None else size

    def resized(self, dim: Dim, verb: str) -> Dim:
        """A size that follows `dim` without being equal to it."""
        self.block([dim], verb)
        return self.groups.computed(lone_symbol(dim))

    def match(self, first: Dim, second: Dim) -> Dim:
        """The dimension that results where two have to agree."""
        if first == second:
            return first
        if isinstance(first, int) or isinstance(second, int):
            self.block([first, second], "matches it with a fixed size")
            return first if isinstance(first, int) else second
        if _pattern(first) == _pattern(second):
            pairs = list(zip(symbols([first]), symbols([second]), strict=True))
            for one, other in pairs:
                self.groups.tie(one, other, self.where)
            # The rows of one factor line up only if all the other factors are equal.
            differing = [pair for pair in pairs if pair[0] != pair[1]]
            if len(differing) == 1:
                one, other = differing[0]
                if first.factors.count(one) == 1:
                    self.block([Product(tuple(a for a, b in pairs if a == b))], "matches it inside another size")
                    return product(one | other if factor == one else factor for factor in first.factors)
        self.block([first, second], "matches it with a differently composed size")
        return self.groups.computed()

    def broadcast(self, *shapes: Sequence[Dim]) -> list[Dim]:
        result: list[Dim] = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis, dim in enumerate(shape, len(result) - len(shape)):
                if dim != 1:
                    result[axis] = dim if result[axis] == 1 else self.match(result[axis], dim)
        return result

    def block_unread(self) -> None:
        for index, tensor in self._inputs.items():
            if index not in self._shapes_read and tensor.shape:
                self.block(tensor.shape, "has it in a parameter")
            if index not in self._values_read and tensor.values is not None:
                self.block(tensor.carried(), AS_NUMBER)

    def _array(self, index: int) -> NDArray[np.object_]:
        tensor = self._inputs[index]
        if tensor.values is not None:
            return tensor.values
        if not _is_small(tensor.shape):
            raise CannotJudge
        return np.full(tensor.shape, None, object)  # type: ignore[arg-type]


Rule = Callable[[Step], list[Tensor]]


def _is_small(shape: Sequence[Dim] | None) -> bool:
    count = None if shape is None else element_count(shape)
    return count is not None and count <= _MAX_VALUES


def _pattern(dim: Product) -> list[int | None]:
    return [factor if isinstance(factor, int) else None for factor in dim.factors]
