"""The carried values of a model: their first shapes, what a step does to each, and what a step's feed must have."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from headrace.backends.protocol import Backend
from headrace.errors import InputError, RewriteError
from headrace.runtime.intake import Intake
from headrace.runtime.request import Want, on_host
from headrace.runtime.state.forms import Forms
from headrace.runtime.state.pairing import Pairs
from headrace.shapes.flow import Branch, Flow, Update
from headrace.shapes.specs import Array, Shape, Spec, format_names

_LENGTH = re.compile(r"past|seq|len|time|frame|cache", re.IGNORECASE)
_MOST_SHAPES = 4096
_LARGEST_OFFSET = 4
"""Some models count their positions from 2, not from 0."""


class Kind:
    """The steps of one carry whose fed inputs have the same shapes, which have been checked."""

    def __init__(self, carry: "Carry", key: Hashable, shapes: Sequence[Shape], nbytes: int) -> None:
        self.carry, self.key, self.shapes, self.nbytes = carry, key, shapes, nbytes

    def arrays(self, parts: Sequence[bytes]) -> list[Array]:
        return [np.ndarray(*each) for each in zip(self.shapes, self.carry.intake.dtypes, parts, strict=True)]


class Carry:
    """One set of pairs, which all the states that were made with it share."""

    def __init__(self, pairs: Pairs, backend: Backend, intake: Intake) -> None:
        traits = backend.traits
        self.names, self.outputs = tuple(pairs), tuple(pairs.values())
        self.specs = [intake.specs[name] for name in pairs]
        self.dtypes = [np.dtype(spec.dtype) for spec in self.specs]
        self.intake = intake.with_optional(pairs)
        """Of a step's feed. Its `names` are the inputs that each step is fed."""
        given = (*self.intake.names, *self.names)
        self.order = [given.index(name) for name in intake.names] if len(given) == len(intake.names) else None
        """For each of the model's inputs, its place among the fed and then the carried. None if one is optional."""
        self.positions = dict.fromkeys(intake.names.index(name) for name in pairs if name in intake.names).keys()
        """Of the carried inputs among the model's, in order."""
        self.kinds: dict[Hashable, Kind] = {}
        results = tuple(name for name in traits.output_names if name not in self.outputs)
        self.wants = {"host": Want(results, results, ()), "device": Want(results, (), results)}
        flow = Flow()
        with suppress(RewriteError):
            if traits.rewriter is not None:
                flow = traits.rewriter.flow({name: output for name, output in pairs.items() if output is not None})
        self._ways: list[list[tuple[Branch, Update]]] = [
            [(branch, update) for branch, update in flow.updates.get(name, ()) if self._is_fed(branch)]
            if output is not None
            else [({}, "keep")]
            for name, output in pairs.items()
        ]
        self.tables = [
            (branch, self.intake.names.index(name), valid)
            for branch, name, valid in flow.tables
            if self._is_fed([name, *branch])
        ]
        self.longest = flow.longest
        branches = [branch for ways in self._ways for branch, _ in ways]
        self.switches = [i for i, name in enumerate(self.intake.names) if any(name in branch for branch in branches)]
        """The fed inputs whose values decide the updates."""
        self._updates: dict[tuple[bool, ...], tuple[Update, ...]] = {}
        growing = [next((way for _, way in ways if isinstance(way, int)), None) for ways in self._ways]
        self.forms = Forms(self.dtypes, growing, [not ways for ways in self._ways])
        self._lengths = [set() if axis is None else {axis} for axis in growing]
        self._example: Mapping[str, Any] = {}
        if traits.opaque:
            self._learn_from_example(backend, traits.opaque.example)

    def _is_fed(self, names: Iterable[str]) -> bool:
        return all(name in self.intake.names for name in names)

    def _learn_from_example(self, backend: Backend, example: Mapping[str, Any]) -> None:
        self._example = example
        for name, output, lengths in zip(self.names, self.outputs, self._lengths, strict=True):
            if output is not None:
                sizes = zip(example[name].shape, backend.rehearse(example, [output])[0].shape, strict=False)
                lengths.update(axis for axis, (before, after) in enumerate(sizes) if before != after)

    def _takes(self, branch: Branch, values: Sequence[Any]) -> bool:
        names = self.intake.names
        return all(on_host(values[names.index(name)]).all() == is_true for name, is_true in branch.items())

    def updates(self, values: Sequence[Any]) -> tuple[Update, ...]:
        """What a step with these fed values does to each carried one."""
        key = tuple([bool(on_host(values[index]).all()) for index in self.switches])
        if key not in self._updates:
            self._updates[key] = tuple(
                next((update for branch, update in ways if self._takes(branch, values)), "replace")
                for ways in self._ways
            )
        return self._updates[key]

    def written(self, values: Sequence[Any]) -> dict[int, str]:
        """The index and the output of each carried value that such a step changes."""
        pairs = enumerate(zip(self.outputs, self.updates(values), strict=True))
        return {index: name for index, (name, update) in pairs if name is not None and update != "keep"}

    def kind(self, key: Hashable, values: Sequence[Any]) -> Kind:
        """Without a key for the values' shapes they are not all arrays, and converting them has checked them."""
        shapes, intake = [getattr(value, "shape", ()) for value in values], self.intake
        if key is None:
            return Kind(self, None, shapes, sum(getattr(value, "nbytes", 0) for value in values))
        if len(self.kinds) >= _MOST_SHAPES:
            self.kinds = {}
        self.kinds[key] = kind = Kind(self, key, shapes, intake.check(intake.required, shapes))
        return kind

    def check_indices(self, values: Sequence[Any]) -> None:
        """A GPU reads zeros past the end of a table, and they would stay in the state."""
        for branch, index, valid in self.tables:
            if type(array := values[index]) is np.ndarray and array.size:
                numbers = array.ravel().tolist()
                for number in (min(numbers), max(numbers)):
                    if number not in valid and self._takes(branch, values):
                        raise InputError(
                            f"input {self.intake.names[index]!r} has the value {number}, but the model's table for it "
                            f"has only 0 to {valid.stop - 1}; the state is as it was"
                        )

    def nears_last_position(self, carried: Sequence[Shape], fed: Sequence[Shape]) -> bool:
        """Whether a step may pass the end of a table of positions that the model counts itself."""
        past = max(
            (shape[axis] for shape, axes in zip(carried, self._lengths, strict=True) for axis in axes), default=0
        )
        new = min((shape[1] for shape in fed if len(shape) > 1), default=1)
        return self.longest is not None and past + new > self.longest - _LARGEST_OFFSET

    def first_shapes(self, fed: Sequence[Shape] = ()) -> tuple[Shape, ...]:
        """Of a new state, for a step whose fed inputs have these shapes. Without them, for a batch of one."""
        sizes: dict[object, int] = {}
        batch, example_batch = None, None
        for spec, shape in zip(self.intake.required, fed, strict=False):
            dims = spec.dims or ()
            sizes |= {dim: n for dim, n in zip(dims, shape, strict=False) if _is_name(dim) and dim not in sizes}
            if batch is None and dims and not isinstance(dims[0], int):
                batch, example_batch = shape[0], len(self._example.get(spec.name, ()))
        return tuple(
            self._first_shape(spec, lengths, sizes, 1 if batch is None else batch, example_batch)
            for spec, lengths in zip(self.specs, self._lengths, strict=True)
        )

    def _first_shape(
        self, spec: Spec, lengths: set[int], sizes: Mapping[object, int], batch: int, example_batch: int | None
    ) -> Shape:
        if (example := self._example.get(spec.name)) is not None:
            shape = [0 if axis in lengths else size for axis, size in enumerate(example.shape)]
            # A recurrent layer's state starts with its number of layers, which may equal the example's batch.
            rows = [axis for axis, size in enumerate(shape[:2]) if size == example_batch]
            for axis in rows[-1:] if len(shape) == 3 else rows[:1]:
                shape[axis] = batch
            return tuple(shape)
        shape, has_batch = [], False
        for axis, dim in enumerate(spec.dims or ()):
            if isinstance(dim, int):
                shape.append(dim)
            elif axis in lengths or _LENGTH.search(dim or "") or (has_batch and dim not in sizes):
                shape.append(0)
            else:
                shape.append(sizes.get(dim, batch))
                has_batch = True
        return tuple(shape)

    def explain(self) -> str:
        kinds: dict[str, list[str]] = {}
        for name, ways, axis in zip(self.names, self._ways, self.forms.growing, strict=True):
            kind = "appends to" if axis is not None else "keeps" if ways else "replaces"
            kinds.setdefault(kind, []).append(name)
        return "A step " + "; it ".join(f"{kind} {format_names(names, 2)}" for kind, names in kinds.items()) + "."


def _is_name(dim: object) -> bool:
    return isinstance(dim, str) and dim.isidentifier()
