"""Which lengths may differ between the states of a launch, because the model's own mask hides the difference."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from headrace.errors import EngineError
from headrace.runtime.pending import Results
from headrace.runtime.state.carry import Carry
from headrace.runtime.state.forms import with_size
from headrace.runtime.state.stack import Length
from headrace.shapes.compare import agree, is_exact
from headrace.shapes.specs import Array


class Lengths:
    """The experiment, on one step's fed and then carried values."""

    def __init__(
        self, carry: Carry, sample: list[Array], batch: Sequence[int | None], run: Callable[[list[Array]], Results]
    ) -> None:
        self._carry, self._sample, self._run, self._first = carry, sample, run, len(carry.intake.names)
        self._dims = [spec.dims or () for spec in (*carry.intake.required, *carry.specs)]
        free = [
            [axis for axis, dim in enumerate(dims) if not isinstance(dim, int) and rows not in (None, axis)]
            for dims, rows in zip(self._dims, batch, strict=True)
        ]
        self._axes = {index: axes[0] for index, axes in enumerate(free) if len(axes) == 1}
        """Of each input that has one dynamic axis beside its batch."""

    def hidden(self, exact: Results) -> list[Length]:
        if any(map(is_exact, exact.values())):  # a label stays the same under an error that changes the next one
            return []
        found: list[Length] = []
        for length in self._likely():
            if all(other.axes.keys().isdisjoint(length.axes) for other in found) and self._is_hidden(length, exact):
                found.append(length)
        return found

    def _size(self, index: int) -> int:
        return int(self._sample[index].shape[self._axes[index]])

    def _likely(self) -> Iterator[Length]:
        """A kept cache with the inputs that share its mask's name, and a growing one with a mask that is longer."""
        axes, updates = self._axes, dict(enumerate(self._carry.updates(self._sample), self._first))
        kept = {index: axes[index] for index, update in updates.items() if update == "keep" and index in axes}
        growing = {index: axes[index] for index, update in updates.items() if update != "keep" and index in axes}
        appends = [updates[index] == axis for index, axis in growing.items()]
        for mask in (index for index in axes if index < self._first and np.isin(self._sample[index], (0, 1)).all()):
            if {*map(self._size, kept)} == {self._size(mask)}:
                name = self._dims[mask][axes[mask]]
                alike = {i: axis for i, axis in axes.items() if i < self._first and self._dims[i][axis] == name}
                yield Length(kept | alike, mask, at_end=False)
            sizes = {*map(self._size, growing)}
            if len(sizes) == 1 and sizes.pop() < self._size(mask) and len(set(appends)) == 1:
                yield Length(growing | {mask: axes[mask]}, mask, at_end=not appends[0])

    def _is_hidden(self, length: Length, exact: Results) -> bool:
        """Zeros and noise in the padding must change nothing, and the same noise must show once it is unmasked."""
        try:
            trials = [self._agrees(length, exact, *trial) for trial in ((1, 0, 0), (7, 3, 0), (7, 3, 1))]
        except EngineError:
            return False
        return trials == [True, True, False]

    def _agrees(self, length: Length, exact: Results, pad: int, noise: float, mask: int) -> bool:
        padded, random = list(self._sample), np.random.default_rng(0)
        for index, axis in length.axes.items():
            array = padded[index]
            more = random.standard_normal(with_size(array.shape, axis, pad)) * (0 if is_exact(array) else noise)
            more = (np.full_like(more, mask) if index == length.mask else more).astype(array.dtype)
            padded[index] = np.concatenate([array, more] if length.at_end else [more, array], axis)
        results = self._run(padded)
        for index, name in self._carry.written(self._sample).items():
            if (at := length.axes.get(self._first + index)) is not None:
                results[name] = results[name][(*[slice(None)] * at, slice(-pad) if length.at_end else slice(pad, None))]
        return all(agree(results[name], array) for name, array in exact.items())
