"""What rehearsals show about an axis of a model whose structure cannot be read."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from itertools import combinations, islice
from typing import Any

import numpy as np

from headrace.backends.protocol import Backend
from headrace.errors import EngineError, OutOfMemoryError
from headrace.shapes.axes import Axis
from headrace.shapes.compare import OTHER_KERNELS, agree, is_exact, moved_axes, variant
from headrace.shapes.padding import resize
from headrace.shapes.specs import Array

Member = tuple[str, int]
Arrays = Mapping[str, Array]
_MOST_TRIES = 64
_LADDER = (4, 8, 16)
_LARGEST_TRIAL = 1 << 30


class Survey:
    """Rehearsals of a model on one sample, at other sizes and beside other rows."""

    def __init__(self, backend: Backend, sample: Arrays) -> None:
        self._sample, self._names = sample, backend.traits.output_names
        self._on_cpu, self._on_device = backend.run_on_cpu, backend.rehearse
        self._declared = {spec.name: spec.dims or () for spec in backend.traits.inputs}
        self._has_cpu: bool | None = None

    def study(self, axis: Axis, sizes: Sequence[int] | None, taken: Set[Member]) -> Axis:
        """The axis with the others that move with it, and whether its rows are independent."""
        name, at = axis.inputs[0]
        members = axis.inputs if self._declared[name][at] else self._tie((name, at), sizes or (), taken)
        return self.rows(members)

    def _try(self, feed: Arrays, run: Any = None) -> Arrays | None:
        """On the CPU if the model runs there, where rounding hides least and a bad index does no harm."""
        if self._has_cpu is None:
            self._has_cpu = False
            self._has_cpu = self._try(self._sample, self._on_cpu) is not None
        run = run or (self._on_cpu if self._has_cpu else self._on_device)
        with suppress(EngineError, OutOfMemoryError):
            return dict(zip(self._names, run(feed, self._names), strict=True))
        return None

    def _shapes(self, sizes: Mapping[Member, int]) -> list[object] | None:
        outputs = self._try(_resized(self._sample, sizes))
        return None if outputs is None else [array.shape for array in outputs.values()]

    def _tie(self, named: Member, sizes: Sequence[int], taken: Set[Member]) -> tuple[Member, ...]:
        """An equal size only makes a suspect. The model must run when they move, and not show two separate axes."""
        size = self._sample[named[0]].shape[named[1]]
        suspects = []
        for name, array in self._sample.items():
            axes = [at for at in range(array.ndim) if array.shape[at] == size and (name, at) not in taken]
            if name != named[0] and axes:
                suspects.append([(name, at) for at in sorted(axes, key=lambda at: at != named[1])])
        for target in [size + 1, *[bucket for bucket in sizes if bucket not in (1, size)][:1]] if suspects else ():
            for group in islice(_groups(suspects, named[1]), _MOST_TRIES):
                moved = dict.fromkeys([named, *group], target)
                if (together := self._shapes(moved)) is not None:
                    other = size if size > 1 else target + 1  # a size of 1 would broadcast
                    alike = (None, together, self._shapes(dict.fromkeys(moved, other)))
                    return named, *[member for member in group if self._shapes(moved | {member: other}) in alike]
        return (named,)

    def rows(self, members: tuple[Member, ...]) -> Axis:
        """A row must give the same result in either place, whatever is beside it."""
        row = _resized(self._sample, dict.fromkeys(members, 1))
        pair, triple = (self._try(_resized(row, dict.fromkeys(members, size))) for size in (2, 3))
        moved = moved_axes(pair, triple) if pair and triple else None
        if not pair or not moved or set(moved.values()) != {(2, 3)} or len(dict(moved.keys())) < len(moved):
            return Axis(members, (), "runs did not show it as one axis of the outputs")
        places = dict(moved.keys())
        unmoved = set(places)
        for make in _neighbours(hostile=bool(self._has_cpu)):
            other = {name: make(array) if name in dict(members) else array for name, array in row.items()}
            ahead, behind, alone = (
                self._try(_stack(*two, members)) for two in [(row, other), (other, row), (other,) * 2]
            )
            if ahead and behind and alone:
                trials = [(ahead, 0, pair), (behind, 1, pair), (ahead, 1, alone), (behind, 0, alone)]
                if not all(_same_row(mixed, index, pure, 0, places) for mixed, index, pure in trials):
                    return Axis(members, (), "in a run, one row's values or place changed the result of another")
                unmoved -= {name for name in places if not agree(alone[name], pair[name])}
        blind = f"no other values for its rows changed {min(unmoved)!r}" if unmoved else None
        return Axis(members, tuple(moved), blind)

    def size_that_differs(self, axis: Axis, sizes: Sequence[int] | None) -> int | None:
        """A bucket, or the size below it, at which independent rows change. It runs on the device, as they will."""
        row, places = _resized(self._sample, dict.fromkeys(axis.inputs, 1)), dict(axis.outputs)
        other = {name: variant(array) if name in dict(axis.inputs) else array for name, array in row.items()}
        rows = next((two for two in [_stack(row, other, axis.inputs)] if self._try(two)), None)
        rows = rows or _stack(row, row, axis.inputs)
        if (pair := self._try(rows, self._on_device)) is None:
            return 2
        row_bytes = sum(row[name].nbytes for name, _ in axis.inputs)
        for size in sorted({1, 3, *(near for bucket in sizes or _LADDER for near in (bucket - 1, bucket))} - {0, 2}):
            if size * row_bytes > _LARGEST_TRIAL:
                break
            if outputs := self._try(_resized(rows, dict.fromkeys(axis.inputs, size)), self._on_device):
                fits = all(outputs[name].shape[at : at + 1] == (size,) for name, at in places.items())
                ends = [(0, 0), (size - 1, min(1, size - 1))]
                if not fits or not all(_same_row(outputs, a, pair, b, places, OTHER_KERNELS) for a, b in ends):
                    return size
        return None


def _groups(choices: list[list[Member]], position: int) -> Iterator[Sequence[Member]]:
    """At most one axis of each input, the likeliest first."""
    yield (suspects := [axes[0] for axes in choices])
    if len(alike := [member for member in suspects if member[1] == position]) not in (0, len(suspects)):
        yield alike
    yield [axes[-1] for axes in choices]  # a recurrent state has its layers first
    for count in reversed(range(1, len(suspects))):
        yield from combinations(suspects, count)


def _neighbours(hostile: bool) -> list[Callable[[Array], Array]]:
    """NaN shows through nearly any mixing, and extremes through a maximum. On a GPU they could make a bad index."""

    def filled(number: float) -> Callable[[Array], Array]:
        return lambda array: np.full_like(array, number > 0 if is_exact(array) else number)

    return [variant, *map(filled, (1000, -1000, np.nan) if hostile else (0,))]


def _resized(feed: Arrays, sizes: Mapping[Member, int]) -> Arrays:
    resized = dict(feed)
    for (name, at), size in sizes.items():
        resized[name] = resize(resized[name], at, size)
    return resized


def _stack(first: Arrays, second: Arrays, members: Sequence[Member]) -> Arrays:
    return {**first, **{name: np.concatenate([first[name], second[name]], at) for name, at in members}}


def _same_row(one: Arrays, index: int, other: Arrays, at: int, places: Mapping[str, int], slack: float = 1) -> bool:
    """An output without the axis must be the same as a whole."""
    return all(
        agree(one[name].take([index], places[name]), array.take([at], places[name]), slack)
        if name in places
        else agree(one[name], array, slack)
        for name, array in other.items()
    )
