"""The graph that a trace writes, and what the trace has learned about its sizes.

Each tensor is allocated at its dimensions' values at the bucket. Its real data lies in the corner, except along a
merged dimension (see `sizes.merged`), and the rest may hold anything unless `fill` says otherwise.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from headrace.errors import HeadraceError
from headrace.models.onnx.specialise.sizes import (
    Size,
    Sym,
    at_bucket,
    at_most,
    at_sample,
    equal,
    factors,
    linear,
    merged,
    product,
)

Dims = tuple[Size, ...]
Array = NDArray[Any]
INT64, FLOAT, BOOL = ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.BOOL

LARGEST_READ = 128
"""No weight with more elements than this is ever read."""


class Unsupported(HeadraceError):
    """A model that cannot be specialised as asked. The message names the operator."""


class NoRule(Exception):
    """A use of an operator that its rule does not cover."""


class Rejected(NoRule):
    """Sizes that the operator does not accept, or on which engines disagree."""


@dataclass(eq=False, slots=True)
class Tensor:
    """A value of the new graph: an input, a weight, known `data`, or an output of `op`."""

    dtype: ir.DataType
    known_dims: Dims | None
    op: "Op | None" = None
    name: str | None = None
    weight: ir.TensorProtocol | None = None
    data: Array | None = None
    """Its elements. An array of objects holds at least one expression."""
    fill: tuple[Any, frozenset[int]] | None = None
    """What it holds where one of these axes is in its padding and all other axes are not."""
    span: tuple[Size, Size] | None = None
    """Its least and greatest real element, when it counts along an axis."""
    allocated: "Tensor | None" = None
    """The constant that it is at the bucket's size, if its corner is right at every size."""
    inferred: onnx.TypeProto | None = None
    """What is known of its type when its dimensions are not."""

    @property
    def dims(self) -> Dims:
        if self.known_dims is None:
            raise NoRule("reads a tensor whose shape is not known")
        return self.known_dims

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(at_bucket, self.dims))

    @property
    def rank(self) -> int:
        return len(self.dims)

    def read(self) -> Array | None:
        if self.data is None and self.weight is not None and self.weight.size <= LARGEST_READ:
            self.data = None if self.dtype == ir.DataType.STRING else self.weight.numpy()
        return self.data

    def carried(self) -> list[Sym]:
        """The expressions among its elements."""
        if self.data is None or self.data.dtype != object:
            return []
        return [item for item in self.data.flat if isinstance(item, Sym)]

    def resized(self, axis: int, *dims: Size) -> Dims:
        return (*self.dims[:axis], *dims, *self.dims[axis + 1 :])


@dataclass(eq=False, slots=True)
class Op:
    """A node of the new graph."""

    op_type: str
    inputs: Sequence[Tensor | None]
    attributes: Sequence[ir.Attr]
    domain: str = ""
    name: str | None = None
    outputs: list[Tensor] = field(default_factory=list)
    captured: Mapping[ir.Value, Tensor] = field(default_factory=dict)
    """What its subgraphs read from the enclosing graph."""
    is_mask: bool = False


class Graph:
    """Collects nodes, the conditions under which they are right, and what each input axis takes part in."""

    def __init__(self, opset: int, studying: bool) -> None:
        self.opset, self.studying = opset, studying
        self.ops: list[Op] = []
        self.where = ""  # the node that is being traced
        self.conditions: dict[Sym, None] = {}
        self.sizes: list[Size] = []  # of each input axis, by number
        self.obstacles: dict[int, str] = {}
        self.no_rules: dict[int, str] = {}
        self.memo: dict[Any, Any] = {}
        self._ties: dict[int, int] = {}
        self._allocated: set[Sym] = set()

    def constant(self, values: Any, dtype: ir.DataType = INT64) -> Tensor:
        """A tensor of numbers, or of expressions, which reach the device with each request."""
        data = np.asarray(values)
        if data.dtype != object or not any(isinstance(item, Sym) for item in data.flat):
            data = np.asarray(values, dtype.numpy())
        key = dtype, data.shape, tuple(data.flat) if data.dtype == object else data.tobytes()
        if key not in self.memo:
            self.memo[key] = Tensor(dtype, data.shape, data=data)
        tensor: Tensor = self.memo[key]
        return tensor

    def number(self, value: Any, dtype: ir.DataType) -> Tensor:
        """A scalar of any type, from a number or an integer expression."""
        return self.cast(self.constant(value), dtype) if isinstance(value, Sym) else self.constant(value, dtype)

    def add(self, op: Op, results: Iterable[tuple[ir.DataType, Sequence[Size] | None]]) -> list[Tensor]:
        op.outputs = [Tensor(dtype, None if dims is None else tuple(dims), op) for dtype, dims in results]
        for tensor in op.outputs:
            for dim in tensor.known_dims or ():
                if isinstance(dim, Sym) and dim not in self._allocated:
                    self.allocate(dim)
        self.ops.append(op)
        return op.outputs

    def allocate(self, dim: Sym) -> None:
        """A request fits only if it has rows on this dimension, and no more than the bucket has."""
        if not self.studying:
            if dim.bucket < 1:
                raise Rejected("is empty at the bucket's size")
            self.require(at_most(1, dim))
            self.require(at_most(dim, dim.bucket))
        elif any(factor.op != "input" for factor in factors(dim)[1]):
            self.depend([dim], "changes its size")
        self._allocated.add(dim)

    def emit(
        self,
        op_type: str,
        inputs: Sequence[Tensor],
        dims: Sequence[Size],
        dtype: ir.DataType | None = None,
        **attrs: Any,
    ) -> Tensor:
        """A node that the original does not have. Asking for the same one again gives the same tensor."""
        key = op_type, tuple(inputs), tuple(dims), repr(attrs)
        if key not in self.memo:
            op = Op(op_type, inputs, ir.convenience.convert_attributes(attrs))
            (self.memo[key],) = self.add(op, [(dtype or inputs[0].dtype, dims)])
        tensor: Tensor = self.memo[key]
        return tensor

    def math(self, op_type: str, *operands: Any) -> Tensor:
        """An elementwise node on tensors that are known to broadcast. Numbers take the type of the last tensor."""
        typed = [each for each in operands[op_type == "Where" :] if isinstance(each, Tensor)]
        dtype = typed[-1].dtype if typed else INT64
        tensors = [each if isinstance(each, Tensor) else self.number(each, dtype) for each in operands]
        dims: list[Size] = [1] * max(tensor.rank for tensor in tensors)
        for tensor in tensors:
            for axis, dim in enumerate(tensor.dims, -tensor.rank):
                if dim != 1 and not isinstance(dims[axis], Sym):
                    dims[axis] = dim
        return self.emit(op_type, tensors, dims, BOOL if op_type in ("Less", "Equal") else dtype)

    def cast(self, tensor: Tensor, dtype: ir.DataType) -> Tensor:
        return tensor if tensor.dtype == dtype else self.emit("Cast", [tensor], tensor.dims, dtype, to=int(dtype))

    def require(self, condition: Size, verb: str = "accepts only some of its sizes") -> None:
        if not at_sample(condition):
            raise Rejected("does not accept these sizes")
        if isinstance(condition, Sym):
            self.conditions[condition] = None
            self.depend([condition], verb)

    def decide(self, condition: Size, verb: str = "branches on its size") -> bool:
        """Go the sample's way, and serve only requests that go the same way."""
        taken = bool(at_sample(condition))
        self.require(condition if taken else equal(condition, 0), verb)
        return taken

    def equate(self, first: Size, second: Size) -> None:
        first, second = self.tied(first), self.tied(second)
        if first == second:
            return
        if at_sample(first) != at_sample(second):
            raise Rejected("does not accept these sizes")
        if isinstance(first, Sym) and isinstance(second, Sym) and first.op == second.op == "input":
            self.conditions[equal(first, second)] = None
            if first.bucket == second.bucket:
                self.tie(min(first.members), min(second.members))
            return
        terms = list(linear(first - second)[1])
        if self.studying and len(terms) == 1 and terms[0].op == "input":
            self.refuse(terms, "matches it with a fixed size")
        self.require(equal(first, second), "matches it with a computed size")

    def tie(self, first: int, second: int) -> None:
        low, high = sorted((self.root(first), self.root(second)))
        if low != high:
            self._ties[high] = low

    def root(self, member: int) -> int:
        while member in self._ties:
            member = self._ties[member]
        return member

    def tied(self, size: Size) -> Size:
        """The same size, with one name for all the input axes that must be equal."""
        if not isinstance(size, Sym) or not self._ties:
            return size
        if size.op == "input":
            return self.sizes[self.root(min(size.members))]
        if size.op in ("merged", "product"):
            return (merged if size.op == "merged" else product)(map(self.tied, size.args))
        if size.op != "sum":
            return size
        constant, terms = linear(size)
        total: Size = constant
        for term, coefficient in terms.items():
            total += coefficient * self.tied(term)
        return total

    def depend(self, sizes: Iterable[Any], verb: str) -> None:
        """Note that the rows along these dimensions are not independent."""
        if self.studying:
            self._blame(self.obstacles, sizes, verb)

    def refuse(self, sizes: Iterable[Any], verb: str) -> None:
        """These dimensions cannot be padded. A study goes on, to judge the other ones."""
        syms = [size for size in sizes if isinstance(size, Sym)]
        if syms and not self.studying:
            raise Unsupported(f"{self.where} {verb}")
        self._blame(self.obstacles, syms, verb)
        self._blame(self.no_rules, syms, verb)

    def _blame(self, reasons: dict[int, str], sizes: Iterable[Any], verb: str) -> None:
        for size in sizes:
            if isinstance(size, Sym):
                for member in size.members.difference(reasons):
                    reasons[member] = f"{self.where} {verb}"
