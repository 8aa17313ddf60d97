"""The values and nodes of the graph that a trace writes.

Each tensor is allocated at its dimensions' values at the bucket. Its real data lies in the corner, except along a
merged dimension (see `sizes.merged`), and the rest may hold anything unless `fill` says otherwise.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from headrace.errors import RewriteError
from headrace.models.onnx.specialise.sizes import (
    Size,
    Sym,
    at_bucket,
)

Dims = tuple[Size, ...]
Array = NDArray[Any]
INT64, FLOAT, BOOL = ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.BOOL

LARGEST_READ = 128
"""No weight with more elements than this is ever read."""


class Unsupported(RewriteError):
    """A model that cannot be specialised as asked. The message names the operator."""


class NoRule(Exception):
    """A use of an operator that its rule does not cover."""


class Rejected(NoRule):
    """Sizes that the operator does not accept, or on which engines disagree."""


class Counts(NamedTuple):
    """The real elements of a tensor that is linear in its own position."""

    first: Size
    steps: Dims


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
    counts: Counts | None = None
    items: "list[Tensor] | None" = None
    """Those of a sequence."""
    allocated: "Tensor | None" = None
    """The constant that it is at the bucket's size, if its corner is right at every size."""
    inferred: onnx.TypeProto | None = None
    """What is known of its type when its dimensions are not."""
    lost_at: str | None = None
    """The first node on the way to it whose output has no known dimensions."""

    @property
    def dims(self) -> Dims:
        if self.known_dims is None:
            raise NoRule("reads a tensor whose shape is not known" + (f" after {self.lost_at}" if self.lost_at else ""))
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

    def expressions(self) -> list[Sym]:
        """Everything about it that depends on the request's sizes."""
        found = [dim for dim in self.known_dims or () if isinstance(dim, Sym)] + self.carried()
        return found + [size for item in self.items or () for size in item.expressions()]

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


def needed(ops: list[Op], outputs: list[Tensor]) -> tuple[list[Op], dict[Tensor, None]]:
    """The nodes and tensors that the outputs depend on."""
    live, kept = dict.fromkeys(outputs), []
    for op in reversed(ops):
        if any(tensor in live for tensor in op.outputs):
            kept.append(op)
            live.update(dict.fromkeys([*filter(None, op.inputs), *op.captured.values()]))
    return kept[::-1], live
