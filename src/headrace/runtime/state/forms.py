"""Where a state's values lie in its block, and the copies that take them to an engine's inputs and back.

A step never writes over what the state holds. It appends into spare capacity, or writes the second of two places, or
fills a new block. So the state changes only when it is given its next form, after the step has succeeded.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from headrace.shapes.buckets import ladder
from headrace.shapes.flow import Update
from headrace.shapes.layout import Layout, Place
from headrace.shapes.padding import Rows, corner_copies
from headrace.shapes.specs import Array, DType, Shape

Table = Array
"""Copies, one to a row: the fields of `Rows`, and then the index of the value that it moves."""
Change = int | Shape | None
"""The entries that a step appends to a value, or the shape that replaces it, or None if it is kept."""
TARGET, SOURCE, _VALUE = 0, 2, 6
_LEAST_CAPACITY = 32
_MOST_FORMS, _MOST_TABLES = 4096, 32


class Places:
    """Where each carried value lies in an engine's block. It is a key by its identity, which is quick to hash."""

    def __init__(self, places: Sequence[Place]) -> None:
        self.places = places
        self._strides: dict[object, Array] = {}

    def strides(self, axes: tuple[int | None, ...]) -> Array:
        """In bytes, along one axis of each value."""
        if axes not in self._strides:
            pairs = zip(self.places, axes, strict=True)
            self._strides[axes] = np.array([0 if axis is None else _stride(place, axis) for place, axis in pairs])
        return self._strides[axes]


class Move(NamedTuple):
    """From one form to the next."""

    form: "Form"
    is_in_place: bool
    stores: Table
    """From the engine's outputs."""
    kept: Table
    """From the old block, if there is a new one."""


class Form:
    """The shapes of a state's values, and their places. Those of a growing value have room to spare."""

    def __init__(self, forms: "Forms", shapes: tuple[Shape, ...], rooms: tuple[Shape, ...], side: int) -> None:
        self.forms, self.shapes, self._rooms, self._side = forms, shapes, rooms, side
        self.places, self.size = forms.layout(rooms, side)
        self._loads: dict[object, Table] = {}
        self._moves: dict[object, Move] = {}

    @cached_property
    def nbytes(self) -> int:
        return sum(prod(shape) * dtype.itemsize for shape, dtype in zip(self.shapes, self.forms.dtypes, strict=True))

    @property
    def is_new(self) -> bool:
        """Whether no step has started from it yet."""
        return not self._moves

    def loads(self, targets: Places, since: tuple[Change, ...] | None = None) -> Table:
        """With `since`, the targets hold the values as they were before those changes."""
        if (table := self._loads.get((targets, since))) is None:
            if len(self._loads) >= _MOST_TABLES:
                self._loads = {}
            changes = enumerate(self.shapes if since is None else since)
            table = self._loads[targets, since] = _table(
                [row for index, change in changes for row in self._copies(index, change, targets, is_load=True)]
            )
        return table

    def move(self, changes: tuple[Change, ...], sources: Places, anew: bool) -> Move:
        """With `anew`, it is to a new block in any case."""
        if (move := self._moves.get(key := (changes, sources, anew))) is None:
            if len(self._moves) >= _MOST_TABLES:
                self._moves = {}
            move = self._moves[key] = self._move(changes, sources, not anew)
        return move

    def _move(self, changes: tuple[Change, ...], sources: Places, is_in_place: bool) -> Move:
        forms, shapes = self.forms, list(self.shapes)
        for index, (change, axis) in enumerate(zip(changes, forms.growing, strict=True)):
            if isinstance(change, tuple):
                is_in_place &= forms.replaced[index] and change == shapes[index]
                shapes[index] = change
            elif change is not None and axis is not None:
                shapes[index] = with_size(shapes[index], axis, shapes[index][axis] + change)
                is_in_place &= shapes[index][axis] <= self._rooms[index][axis]
        if is_in_place:
            form = forms.of(tuple(shapes), self._rooms, self._side ^ any(forms.replaced))
        else:
            form = forms.of(tuple(shapes))
        stores, kept, old = list[tuple[int, ...]](), list[tuple[int, ...]](), Places(self.places)
        for index, change in enumerate(changes):
            if is_in_place:
                stores += form._copies(index, change, sources)
            elif change is None:
                kept += form._copies(index, shapes[index], old)
            else:
                stores += form._copies(index, shapes[index], sources)
        return Move(form, is_in_place, _table(stores), _table(kept))

    def _copies(self, index: int, change: Change, others: Places, is_load: bool = False) -> list[tuple[int, ...]]:
        """Of the part of one value that a change wrote."""
        if change is None:
            return []
        own, other = self.places[index], others.places[index]
        target, source = (other, own) if is_load else (own, other)
        axis, last = (self.forms.growing[index], change) if isinstance(change, int) else (None, 0)
        copies = _part_copies(self.shapes[index], axis, last, target.shape, source.shape, own.dtype.itemsize)
        return [(target.offset + to, pitch, source.offset + at, *rest, index) for to, pitch, at, *rest in copies]


@lru_cache(256)
def _part_copies(shape: Shape, axis: int | None, last: int, target: Shape, source: Shape, itemsize: int) -> list[Rows]:
    """Of the `last` entries along an axis, or of everything. A model's layers all ask for the same."""
    if axis is None:
        return list(corner_copies(shape, target, source, itemsize))
    to, at = ((shape[axis] - last) * prod(whole[axis + 1 :]) * itemsize for whole in (target, source))
    copies = corner_copies(with_size(shape, axis, last), target, source, itemsize)
    return [rows._replace(target=rows.target + to, source=rows.source + at) for rows in copies]


class Forms:
    """The forms that one set of carried values has had lately. States of equal shapes share one, with its tables."""

    def __init__(self, dtypes: Sequence[DType], growing: Sequence[int | None], replaced: Sequence[bool]) -> None:
        """`growing` has the axis that each value is appended along, and `replaced` whether every step replaces it."""
        self.dtypes, self.growing, self.replaced = tuple(dtypes), growing, replaced
        self._known: dict[object, Form] = {}
        self._layouts: dict[object, tuple[list[Place], int]] = {}

    def of(self, shapes: tuple[Shape, ...], rooms: tuple[Shape, ...] | None = None, side: int = 0) -> Form:
        rooms = rooms or tuple(map(_with_capacity, shapes, self.growing))
        if (form := self._known.get((shapes, rooms, side))) is None:
            if len(self._known) >= _MOST_FORMS:
                self._known, self._layouts = {}, {}
            form = self._known[shapes, rooms, side] = Form(self, shapes, rooms, side)
        return form

    def layout(self, rooms: tuple[Shape, ...], side: int) -> tuple[list[Place], int]:
        """Each value's place, and the size of the block. A replaced value has a second place, which is side 1."""
        if (found := self._layouts.get((rooms, side))) is None:
            twice = [index for index, is_replaced in enumerate(self.replaced) if is_replaced]
            order = [*range(len(rooms)), *twice]
            layout = Layout([rooms[index] for index in order], [self.dtypes[index] for index in order])
            places = dict(zip(order if side else range(len(rooms)), layout.places, strict=False))
            found = self._layouts[rooms, side] = list(places.values()), layout.size
        return found

    def changes(
        self, updates: Sequence[Update], before: Sequence[Shape], after: Sequence[Shape | None]
    ) -> tuple[Change, ...]:
        """From the shapes of a step's inputs and outputs."""
        changes: list[Change] = []
        for update, axis, old, new in zip(updates, self.growing, before, after, strict=True):
            if update == "keep" or new is None:
                changes.append(None)
            elif update == axis and len(old) == len(new) and with_size(old, axis, 0) == with_size(new, axis, 0):
                changes.append(new[axis] - old[axis])
            else:
                changes.append(new)
        return tuple(changes)


def replaces_any(changes: tuple[Change, ...]) -> bool:
    """Whether some value is replaced. If none is, each step of a merged launch has the changes of the whole."""
    return tuple in map(type, changes)


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _with_capacity(shape: Shape, axis: int | None) -> Shape:
    if axis is None or axis >= len(shape):
        return shape
    return with_size(shape, axis, ladder(max(_LEAST_CAPACITY, shape[axis] * 3 // 2)))


def _stride(place: Place, axis: int) -> int:
    return prod(place.shape[axis + 1 :]) * place.dtype.itemsize


def _table(rows: list[tuple[int, ...]]) -> Table:
    return np.array(rows, np.int64).reshape(-1, _VALUE + 1)


def between(table: Table, target: int, source: int) -> Table:
    """The table with addresses in place of its offsets."""
    placed: Table = table + np.array((target, 0, source, 0, 0, 0, 0))
    return placed


def joined(
    tables: Mapping[Form, Table], forms: Sequence[Form], column: int, blocks: Sequence[int], starts: Array
) -> Table:
    """One table, with addresses, for states of these forms.

    `column` is the end of each copy that lies in the state's block. The other is measured from `starts`, which has an
    address for each state and value.
    """
    if len(tables) == 1:
        table, counts = np.tile(tables[forms[0]], (len(forms), 1)), [len(tables[forms[0]])]
    else:
        each = [*map(tables.__getitem__, forms)]
        table, counts = np.concatenate(each), [*map(len, each)]
    state = np.repeat(np.arange(len(forms)), counts)
    table[:, column] += np.array(blocks)[state]
    table[:, TARGET + SOURCE - column] += starts[state, table[:, _VALUE]]
    return table
