"""Which axes are padded, to what sizes, and with what.

An axis is either masked or filled. A masked one has its bucket's model rewritten, so that any padding gives the exact
answer. A filled one runs the model as it is on the padded input, which an experiment must first allow.
"""

import logging
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from headrace.buckets.bucket import Member
from headrace.errors import InputError
from headrace.runtime.options import Options
from headrace.runtime.placement import Cuts
from headrace.shapes.axes import Axis
from headrace.shapes.buckets import SizeRule, bucket_for, ladder
from headrace.shapes.padding import Fill
from headrace.shapes.specs import Shape, Spec, format_names

_TRIES = 3
COARSE, FINE = 2, 8
"""Steps to each doubling of the two ladders. The second has buckets only where traffic is heavy."""
log = logging.getLogger("headrace")


class Mask(NamedTuple):
    """The model's own input that hides a filled axis's padding when it holds `hidden`."""

    input: int
    axis: int
    hidden: Any

    def hides_a_whole_row(self, values: list[Any]) -> bool:
        """Attention spreads such a row evenly over all positions, so that their number changes its result."""
        mask = values[self.input]
        # A look at each row's first position usually settles it, and is too small for NumPy to give up the GIL.
        if not isinstance(mask, np.ndarray) or not (mask.swapaxes(0, self.axis)[:1] == self.hidden).any():
            return False
        return bool((mask == self.hidden).all(self.axis).any())


class Split(NamedTuple):
    """A request too large for its buckets, whose rows can run apart."""

    inputs: tuple[Member, ...]
    outputs: dict[str, int]
    size: int
    part: int

    def cut(self, values: list[Any], start: int) -> list[Any]:
        part = list(values)
        for index, axis in self.inputs:
            part[index] = np.ascontiguousarray(part[index][(*[slice(None)] * axis, slice(start, start + self.part))])
        return part


@dataclass(frozen=True)
class Verdict:
    """Whether an axis is padded, and why."""

    pads: bool
    reason: str
    rules: tuple[tuple[str, int, SizeRule], ...] = ()
    """Each output axis that follows a filled one."""
    mask: Mask | None = None
    splits: bool = False
    is_masked: bool = False


@dataclass(eq=False)
class Candidate:
    """An axis that may be padded."""

    label: str
    axis: Axis
    members: tuple[Member, ...]
    sizes: tuple[int, ...] | None
    named: bool
    verdict: Verdict | None = None
    """None until its experiment has run."""
    trials: int = 0

    def size(self, shapes: Sequence[Shape]) -> int | None:
        """None if the members disagree, which broadcasting may allow."""
        sizes = {shapes[index][axis] for index, axis in self.members}
        return sizes.pop() if len(sizes) == 1 else None

    def decide(self, verdict: Verdict, warns: bool = True) -> None:
        self.verdict = verdict
        if warns and self.named and not verdict.pads:
            fix = " lossy=True pads it all the same." if "no mask" in verdict.reason else ""
            log.warning("%s is not padded and runs at exact sizes: %s.%s", self.label, verdict.reason, fix)

    def note_failure(self, error: Exception) -> None:
        """The request that its experiment ran on may have been a bad one, so others are tried."""
        self.trials += 1
        if self.trials >= _TRIES:
            self.decide(Verdict(False, f"its experiment could not run ({error})"))


@dataclass
class Filled:
    """A request's shapes once its filled axes are padded, and how to undo that."""

    shapes: tuple[Shape, ...]
    cuts: Cuts = field(default_factory=dict)
    masks: tuple[Mask, ...] = ()
    split: Split | None = None


Complete = Callable[[Axis, Sequence[int] | None, set[tuple[str, int]]], Axis]


class Padding:
    """The user's choices, laid over what is known of the model's axes."""

    def __init__(
        self, specs: Sequence[Spec], axes: Sequence[Axis], options: Options, complete: Complete | None = None
    ) -> None:
        """`complete` finds out more about a named axis. Raises InputError for a name that the model lacks."""
        self.specs, self.axes, self.options = specs, axes, options
        self._index = {spec.name: index for index, spec in enumerate(specs)}
        self.candidates: list[Candidate] = []
        taken: dict[tuple[str, int], Candidate] = {}
        for key, sizes in options.named.items():
            for axis in self._named_axes(key):
                if twin := next((taken[member] for member in axis.inputs if member in taken), None):
                    if twin.sizes != sizes:
                        raise InputError(f"buckets gives different sizes to {twin.label} and {key!r}, one axis")
                    continue
                axis = axis if complete is None else complete(axis, sizes, set(taken))
                self.candidates.append(candidate := self._candidate(axis, key, sizes))
                taken.update(dict.fromkeys(axis.inputs, candidate))
        if unknown := [name for name in options.pad if name not in self._index]:
            raise InputError(f"pad names {unknown[0]!r}; the inputs are {format_names(list(self._index))}")
        self.fills = self._fills()

    def mask(self, *, warns: bool = True) -> None:
        """For axes that were studied: mask those that can be. A lossy one is filled, as the user asked."""
        if self.options.auto:
            self.candidates = [self._candidate(axis) for axis in self.axes]
        for candidate in self.candidates:
            axis = candidate.axis
            if candidate.named and self.options.lossy and axis.obstacle is not None:
                continue
            if axis.no_rule is not None:
                candidate.decide(Verdict(False, f"{axis.no_rule}, and no mask can hide the padding there"), warns)
            else:
                reason = "its rows are independent" if axis.obstacle is None else "masks keep the result exact"
                candidate.decide(Verdict(True, reason, splits=axis.obstacle is None, is_masked=True))
        self.fills = self._fills()

    def _candidate(self, axis: Axis, key: str | None = None, sizes: tuple[int, ...] | None = None) -> Candidate:
        members = tuple((self._index[name], at) for name, at in axis.inputs)
        return Candidate(self.label(axis) if key is None else repr(key), axis, members, sizes, named=key is not None)

    def rows(self) -> Candidate | None:
        """The first axis whose rows are independent, whether or not it is padded."""
        return next((self._candidate(axis) for axis in self.axes if axis.obstacle is None), None)

    def _dim(self, member: tuple[str, int]) -> object:
        dims = self.specs[self._index[member[0]]].dims
        return dims and dims[member[1]]

    def label(self, axis: Axis) -> str:
        dim = self._dim(axis.inputs[0])
        return repr(dim if isinstance(dim, str) and dim.isidentifier() else "{}:{}".format(*axis.inputs[0]))

    def _named_axes(self, key: str) -> list[Axis]:
        members = [member for axis in self.axes for member in axis.inputs]
        chosen = {m for m in members if f"{m[0]}:{m[1]}" == key} or {m for m in members if self._dim(m) == key}
        if not chosen or len({name for name, _ in chosen}) < len(chosen):
            names = [str(dim) for dim in dict.fromkeys(map(self._dim, members)) if dim is not None and dim != key]
            valid = format_names(names + [f"{name}:{at}" for name, at in members], 16) or "none in this model"
            problem = "two axes of one input" if chosen else "no dynamic axis"
            raise InputError(f"buckets names {key!r}, which is {problem}; the valid names are {valid}")
        found = [axis for axis in self.axes if not chosen.isdisjoint(axis.inputs)]
        obstacle = next((axis.obstacle for axis in found if axis.obstacle), None)
        no_rule = next((axis.no_rule for axis in found if axis.no_rule), None)
        if obstacle is None:
            return found
        # Following an axis can stop at an operator, and so miss a tie. A namesake is likely to be one.
        dim = self._dim(min(chosen))
        namesakes = [m for m in members if isinstance(dim, str) and dim.isidentifier() and self._dim(m) == dim]
        if len({name for name, _ in namesakes}) == len(namesakes):
            chosen.update(namesakes)
            found = [axis for axis in self.axes if not chosen.isdisjoint(axis.inputs)]
        return [Axis(tuple(member for axis in found for member in axis.inputs), (), obstacle, no_rule)]

    def _fills(self) -> list[Fill]:
        """Masked axes and independent rows repeat the last row: no fill can change their result, and it is valid."""
        axes: list[set[int]] = [set() for _ in self.specs]
        for candidate in self.candidates:
            if candidate.axis.obstacle is not None and not (candidate.verdict and candidate.verdict.is_masked):
                for index, axis in candidate.members:
                    axes[index].add(axis)
        return [_fill(spec, self.options.pad.get(spec.name, 0), at) for spec, at in zip(self.specs, axes, strict=True)]

    def to_test(self, shapes: Sequence[Shape]) -> list[Candidate]:
        """The axes that need an experiment, and that this request would do for."""
        untested = [candidate for candidate in self.candidates if candidate.verdict is None]
        return [candidate for candidate in untested if candidate.size(shapes) and has_values(shapes)]

    def fill(self, shapes: tuple[Shape, ...], *, hopeful: bool = False) -> Filled:
        """If `hopeful`, as though every experiment to come will allow its padding."""
        result, sizes = Filled(shapes), {}
        for candidate, size in self._sized(shapes):
            verdict = candidate.verdict or Verdict(hopeful, "")
            if verdict.pads and candidate.sizes and size > candidate.sizes[-1] and verdict.splits:
                result.split = Split(candidate.members, dict(candidate.axis.outputs), size, candidate.sizes[-1])
            if verdict.pads and not verdict.is_masked and (bucket := bucket_for(size, candidate.sizes)) > size:
                sizes[candidate] = bucket
                for name, axis, rule in verdict.rules:
                    result.cuts.setdefault(name, []).append((axis, rule(size)))
                result.masks += (verdict.mask,) if verdict.mask else ()
        result.shapes = _resized(shapes, sizes)
        return result

    def round_up(
        self, shapes: tuple[Shape, ...], varied: Set[Member], steps: int, least: Sequence[Shape] | None = None
    ) -> tuple[tuple[Shape, ...], tuple[Member, ...]]:
        """The masked bucket for these shapes, and its masked axes. One that nobody named is masked once it has varied.

        With `least`, the bucket also holds those shapes on its masked axes. An empty input, such as a decoder's cache
        at its prompt, keeps all its sizes.
        """
        sizes = {}
        for candidate in self.candidates:
            if candidate.verdict is None or not candidate.verdict.is_masked or not (size := candidate.size(shapes)):
                continue
            if not has_values([shapes[index] for index, _ in candidate.members]):
                continue
            if candidate.named:
                if not candidate.sizes or size <= candidate.sizes[-1]:
                    sizes[candidate] = bucket_for(size, candidate.sizes)
            elif not varied.isdisjoint(candidate.members):
                sizes[candidate] = ladder(max(size, (least and candidate.size(least)) or 0), steps)
        return _resized(shapes, sizes), tuple(member for candidate in sizes for member in candidate.members)

    def _sized(self, shapes: Sequence[Shape]) -> Iterator[tuple[Candidate, int]]:
        for candidate in self.candidates if has_values(shapes) else ():
            if size := candidate.size(shapes):
                yield candidate, size

    def give_up(self, masked: Sequence[Member], reason: str) -> None:
        """Stop masking these axes. Independent rows are the least likely cause, so they go last."""
        suspects = [c for c in self.candidates if c.members[0] in masked and c.verdict and c.verdict.is_masked]
        for candidate in [c for c in suspects if c.axis.obstacle is not None] or suspects:
            candidate.decide(Verdict(False, reason))

    def misfit(self, shapes: Sequence[Shape], outputs: dict[str, Shape]) -> str | None:
        """An output of a bucket that does not have the size that slicing counts on."""
        for candidate, size in self._sized(shapes):
            for name, axis, rule in candidate.verdict.rules if candidate.verdict else ():
                if outputs[name][axis : axis + 1] != (rule(size),):
                    return name
        return None


def _fill(spec: Spec, value: Any, axes: Set[int]) -> Fill:
    if spec.dtype is None or (isinstance(value, str) and value == "edge"):
        return Fill()
    try:
        with np.errstate(over="raise"):
            constant = np.array(value, spec.dtype)
        if constant.ndim or isinstance(value, str) or (spec.dtype.kind in "biu" and constant != value):
            raise ValueError
    except (ValueError, TypeError, ArithmeticError):
        raise InputError(f"pad[{spec.name!r}] is {value!r}; use 'edge' or a number of type {spec.dtype}") from None
    return Fill(frozenset(axes), constant.tobytes())


def _resized(shapes: tuple[Shape, ...], sizes: dict[Candidate, int]) -> tuple[Shape, ...]:
    if not sizes:
        return shapes
    resized = list(map(list, shapes))
    for candidate, size in sizes.items():
        for index, axis in candidate.members:
            resized[index][axis] = size
    return tuple(map(tuple, resized))


def has_values(shapes: Sequence[Shape]) -> bool:
    return not any(0 in shape for shape in shapes)
