"""Experiments, for the axes that masks do not cover: those of PyTorch models, lossy ones, and merging.

They run on the CPU, where rounding hides least.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from headrace.backends.protocol import Backend
from headrace.buckets.padding import Candidate, Mask, Padding, Verdict
from headrace.buckets.survey import Survey
from headrace.errors import EngineError
from headrace.shapes.buckets import SizeRule, bucket_for, fit_rule
from headrace.shapes.compare import OTHER_KERNELS, agree, blind_output, difference, moved_axes, variant
from headrace.shapes.padding import Fill, corner, resize
from headrace.shapes.specs import Array

Outputs = dict[str, Array]
_LONGEST_SCAN = 130
"""Two steps of an output that is 64 times smaller than its input."""
_LARGEST_JUMP = 8
"""An axis that grows faster has others flattened into it, as a detector's anchors do, and cannot be sliced."""


class Experiment:
    """Padded and exact runs of one request, along one axis."""

    def __init__(self, backend: Backend, padding: Padding, candidate: Candidate, sample: list[Array]) -> None:
        self._backend, self._padding, self._options, self._candidate = backend, padding, padding.options, candidate
        self._names = backend.traits.output_names
        self._run_on, self._slack = backend.run_on_cpu, 1.0
        members = rows.members if (rows := padding.rows()) else ()
        if not set(members) & set(candidate.members):
            sample = crop(sample, members, 2)  # fewer independent rows say the same, sooner
        self._sample = sample

    def judge(self) -> Verdict:
        """Raises EngineError if the engine cannot run the sample as it is."""
        independent, opaque = self._candidate.axis.obstacle is None, self._backend.traits.opaque
        plain = crop(self._sample, self._candidate.members, 2) if independent else self._sample
        try:
            self._run(plain)
        except EngineError:
            # Some operators and types exist only on the GPU.
            self._run_on, self._slack = self._backend.rehearse, OTHER_KERNELS
            self._run(plain)
        if independent and opaque:
            return self._surveyed(plain)
        try:
            return self._independent(plain) if independent else self._mixing()
        except EngineError as error:
            return Verdict(False, f"a padded run failed ({error})")

    def _run(self, arrays: Sequence[Array]) -> Outputs:
        feed = {
            spec.name: np.require(array, None, "C") for spec, array in zip(self._padding.specs, arrays, strict=True)
        }
        return dict(zip(self._names, self._run_on(feed, self._names), strict=True))

    def _resized(self, arrays: Sequence[Array], size: int, fills: Sequence[Fill] | None = None) -> list[Array]:
        resized = list(arrays)
        for index, axis in self._candidate.members:
            array, fill = resized[index], fills[index] if fills else Fill()
            resized[index] = resize(array, axis, size, fill.axes, fill.number(array.dtype))
        return resized

    def _agree(self, padded: Outputs, exact: Outputs) -> bool:
        return all(agree(_sliced(padded[name], want), want, self._slack) for name, want in exact.items())

    def _independent(self, rows: list[Array]) -> Verdict:
        candidate = self._candidate
        if candidate.size([array.shape for array in rows]) == 1:
            rows = list(rows)
            for index, axis in candidate.members:
                rows[index] = np.concatenate([rows[index], variant(rows[index])], axis)
        exact, padded = self._run(rows), self._run(self._resized(rows, 3))
        if moved_axes(exact, padded) != dict.fromkeys(candidate.axis.outputs, (2, 3)) or not self._agree(padded, exact):
            return Verdict(False, "padded and exact runs gave different results")
        apart = self._agree(exact, self._run(self._resized(rows, 1)))
        rules = tuple((name, axis, SizeRule()) for name, axis in candidate.axis.outputs)
        return Verdict(True, "its rows are independent, and padded and exact runs agree", rules, splits=apart)

    def _surveyed(self, rows: list[Array]) -> Verdict:
        """Only the example spoke for these rows so far. They are never split: no larger size has been tried."""
        axis, sizes = self._candidate.axis, self._candidate.sizes
        survey = Survey(
            self._backend, {spec.name: array for spec, array in zip(self._padding.specs, rows, strict=True)}
        )
        if (found := survey.rows(axis.inputs)) != axis:
            return Verdict(False, found.obstacle or "it came out on other axes than in the example")
        if (size := survey.size_that_differs(axis, sizes)) is not None:
            return Verdict(False, f"a row gave another result when there were {size}")
        rules = tuple((name, at, SizeRule()) for name, at in axis.outputs)
        return Verdict(True, "in runs, no row's result depended on the others or on their number", rules)

    def _mixing(self) -> Verdict:
        obstacle = self._candidate.axis.obstacle
        size, bucket = self._sizes()
        real = self._resized(self._sample, size)
        exact, padded = self._run(real), self._run(self._resized(real, bucket, self._padding.fills))
        moved = moved_axes(exact, padded)
        if moved is not None and set(moved.values()) <= {(size, bucket)} and self._agree(padded, exact):
            for mask in self._masks(real):
                if self._hides(mask, real, size, bucket):
                    reason = f"{self._padding.specs[mask.input].name!r} masks it, and padded and exact runs agree"
                    return Verdict(True, reason, tuple((name, axis, SizeRule()) for name, axis in moved), mask)
        if not self._options.lossy:
            return Verdict(False, f"{obstacle}, and no mask was shown to hide the padding")
        rules = None if moved is None else self._rules(real, size, bucket, moved)
        if rules is None:
            return Verdict(False, f"{obstacle}, and the padding cannot be sliced from the outputs")
        worst = max(difference(_sliced(padded[name], want), want) for name, want in exact.items())
        change = f"padding {size} to {bucket} changed a result by {worst:.3g} of its size"
        return Verdict(True, f"lossy=True, although {obstacle}; {change}", rules)

    def _sizes(self) -> tuple[int, int]:
        """A real and a padded size, taken from the sample and the buckets if possible, since those are valid."""
        size = self._candidate.size([array.shape for array in self._sample]) or 1
        sizes = self._candidate.sizes
        if (bucket := bucket_for(size + 1, sizes)) in (sizes or [bucket]):
            return size, bucket
        smaller = [named for named in sizes or () if named < size]
        return (smaller[-1] if smaller else max(1, size // 2)), max(2, size)

    def _masks(self, real: list[Array]) -> Iterator[Mask]:
        members = self._candidate.members
        for index, axis in members:
            array, fill = real[index], self._padding.fills[index]
            is_binary = len(members) > 1 and ((array == 0) | (array == 1)).all()
            if axis in fill.axes and (is_binary or self._padding.specs[index].name in self._options.pad):
                yield Mask(index, axis, fill.number(array.dtype))

    def _hides(self, mask: Mask, real: list[Array], size: int, bucket: int) -> bool:
        """Zeros can be harmless by luck, as in a maximum of positive numbers. Behind a mask, anything is."""
        fills = self._padding.fills
        real, sample = self._unmasked(mask, real), real
        negated, other = (  # a sample of zeros, as for a warm-up, would agree with any padding
            [change(a) if a.dtype.kind == "f" and index != mask.input else a for index, a in enumerate(real)]
            for change in (np.negative, variant)
        )
        junk = [
            Fill(f.axes, np.array(100, a.dtype).tobytes()) if a.dtype.kind == "f" else Fill()
            for a, f in zip(real, fills, strict=True)
        ]
        junk[mask.input] = fills[mask.input]
        trials = [(real, junk), (negated, fills), (other, fills), (self._resized(real, max(1, size // 2)), fills)]
        trials += [] if mask.hides_a_whole_row(sample) else [(sample, fills)]
        changed = [a if index == mask.input else variant(a) for index, a in enumerate(real)]
        return blind_output(self._run(real), self._run(changed)) is None and all(
            self._agree(self._run(self._resized(arrays, bucket, filled)), self._run(arrays))
            for arrays, filled in trials
        )

    def _unmasked(self, mask: Mask, arrays: list[Array]) -> list[Array]:
        """Real positions up to the very end. A request that ends in padding already cannot show what more would do."""
        shown = arrays[mask.input] != mask.hidden
        positions = np.flatnonzero(shown.any(tuple(axis for axis in range(shown.ndim) if axis != mask.axis)))
        filled = list(arrays)
        for index, axis in self._candidate.members if positions.size else ():
            filled[index] = filled[index].take(np.resize(positions, shown.shape[mask.axis]), axis)
        visible = arrays[mask.input][shown][0] if positions.size else not mask.hidden
        filled[mask.input] = np.full_like(arrays[mask.input], visible)
        return filled

    def _rules(
        self, real: list[Array], size: int, bucket: int, moved: dict[tuple[str, int], tuple[int, int]]
    ) -> tuple[tuple[str, int, SizeRule], ...] | None:
        measured = {place: {size: before, bucket: after} for place, (before, after) in moved.items()}
        for longer in range(size + 1, size + _LONGEST_SCAN):
            rules = [(name, axis, fit_rule(sizes)) for (name, axis), sizes in measured.items()]
            fitted = tuple((name, axis, rule) for name, axis, rule in rules if rule and rule.jump <= _LARGEST_JUMP)
            if all(rule for _, _, rule in rules):
                return fitted if len(fitted) == len(rules) else None
            with suppress(EngineError):  # not every size need be valid
                outputs = self._run(self._resized(real, longer))
                for (name, axis), sizes in measured.items():
                    sizes[longer] = outputs[name].shape[axis]
        return None


def crop(arrays: Sequence[Array], members: Sequence[tuple[int, int]], size: int) -> list[Array]:
    cropped = list(arrays)
    for index, axis in members:
        cropped[index] = cropped[index][(*[slice(None)] * axis, slice(size))]
    return cropped


def _sliced(padded: Array, exact: Array) -> Array:
    return padded[corner(exact.shape)] if padded.ndim == exact.ndim else padded
