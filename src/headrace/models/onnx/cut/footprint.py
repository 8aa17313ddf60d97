"""The memory that a piece would take at given sizes, worked out without running it."""

from collections.abc import Mapping
from itertools import accumulate
from math import prod

import onnx_ir as ir

from headrace.models.onnx.load import parse
from headrace.models.onnx.specialise.sizes import Size
from headrace.models.onnx.specialise.specialised import compile_sizes
from headrace.models.onnx.specialise.tensors import Tensor, needed
from headrace.models.onnx.specialise.trace import Trace
from headrace.shapes.specs import Shape

_LARGEST_SAMPLE = 2048
"""A trace makes constants of its sample's sizes."""


class Footprint:
    """The bytes of each tensor as expressions over the inputs' sizes. One whose shape is not known counts as none."""

    def __init__(self, model: bytes, shapes: Mapping[str, Shape]) -> None:
        trace = Trace(ir.from_proto(parse(model, "a piece")), True, lambda: None)
        declared = {value.name: value.shape or () for value in trace.model.graph.inputs}
        sample = {
            name: tuple(
                dim if isinstance(dim, int) else max(1, min(size, _LARGEST_SAMPLE))
                for size, dim in zip(shape, declared[name], strict=True)
            )
            for name, shape in shapes.items()
        }
        trace.declare(sample, sample, None, {})
        ops, live = needed(trace.g.ops, outputs := trace.run())
        made = {tensor: 0 for tensor in live if tensor.allocated is not None}
        made |= {tensor: step for step, op in enumerate(ops) for tensor in op.outputs}
        last = {tensor: step for step, op in enumerate(ops) for tensor in op.inputs} | dict.fromkeys(outputs, len(ops))
        tensors: list[Tensor] = [tensor for tensor in made if tensor.known_dims is not None and tensor.dtype]
        self.is_complete = len(tensors) == len(made)
        dims: list[Size] = [dim for tensor in tensors for dim in tensor.dims]
        self._program, places = compile_sizes(trace.g.sizes, [], dims)
        self._members, self._steps = trace.members, len(ops) + 2
        self._tensors = [
            (made[t], last.get(t, made[t]) + 1, t.dtype.itemsize, [places[dim] for dim in t.dims]) for t in tensors
        ]

    def peak(self, shapes: Mapping[str, Shape]) -> float:
        """The most bytes that are alive at once."""
        if (values := self._program.run([max(1, shapes[name][axis]) for name, axis in self._members])) is None:
            return float("inf")  # a size overflowed
        changes = [0.0] * self._steps
        for first, end, itemsize, places in self._tensors:
            nbytes = itemsize * prod(max(0, values[place]) for place in places)
            changes[first] += nbytes
            changes[end] -= nbytes
        return max(accumulate(changes))
