"""The shapes that a session has seen lately, the bucket that each runs in, and the one that it would like next.

A request runs in the smallest built bucket that holds it. It wants, in this order, its bucket on the coarse ladder,
its bucket on the fine one, and its exact shape. The scheduler builds each when that would have saved enough.
"""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from math import prod
from operator import attrgetter

from headrace.backends.protocol import Traits
from headrace.buckets.bucket import Bucket, Compiled, Guards, Key, Member
from headrace.buckets.growth import Growth
from headrace.buckets.guards import GuardInputs
from headrace.buckets.padding import COARSE, FINE, Filled, Padding
from headrace.buckets.plan import Plan
from headrace.runtime.placement import Placement
from headrace.runtime.route import Limits, State, choose
from headrace.shapes.specs import Shape, format_shape

_MOST_RECORDS = 32 * 512
"""Enough for every batch size and length of a text service. Planning a shape takes longer than a small replay."""
_MOST_RECORDED_INPUTS = 1 << 18
_AFFORDABLE_SECONDS = 1e-3
_MASKS_SHARE = 0.1
"""About what masks add to a graph's time."""
_LARGEST_COVER = 4
"""Times the largest request. Sizes that are large on different requests could multiply to far more."""
_TRIES = 3
USUAL_BYTES, _USUAL_WORTH = 100 << 20, 0.01
"""So much device memory is worth that share of the time of all recent replays."""


class Table:
    """Requests read it without a lock. Whatever changes an answer in it calls `forget_plans` afterwards."""

    def __init__(self, traits: Traits, padding: Padding, guards: GuardInputs, limits: Limits, is_host: bool) -> None:
        self.plans: dict[Hashable, Plan] = {}
        self.epoch = 0
        self.buckets: dict[Key, Bucket] = {}
        self.built: tuple[Bucket, ...] = ()
        """Those with programs, the smallest first."""
        self.limits, self.guards = limits, guards
        self.declared = padding
        """Over the axes as the model declares them."""
        self.studied: dict[Guards, Padding] = {}
        self.varied: set[Member] = set()
        self._traits, self._is_host, self._growth = traits, is_host, Growth(traits, padding.options.auto)
        self._names = [spec.name for spec in padding.specs]
        self.itemsizes = [spec.dtype.itemsize if spec.dtype else 0 for spec in padding.specs]
        """Bytes stand for a bucket's work, so an input that is only a length may be given more."""
        self._largest: tuple[Shape, ...] | None = None
        self._largest_bytes = 0
        self._most = max(64, min(_MOST_RECORDS, _MOST_RECORDED_INPUTS // max(1, len(self._names))))

    @property
    def by_shape(self) -> bool:
        """Whether shapes get programs of their own: for a graph, or so that the engine never sees the shape change."""
        limits, traits = self.limits, self._traits
        return limits.plain is None and (limits.obstacle is None or (traits.replans and not traits.is_random))

    def padding(self, guards: Guards) -> Padding | None:
        """None until the axes have been studied."""
        return self.declared if self._traits.opaque else self.studied.get(guards)

    def forget_plans(self) -> None:
        """A plan that is being made from older facts lands in the table that this drops."""
        self.epoch += 1
        self.plans = {}

    def set_built(self, buckets: Sequence[Bucket]) -> None:
        self.built = tuple(sorted(buckets, key=attrgetter("nbytes")))
        self.buckets.update({bucket.key: bucket for bucket in buckets})
        self.forget_plans()

    def worth_of(self, nbytes: int) -> float:
        """The seconds that recent requests must save for this much memory to pay."""
        recent = sum(bucket.demand.uses * compiled.seconds for bucket in self.built if (compiled := bucket.compiled))
        return _USUAL_WORTH * recent * nbytes / USUAL_BYTES

    def describe(self, key: Key) -> str:
        """Inputs of one shape are named once."""
        by_shape: dict[Shape, list[str]] = {}
        for name, shape in zip(self._names, key.shapes, strict=False):
            by_shape.setdefault(shape, []).append(name)
        parts = [
            f"{first!r}{f' and {len(others)} more' if others else ''} {format_shape(shape)}"
            for shape, (first, *others) in by_shape.items()
        ]
        guards = self.guards.arrays(key.guards, key.shapes)
        values = "".join(f", where {name!r} is {array.tolist()}" for name, array in guards.items())
        return "up to " * bool(key.masked) + (", ".join(parts[:4] + ["..."] * (len(parts) > 4)) or "no inputs") + values

    def note_shapes(self, shapes: tuple[Shape, ...]) -> None:
        """Keep track of which axes vary, and of how large each has been."""
        largest, varied = self._largest or shapes, len(self.varied)
        grown = list(largest)
        for index, (shape, before) in enumerate(zip(shapes, largest, strict=True)):
            if shape != before and len(shape) == len(before):
                self.varied.update((index, axis) for axis, size in enumerate(shape) if size != before[axis])
                grown[index] = tuple(map(max, shape, before))
        self._largest, self._largest_bytes = tuple(grown), max(self._largest_bytes, self._bytes(shapes))
        if len(self.varied) > varied or (self._traits.replans and self._largest != largest):
            self.forget_plans()

    def plan(self, key: Hashable, shapes: tuple[Shape, ...], guards: Guards) -> Plan:
        if len(self.plans) >= self._most:
            self.forget_plans()
        plans = self.plans
        plans[key] = plan = self._new_plan(shapes, guards)
        return plan

    def is_served(self, earlier: Plan) -> bool:
        """Whether a built bucket would take that request now."""
        return earlier.epoch != self.epoch and self._new_plan(earlier.shapes, earlier.guards).compiled is not None

    def _new_plan(self, shapes: tuple[Shape, ...], guards: Guards) -> Plan:
        padding = self.padding(guards) if self.by_shape else None
        return self._plan(shapes, guards, padding, self._filled(shapes, guards, padding))

    def exact(self, plan: Plan) -> Plan:
        """For a request that its plan's filling does not suit."""
        return self._plan(plan.shapes, plan.guards, None, Filled(plan.shapes))

    def _filled(self, shapes: tuple[Shape, ...], guards: Guards, padding: Padding | None) -> Filled:
        if padding is None or ((exact := self.buckets.get(Key(shapes, (), guards))) and exact.compiled):
            return Filled(shapes)
        filled = padding.fill(shapes)
        if (
            filled.shapes != shapes
            and not filled.split
            and (bucket := self.buckets.get(Key(filled.shapes, (), guards)))
        ):
            if (compiled := bucket.compiled) is None:
                return Filled(shapes) if bucket.failures else filled  # the model may not take the padded size
            if padding.misfit(filled.shapes, {name: place.shape for name, place in compiled.outputs.items()}):
                return Filled(shapes)  # it was built before the experiment said how to slice it
        return filled

    def _plan(self, shapes: tuple[Shape, ...], guards: Guards, padding: Padding | None, filled: Filled) -> Plan:
        epoch, nbytes = self.epoch, self._bytes(filled.shapes)
        choices = list(self._choices(filled.shapes, guards, padding))
        bucket, compiled, placement = self._serving(filled, guards, nbytes, choices[0]) or (None, None, None)
        if bucket is None or compiled is None:
            wanted = self._cover(filled.shapes, guards, padding) or self._first_unbuilt(choices)
            bucket = wanted or choices[-1]
            state, gain = State.REFUSED if bucket.refusal else State.COLD, 0.0
        else:
            is_masked = compiled.rewritten is not None and compiled.rewritten.masks > 0
            better = [c for c in choices if c.nbytes < bucket.nbytes or (is_masked and not c.key.masked)]
            wanted = self._first_unbuilt(better if self.declared.options.auto else choices[:1])
            state = State.REFUSED if bucket.refusal else State.READY
            gain = 0.0 if wanted is None else self._gain(bucket, compiled, wanted, is_masked)
        splits = filled.split is not None
        routes = choose(self.limits, state, False, splits), choose(self.limits, state, True, splits)
        plan = Plan(shapes, guards, self._bytes(shapes), bucket, routes, epoch, compiled, placement)
        plan.wanted, plan.gain = wanted if self.by_shape else None, gain
        plan.is_fused = compiled is not None and compiled.is_fused
        plan.is_padded, plan.masks, plan.split = bucket.key.shapes != shapes, filled.masks, filled.split
        return plan

    def own_bucket(self, shapes: tuple[Shape, ...], guards: Guards, *, hopeful: bool = False) -> Bucket:
        """The first choice of a request of these shapes, which is what a warm-up builds."""
        padding = self.padding(guards)
        filled = padding.fill(shapes, hopeful=True) if padding and hopeful else self._filled(shapes, guards, padding)
        if filled.split is not None:
            shapes = tuple(map(tuple, _with_size(shapes, filled.split.inputs, filled.split.part)))
            return self.own_bucket(shapes, guards, hopeful=hopeful)
        *masked, exact = self._choices(filled.shapes, guards, padding)
        named = dict(zip(self._names, filled.shapes, strict=True))
        for bucket in () if exact.compiled else masked:
            if (compiled := bucket.compiled) is None or (compiled.rewritten and compiled.rewritten.fit(named)):
                return bucket
        return exact

    def _choices(self, shapes: tuple[Shape, ...], guards: Guards, padding: Padding | None) -> Iterator[Bucket]:
        for steps in () if padding is None else (COARSE, FINE) if padding.options.auto else (COARSE,):
            assert padding is not None
            for padded, masked in self._growth.keys(shapes, partial(padding.round_up, shapes, self.varied, steps)):
                if masked and _may_serve(bucket := self.bucket(Key(padded, masked, guards))):
                    yield bucket
                    break
        yield self.bucket(Key(shapes, (), guards))

    def _first_unbuilt(self, choices: list[Bucket]) -> Bucket | None:
        """A refused one gets programs only if the engine plans for each shape."""
        unbuilt = (bucket for bucket in choices if bucket.compiled is None)
        return next((bucket for bucket in unbuilt if bucket.refusal is None or self._traits.replans), None)

    def _cover(self, shapes: tuple[Shape, ...], guards: Guards, padding: Padding | None) -> Bucket | None:
        """Where a build takes seconds, the first should hold every request so far."""
        if padding is None or not (self._traits.replans and padding.options.auto):
            return None
        key = Key(*padding.round_up(shapes, self.varied, COARSE, self._largest), guards)
        if not key.masked or self._bytes(key.shapes) > _LARGEST_COVER * self._largest_bytes:
            return None
        return bucket if (bucket := self.bucket(key)).compiled is None and _may_serve(bucket) else None

    def _serving(
        self, filled: Filled, guards: Guards, nbytes: int, own: Bucket
    ) -> tuple[Bucket, Compiled, Placement] | None:
        exact = self.buckets.get(Key(filled.shapes, (), guards))
        named = dict(zip(self._names, filled.shapes, strict=True))
        larger = (b for b in self.built if b.key.masked and b.nbytes >= nbytes and b.key.guards == guards)
        for bucket in (*filter(None, [exact]), *larger):
            if (compiled := bucket.compiled) is None or compiled.packing is None:
                continue
            if not bucket.key.masked:
                return bucket, compiled, Placement(compiled.packing, (), compiled.outputs, filled.cuts)
            assert compiled.rewritten is not None
            is_chosen = bucket is own and not self.declared.options.auto
            if (is_chosen or self._pays(bucket, compiled, nbytes)) and (fit := compiled.rewritten.fit(named)):
                cuts = {
                    name: [*enumerate(shape or ()), *filled.cuts.get(name, ())]
                    for name, shape in fit.output_shapes.items()
                }
                sizes = () if fit.sizes is None else (fit.sizes,)
                return bucket, compiled, Placement(compiled.packing, sizes, compiled.outputs, cuts)
        return None

    def _pays(self, bucket: Bucket, compiled: Compiled, nbytes: int) -> bool:
        """Whether computing the padding costs less than running the request cold."""
        wasted = compiled.seconds * (1 - nbytes / bucket.nbytes)
        return self._is_host or self._traits.replans or wasted <= compiled.launch_seconds + _AFFORDABLE_SECONDS

    def _gain(self, bucket: Bucket, compiled: Compiled, wanted: Bucket, is_masked: bool) -> float:
        """A small graph's time hardly depends on its size, which another built bucket shows."""
        per_byte = compiled.seconds / max(1, bucket.nbytes)
        for other in (*self.built[:1], *self.built[-1:]):
            if (known := other.compiled) and not bucket.nbytes / 2 < other.nbytes < bucket.nbytes * 2:
                per_byte = min(
                    per_byte, max(0, (compiled.seconds - known.seconds) / (bucket.nbytes - other.nbytes or 1))
                )
        saved_masks = _MASKS_SHARE * compiled.device_seconds * (is_masked and not wanted.key.masked)
        return per_byte * (bucket.nbytes - wanted.nbytes) + saved_masks

    def _bytes(self, shapes: Sequence[Shape]) -> int:
        return sum(prod(shape) * itemsize for shape, itemsize in zip(shapes, self.itemsizes, strict=True))

    def bucket(self, key: Key) -> Bucket:
        if (bucket := self.buckets.get(key)) is not None:
            return bucket
        if len(self.buckets) >= 2 * self._most:
            self.age()
        return self.buckets.setdefault(key, Bucket(key, self._bytes(key.shapes)))

    def age(self) -> None:
        """Halve every count, so that what was busy long ago can give way, and drop the records that reach zero."""
        planned = {bucket for plan in list(self.plans.values()) for bucket in (plan.bucket, plan.wanted)}
        is_full = len(self.buckets) >= 2 * self._most
        for key, bucket in list(self.buckets.items()):
            bucket.demand.uses //= 2
            bucket.demand.gain /= 2
            is_kept = bucket.compiled or bucket.is_building or (not is_full and (bucket in planned or bucket.refusal))
            if not (bucket.demand.uses or is_kept):
                self.buckets.pop(key, None)
        if is_full:
            self.forget_plans()


def _may_serve(masked: Bucket) -> bool:
    return masked.compiled is not None or (masked.refusal is None and masked.failures < _TRIES)


def _with_size(shapes: Sequence[Shape], members: Sequence[Member], size: int) -> list[list[int]]:
    resized = list(map(list, shapes))
    for index, axis in members:
        resized[index][axis] = size
    return resized
