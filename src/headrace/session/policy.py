"""Which axes are padded, to what sizes, and with what."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from headrace.engines.protocol import Traits
from headrace.errors import InputError
from headrace.session.options import Options
from headrace.session.plan import Cuts, Mask, Split
from headrace.shapes.axes import Axis
from headrace.shapes.buckets import SizeRule, bucket_for
from headrace.shapes.padding import Fill
from headrace.shapes.specs import Shape, Spec, format_names

_TRIES = 3
log = logging.getLogger("headrace")


@dataclass(frozen=True)
class Verdict:
    pads: bool
    reason: str
    rules: tuple[tuple[str, int, SizeRule], ...] = ()
    """Each output axis that follows this one."""
    mask: Mask | None = None
    splits: bool = False


@dataclass(eq=False)
class Candidate:
    """An axis that is padded once the evidence allows it."""

    label: str
    axis: Axis
    members: tuple[tuple[int, int], ...]
    """As (index of the input, axis)."""
    sizes: tuple[int, ...] | None
    named: bool
    verdict: Verdict | None = None
    testing: bool = False
    trials: int = 0
    seen: set[int] = field(default_factory=set)

    def size(self, shapes: Sequence[Shape]) -> int | None:
        """None if the members disagree, which broadcasting may allow."""
        sizes = {shapes[index][axis] for index, axis in self.members}
        return sizes.pop() if len(sizes) == 1 else None

    def decide(self, verdict: Verdict) -> None:
        self.verdict = verdict
        if self.named and not verdict.pads:
            fix = " lossy=True pads it all the same." if "no mask" in verdict.reason else ""
            log.warning("%s is not padded and runs at exact sizes: %s.%s", self.label, verdict.reason, fix)

    def note_failure(self, error: Exception) -> None:
        """The request that its experiment ran on may have been a bad one, so others are tried."""
        self.trials += 1
        if self.trials >= _TRIES:
            self.decide(Verdict(False, f"its experiment could not run ({error})"))


@dataclass
class Padded:
    shapes: tuple[Shape, ...]
    cuts: Cuts = field(default_factory=dict)
    masks: tuple[Mask, ...] = ()
    split: Split | None = None


Study = Callable[[Axis, Sequence[int] | None, set[tuple[str, int]]], Axis]


class Policy:
    def __init__(self, traits: Traits, options: Options, study: Study | None = None) -> None:
        """`study` completes a named axis of which the traits know too little."""
        self._traits = traits
        self.specs = [spec for spec in traits.inputs if spec.required]
        self._index = {spec.name: index for index, spec in enumerate(self.specs)}
        self.candidates: list[Candidate] = []
        for key, sizes in options.named.items():
            for axis in self._named_axes(key):
                if twin := next((c for c in self.candidates if set(c.axis.inputs) & set(axis.inputs)), None):
                    if twin.sizes != sizes:
                        raise InputError(f"buckets gives different sizes to {twin.label} and {key!r}, one axis")
                    continue
                if study is not None:
                    axis = study(axis, sizes, {member for c in self.candidates for member in c.axis.inputs})
                self.candidates.append(self._candidate(axis, key, sizes))
        if options.auto and traits.axes and traits.opaque is None:
            self.candidates.append(candidate := self.rows() or self._candidate(traits.axes[0]))
            if candidate.axis.obstacle is not None:
                candidate.verdict = Verdict(False, candidate.axis.obstacle)
        if unknown := [name for name in options.pad if name not in self._index]:
            raise InputError(f"pad names {unknown[0]!r}; the inputs are {format_names(list(self._index))}")
        self.fills = [self._fill(spec, options.pad.get(spec.name, 0)) for spec in self.specs]

    def _candidate(self, axis: Axis, key: str | None = None, sizes: tuple[int, ...] | None = None) -> Candidate:
        members = tuple((self._index[name], at) for name, at in axis.inputs)
        return Candidate(self.label(axis) if key is None else repr(key), axis, members, sizes, named=key is not None)

    def rows(self) -> Candidate | None:
        """The first axis whose rows are independent, whether or not it is padded."""
        return next((self._candidate(axis) for axis in self._traits.axes if axis.obstacle is None), None)

    def _dim(self, member: tuple[str, int]) -> object:
        return (self.specs[self._index[member[0]]].dims or ())[member[1]]

    def label(self, axis: Axis) -> str:
        dim = self._dim(axis.inputs[0])
        return repr(dim if isinstance(dim, str) and dim.isidentifier() else "{}:{}".format(*axis.inputs[0]))

    def _named_axes(self, key: str) -> list[Axis]:
        axes = self._traits.axes
        members = [member for axis in axes for member in axis.inputs]
        chosen = [m for m in members if f"{m[0]}:{m[1]}" == key] or [m for m in members if self._dim(m) == key]
        if not chosen or len({name for name, _ in chosen}) < len(chosen):
            names = [str(dim) for dim in dict.fromkeys(map(self._dim, members)) if dim is not None and dim != key]
            valid = format_names(names + [f"{name}:{at}" for name, at in members], 16) or "none in this model"
            problem = "two axes of one input" if chosen else "no dynamic axis"
            raise InputError(f"buckets names {key!r}, which is {problem}; the valid names are {valid}")
        found = [axis for axis in axes if set(axis.inputs).intersection(chosen)]
        obstacle = next((axis.obstacle for axis in found if axis.obstacle), None)
        if obstacle is None:
            return found
        # Tracing stops at an obstacle, so it may have missed a tie. The experiment decides whether a namesake is one.
        dim = self._dim(chosen[0])
        namesakes = [m for m in members if isinstance(dim, str) and dim.isidentifier() and self._dim(m) == dim]
        if len({name for name, _ in namesakes}) == len(namesakes):
            found = [axis for axis in axes if set(axis.inputs).intersection(chosen + namesakes)]
        return [Axis(tuple(member for axis in found for member in axis.inputs), (), obstacle)]

    def _fill(self, spec: Spec, value: Any) -> Fill:
        """Independent rows always repeat the last one: no fill can change their result, and this one is valid."""
        if spec.dtype is None or (isinstance(value, str) and value == "edge"):
            return Fill()
        try:
            with np.errstate(over="raise"):
                constant = np.array(value, spec.dtype)
            if constant.ndim or isinstance(value, str) or (spec.dtype.kind in "biu" and constant != value):
                raise ValueError
        except (ValueError, TypeError, ArithmeticError):
            raise InputError(f"pad[{spec.name!r}] is {value!r}; use 'edge' or a number of type {spec.dtype}") from None
        mixing = [c.axis for c in self.candidates if c.axis.obstacle is not None]
        return Fill(
            frozenset(at for axis in mixing for name, at in axis.inputs if name == spec.name), constant.tobytes()
        )

    def to_test(self, shapes: Sequence[Shape]) -> list[Candidate]:
        """The axes that now need evidence. One that nobody named does only once it has had two sizes."""
        due = []
        for candidate in self.candidates:
            size = candidate.size(shapes)
            if candidate.verdict is None and not candidate.testing and size and _has_values(shapes):
                candidate.seen.add(size)
                if candidate.named or len(candidate.seen) > 1:
                    due.append(candidate)
        return due

    def foresee(self, samples: Sequence[tuple[Shape, ...]]) -> list[tuple[Shape, ...]]:
        """The buckets that requests of these shapes will run in, if the evidence to come allows their padding."""
        samples = [shapes for shapes in samples if _has_values(shapes)]
        buckets = [[list(shape) for shape in shapes] for shapes in samples]
        for candidate in self.candidates:
            sizes = [candidate.size(shapes) for shapes in samples]
            candidate.seen.update(filter(None, sizes))
            if candidate.verdict is not None or not (candidate.named or len(candidate.seen) > 1):
                continue
            splits = candidate.axis.obstacle is None and not self._traits.opaque
            for bucket, size in zip(buckets, sizes, strict=True):
                if size is not None:
                    piece = min(size, candidate.sizes[-1]) if candidate.sizes and splits else size
                    for index, axis in candidate.members:
                        bucket[index][axis] = bucket_for(piece, candidate.sizes)
        return list(dict.fromkeys(tuple(map(tuple, bucket)) for bucket in buckets))

    @property
    def testing(self) -> bool:
        return any(candidate.testing for candidate in self.candidates)

    def pad(self, shapes: tuple[Shape, ...]) -> Padded:
        padded, result = [list(shape) for shape in shapes], Padded(shapes)
        for candidate in self.candidates if _has_values(shapes) else ():
            verdict, size = candidate.verdict, candidate.size(shapes)
            if verdict is None or not verdict.pads or size is None:
                continue
            if candidate.sizes and size > candidate.sizes[-1] and verdict.splits:
                outputs = {name: axis for name, axis, _ in verdict.rules}
                result.split = Split(candidate.members, outputs, size, candidate.sizes[-1])
            if (bucket := bucket_for(size, candidate.sizes)) > size:
                for index, axis in candidate.members:
                    padded[index][axis] = bucket
                for name, axis, rule in verdict.rules:
                    result.cuts.setdefault(name, []).append((axis, rule(size)))
                result.masks += (verdict.mask,) if verdict.mask else ()
        result.shapes = tuple(map(tuple, padded))
        return result

    def misfit(self, shapes: Sequence[Shape], outputs: dict[str, Shape]) -> str | None:
        """An output of a bucket that does not have the size that slicing counts on."""
        for candidate in self.candidates if _has_values(shapes) else ():
            size = candidate.size(shapes)
            for name, axis, rule in candidate.verdict.rules if candidate.verdict and size else ():
                if size and outputs[name][axis : axis + 1] != (rule(size),):
                    return name
        return None


def _has_values(shapes: Sequence[Shape]) -> bool:
    return not any(0 in shape for shape in shapes)
