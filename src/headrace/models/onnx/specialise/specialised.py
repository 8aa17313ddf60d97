"""A model rewritten for one bucket, with the program that says which requests it serves."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from headrace.errors import InputError, ModelError
from headrace.models.onnx.specialise.axes import find_selections
from headrace.models.onnx.specialise.export import SIZES, Export
from headrace.models.onnx.specialise.fold import whole
from headrace.models.onnx.specialise.program import OPERATIONS, Program
from headrace.models.onnx.specialise.sizes import Size, Sym
from headrace.models.onnx.specialise.tensors import Array, Tensor, Unsupported, needed
from headrace.models.onnx.specialise.trace import Member, Shape, Trace, inlined


@dataclass(frozen=True)
class Fit:
    """How one request runs in a bucket."""

    sizes: NDArray[np.int64] | None
    """The value of the model's extra input, if it has one."""
    output_shapes: dict[str, Shape | None]
    """The corner of each output that is real. None where the values decide the shape; such an output has no padding."""


@dataclass(frozen=True)
class Specialised:
    """A model with static shapes that gives the original's answer for every request that `fit` accepts."""

    model: ir.Model
    output_shapes: dict[str, Shape | None]
    masks: int
    _shapes: dict[str, Shape]
    _members: Sequence[Member]
    _program: Program
    _slots: Sequence[int]
    _outputs: Mapping[str, Sequence[int] | None]
    """Like `_slots`, places among the program's values."""

    @property
    def size_inputs(self) -> dict[str, tuple[Shape, np.dtype[Any]]]:
        """The inputs that follow the original's."""
        return {SIZES: ((len(self._slots),), np.dtype(np.int64))} if self._slots else {}

    def fit(self, true_shapes: Mapping[str, Shape]) -> Fit | None:
        """None if this bucket must not serve the request. The caller has checked the guards' values."""
        rounded = {name: list(shape) for name, shape in true_shapes.items()}
        arguments = []
        for name, axis in self._members:
            shape, bucket = rounded.get(name, []), self._shapes[name][axis]
            if axis >= len(shape) or not 0 < shape[axis] <= bucket:
                return None
            arguments.append(int(shape[axis]))
            shape[axis] = bucket
        if {name: tuple(shape) for name, shape in rounded.items()} != self._shapes:
            return None
        if (values := self._program.run(arguments)) is None:
            return None
        read = values.__getitem__
        sizes = [*map(read, self._slots)]
        shapes = {name: None if at is None else tuple(map(read, at)) for name, at in self._outputs.items()}
        # The runtime copies by these numbers, and a stored program may be damaged.
        limits = [
            pair
            for name, shape in shapes.items()
            for pair in zip(shape or (), self.output_shapes[name] or (), strict=True)
        ]
        if not all(
            isinstance(n, int) and 0 <= n <= most for n, most in [*limits, *((abs(n), 2**63 - 1) for n in sizes)]
        ):
            return None
        return Fit(np.array(sizes, np.int64) if sizes else None, shapes)

    def to_json(self) -> dict[str, Any]:
        """Everything but the model, as lists, dictionaries, strings and numbers."""
        return {
            "masks": self.masks,
            "inputs": {name: list(shape) for name, shape in self._shapes.items()},
            "output_shapes": {name: None if s is None else list(s) for name, s in self.output_shapes.items()},
            "members": [list(member) for member in self._members],
            "constants": [int(n) if isinstance(n, int) else float(n).hex() for n in self._program.constants],
            "steps": [[op, list(operands)] for op, operands in self._program.steps],
            "conditions": list(self._program.conditions),
            "slots": list(self._slots),
            "outputs": {name: None if at is None else list(at) for name, at in self._outputs.items()},
        }

    @classmethod
    def from_json(cls, model: ir.Model, data: Any) -> "Specialised":
        try:
            shapes = {name: _whole(shape) for name, shape in data["inputs"].items()}
            members = [(name, _whole([axis], len(shapes[name]))[0]) for name, axis in data["members"]]
            constants = [n if type(n) is int else float.fromhex(n) for n in data["constants"]]
            first = len(members) + len(constants)
            steps = [(op, _whole(operands, first + n)) for n, (op, operands) in enumerate(data["steps"])]
            for op, operands in steps:
                OPERATIONS[op](*[1] * len(operands))  # which checks its name and the number of operands
            end = first + len(steps)
            outputs = {name: None if at is None else _whole(at, end) for name, at in data["outputs"].items()}
            full = {name: None if shape is None else _whole(shape) for name, shape in data["output_shapes"].items()}
            if {name: len(at or ()) for name, at in outputs.items()} != {n: len(s or ()) for n, s in full.items()}:
                raise ValueError("its two lists of outputs differ")
            return cls(
                model,
                full,
                _whole([data["masks"]])[0],
                shapes,
                members,
                Program(constants, steps, _whole(data["conditions"], end)),
                _whole(data["slots"], end),
                outputs,
            )
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise ModelError(f"the stored sizes of a specialised model are damaged: {error!r}") from error


def _whole(values: Sequence[Any], limit: int = 2**63) -> tuple[int, ...]:
    if not all(type(value) is int and 0 <= value < limit for value in values):
        raise ValueError(f"expected whole numbers below {limit}")
    return tuple(values)


def specialise(
    model: ir.Model,
    shapes: Mapping[str, Shape],
    padded: Collection[Member] = (),
    guards: Mapping[str, Array] | None = None,
    sample: Mapping[str, Shape] | None = None,
    pause: Callable[[], None] = lambda: None,
) -> Specialised:
    """Rewrite `model` for the bucket `shapes`, in which the `padded` axes of a request may be shorter.

    Where sizes decide something, such as a branch or which side of an addition broadcasts, the result follows
    `sample`. Raises `Unsupported` if a padded axis cannot be masked. `model` is not changed.
    """
    if unknown := [(name, axis) for name, axis in padded if not 0 <= axis < len(shapes.get(name, ()))]:
        raise InputError(f"cannot pad {unknown[0]}, which is not an axis of an input")

    model = inlined(model)
    selections = find_selections(model, sample or shapes, set(padded), guards or {}, pause)

    def traced(ties: Sequence[int]) -> tuple[Trace, list[Tensor]]:
        trace = Trace(model, False, pause, ties, selections)
        trace.declare(shapes, sample or shapes, set(padded), guards or {})
        try:
            return trace, trace.run()
        except Unsupported as error:
            error.blames_sample = trace.g.unmet is not None
            raise

    trace, results = traced(())
    read = {size for tensor in needed(trace.g.ops, results)[1] for size in tensor.carried()}
    if len(set(map(trace.g.tied, read))) < len(read):
        # Axes turned out to be equal after each had got masks of its own. Known from the start, they share them.
        trace, results = traced([trace.g.root(number) for number in range(len(trace.members))])
    export = Export(trace, results, pause)
    outputs = {value.name or "": tensor for value, tensor in zip(model.graph.outputs, results, strict=True)}
    dims = [dim for tensor in results for dim in tensor.known_dims or ()]
    program, places = compile_sizes(trace.g.sizes, list(trace.g.conditions), [*export.slots, *dims])
    return Specialised(
        export.model,
        {name: None if tensor.known_dims is None else tensor.shape for name, tensor in outputs.items()},
        export.masks,
        {name: tuple(map(int, shape)) for name, shape in shapes.items()},
        trace.members,
        program,
        [places[size] for size in export.slots],
        {name: None if t.known_dims is None else [places[dim] for dim in t.dims] for name, t in outputs.items()},
    )


def compile_sizes(
    arguments: list[Size], conditions: list[Size], results: list[Size]
) -> tuple[Program, dict[Size, int]]:
    """The program, and the place of each size among its values."""
    found = dict.fromkeys(arguments)
    pending = [*conditions, *results]
    while pending:
        if (size := pending.pop()) not in found:
            # 2.0 and 2 share a place, which must hold the integer: it may be a dimension.
            found[whole(size)] = None
            pending += size.args if isinstance(size, Sym) else ()
    constants = [size for size in found if not isinstance(size, Sym)]
    steps = sorted((size for size in found if isinstance(size, Sym) and size.op != "input"), key=lambda size: size.id)
    places = {size: place for place, size in enumerate([*arguments, *constants, *steps])}
    listed = [(step.op, [places[arg] for arg in step.args]) for step in steps]
    return Program(constants, listed, [places[condition] for condition in conditions]), places
