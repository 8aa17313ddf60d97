"""The graph that a trace writes, and what the trace has learned about its sizes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from headrace.models.onnx.specialise.sizes import (
    Size,
    Sym,
    at_most,
    at_sample,
    equal,
    factors,
    linear,
    merged,
    product,
)
from headrace.models.onnx.specialise.tensors import BOOL, INT64, Op, Rejected, Tensor, Unsupported


class Graph:
    """Collects nodes, the conditions under which they are right, and what each input axis takes part in."""

    def __init__(self, opsets: Mapping[str, int], studying: bool) -> None:
        self.opsets, self.opset, self.studying = opsets, opsets.get("", 0), studying
        self.ranges: dict[Tensor, str] = {}  # tensors that hold their own positions, with the node that made each
        self.ops: list[Op] = []
        self.where = ""  # the node that is being traced
        self.conditions: dict[Sym, None] = {}
        self.sizes: list[Size] = []  # of each input axis, by number
        self.names: list[str | None] = []  # that the model declares for them, where it means something
        self.obstacles: dict[int, str] = {}
        self.no_rules: dict[int, str] = {}
        self.unmet: frozenset[int] | None = None  # once the sample fails a condition, the input axes in it, if any
        self.memo: dict[Any, Any] = {}
        self._ties: dict[int, int] = {}
        self._sums: dict[Sym, Sym] = {}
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
        else:
            self.depend([factor for factor in factors(dim)[1] if factor.op != "input"], "changes its size")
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
            self.unmet = self.unmet or (condition.members if isinstance(condition, Sym) else frozenset())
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
        constant, terms = linear(first - second)
        if not constant and len(terms) == 2 and not sum(terms.values()) and all(term.op == "input" for term in terms):
            one, twin = terms  # as in past + length = other past + length
            self.conditions[equal(one, twin)] = None
            if one.bucket == twin.bucket:
                self.tie(min(one.members), min(twin.members))
            return
        if self.studying and len(terms) == 1 and all(term.op == "input" for term in terms):
            self.refuse(terms, "matches it with a fixed size")
        self.require(equal(first, second), "matches it with a computed size")
        for size, other in ((first, second), (second, first)):
            # Two sums that equal one input, as each layer's past + length equals the mask's length, equal each other.
            if isinstance(size, Sym) and size.op == "input" and isinstance(other, Sym) and other.op == "sum":
                self.equate(self._sums.setdefault(size, other), other)

    def are_namesakes(self, members: Iterable[int]) -> bool:
        """Whether the model declares that these input axes have one size."""
        names = {self.names[member] for member in members}
        return len(names) == 1 and None not in names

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
