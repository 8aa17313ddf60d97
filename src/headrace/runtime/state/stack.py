"""The steps of several states as the rows of one request.

States of different lengths are padded with zeros, which the model's own mask hides, because that is padded with zeros
too.
"""

from collections.abc import Hashable, Mapping, Sequence
from itertools import repeat
from operator import itemgetter
from typing import NamedTuple, TypeVar

import numpy as np

from headrace.errors import EngineError
from headrace.runtime.pending import Results
from headrace.runtime.state.carry import Kind
from headrace.runtime.state.forms import Change, Places, replaces_any, with_size
from headrace.shapes.specs import Array, Shape

T = TypeVar("T")


class Length(NamedTuple):
    """Axes that may differ between the states of a launch, all by the same amount.

    Here and in `Rules`, the inputs are numbered with the fed ones first and then the carried ones.
    """

    axes: Mapping[int, int]
    mask: int
    at_end: bool
    """Where the zeros go. A model that appends needs all states to end together, and so has them at the start. One
    that finds each row's end from the mask, and returns a cache as long as that mask, has them at the end."""


class Rules(NamedTuple):
    """How a model's steps can be stacked."""

    axes: Sequence[int | None]
    """The batch axis of each input. One without it must be equal in all the steps."""
    outputs: Mapping[str, int]
    lengths: Sequence[Length]

    def key(self, shapes: Sequence[Shape]) -> Hashable:
        """Equal for steps that can be stacked, and None for one that must go alone."""
        rows = {shape[axis] for shape, axis in zip(shapes, self.axes, strict=True) if axis is not None}
        if len(rows) > 1 or any(0 in shape for shape in shapes):  # broadcasting would tie rows to others
            return None
        relative = list(shapes)
        for axes, mask, _ in self.lengths:
            for index, axis in axes.items():
                relative[index] = with_size(shapes[index], axis, shapes[index][axis] - shapes[mask][axes[mask]])
        return tuple(relative)


class Stack:
    """Where each step's rows lie. They are filled up to `count` steps by repeating the last."""

    def __init__(
        self, rules: Rules, kinds: Sequence[Kind], fed: Sequence[Sequence[bytes]], carried: Sequence[Shape], count: int
    ) -> None:
        """`kinds` and `fed` have each step's shapes and bytes, and `carried` the shapes of the first state."""
        self._rules, self.steps, self.count, self._first = rules, len(fed), count, len(fed[0])
        kinds, fed = self.filled(kinds), self.filled(fed)
        shapes = [*kinds[0].shapes, *carried]
        self._rows = rows = next(s[axis] for s, axis in zip(shapes, rules.axes, strict=True) if axis is not None)
        self._pads: dict[int, tuple[int, Array]] = {}
        """For each input whose length differs: the axis, and the zeros that each step has on it."""
        self._masks: dict[int, int] = {}
        """For those among them that have the zeros at the end, the length of the mask."""
        for axes, mask, at_end in rules.lengths:
            sizes = np.array([kind.shapes[mask][axes[mask]] for kind in kinds])
            if (pads := sizes.max() - sizes).any():
                self._pads |= {index: (axis, pads) for index, axis in axes.items()}
                self._masks |= dict.fromkeys(axes if at_end else (), int(sizes.max()))
        for index, (axis, pads) in self._pads.items():
            shapes[index] = with_size(shapes[index], axis, shapes[index][axis] + int(pads[0]))
        self._shapes = [
            s if a is None else with_size(s, a, rows * count) for s, a in zip(shapes, rules.axes, strict=True)
        ]
        self.shapes = tuple(self._shapes[self._first :])
        """Of the carried inputs."""
        self.fed = [self._from_bytes(index, kinds, [*map(itemgetter(index), fed)]) for index in range(self._first)]

    def filled(self, each: Sequence[T]) -> list[T]:
        return [*each, *[each[-1]] * (self.count - self.steps)]

    def _from_bytes(self, index: int, kinds: Sequence[Kind], parts: list[bytes]) -> Array:
        axis, dtype = self._rules.axes[index], kinds[0].carry.intake.dtypes[index]
        if axis is None or (axis == 0 and index not in self._pads):
            return np.ndarray(self._shapes[index], dtype, parts[0] if axis is None else b"".join(parts))
        pairs = zip(kinds, parts, strict=True)
        return self._stacked(index, [np.ndarray(kind.shapes[index], dtype, part) for kind, part in pairs])

    @property
    def is_ragged(self) -> bool:
        return bool(self._pads)

    def hides_a_whole_row(self) -> bool:
        """Attention spreads such a row evenly over all positions, so that the zeros would change its result."""
        masks = [(self.fed[mask], axes[mask]) for axes, mask, _ in self._rules.lengths if mask in self._pads]
        return not all(mask.any(axis).all() for mask, axis in masks)

    def _stacked(self, index: int, arrays: Sequence[Array]) -> Array:
        if index not in self._pads:
            return np.concatenate(arrays, self._rules.axes[index])
        whole = np.zeros(self._shapes[index], arrays[0].dtype)
        for step, array in enumerate(arrays):
            whole[self._part(index, step, whole.ndim)] = array
        return whole

    def _part(self, index: int, step: int, rank: int) -> tuple[slice, ...]:
        part = [slice(None)] * rank
        part[self._rules.axes[index] or 0] = slice(step * self._rows, (step + 1) * self._rows)
        if index in self._pads:
            axis, pads = self._pads[index]
            part[axis] = slice(-pads[step] or None) if index in self._masks else slice(pads[step], None)
        return tuple(part)

    def carried(self, states: Sequence[Sequence[Array]]) -> list[Array]:
        columns = zip(*self.filled(states), strict=True)
        return [self._stacked(index, column) for index, column in enumerate(columns, self._first)]

    def own(self, value: int, step: int, whole: Array) -> Array:
        """One step's part of a carried output."""
        self._check(self._first + value, whole.shape)
        return whole[self._part(self._first + value, step, whole.ndim)].copy()

    def starts(self, places: Places, addresses: Array | int) -> Array:
        """For each step and carried value, the address that its offsets in these places are counted from."""
        rows = np.arange(0, self.count * self._rows, self._rows)
        starts: Array = rows[:, None] * places.strides(tuple(self._rules.axes[self._first :])) + addresses
        for axes, mask, at_end in self._rules.lengths:
            if mask in self._pads and not at_end:
                along = tuple(map(axes.get, range(self._first, len(self._shapes))))
                starts += self._pads[mask][1][:, None] * places.strides(along)
        return starts

    def changes(self, changes: tuple[Change, ...], step: int) -> tuple[Change, ...]:
        """One step's, from those of the whole."""
        if not replaces_any(changes):
            return changes
        own = list(changes)
        for value, change in enumerate(changes):
            if isinstance(change, tuple):
                self._check(index := self._first + value, change)
                parts = self._part(index, step, len(change))
                own[value] = tuple(len(range(size)[part]) for size, part in zip(change, parts, strict=True))
        return tuple(own)

    def _check(self, index: int, shape: Shape) -> None:
        """The error makes each step run again alone."""
        if index in self._masks and shape[self._pads[index][0]] != self._masks[index]:
            raise EngineError("the model's cache is no longer as long as its mask")

    def cut(self, results: Results) -> list[Results]:
        """Each step's rows. They share one block of memory if they lie in it whole."""
        columns: list[Sequence[Array] | Array] = []
        for name, whole in results.items():
            if (axis := self._rules.outputs.get(name)) is None:
                columns.append([whole.copy() for _ in range(self.steps)])
            else:
                parts = whole.reshape(*whole.shape[:axis], self.count, self._rows, *whole.shape[axis + 1 :])
                columns.append(np.ascontiguousarray(np.moveaxis(parts, axis, 0))[: self.steps])
        if len(results) == 1:
            return [{name: part} for part in columns[0]]
        rows = zip(*columns, strict=True) if columns else repeat((), self.steps)
        return [dict(zip(results, parts, strict=True)) for parts in rows]
