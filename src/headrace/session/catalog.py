"""The shapes that a session has seen lately, and the bucket that each runs in."""

from collections.abc import Hashable
from math import prod

from headrace.session.lanes import Bucket
from headrace.session.plan import Plan
from headrace.session.policy import Policy
from headrace.shapes.specs import Shape

_MOST_RECORDS = 4096
_MOST_RECORDED_INPUTS = 1 << 18
_AFFORDABLE_SECONDS = 1e-3


class Catalog:
    def __init__(self, policy: Policy, pads_at_any_cost: bool) -> None:
        self.plans: dict[Hashable, Plan] = {}
        self.epoch = 0
        self.buckets: dict[tuple[Shape, ...], Bucket] = {}
        self._policy, self._pads_at_any_cost = policy, pads_at_any_cost
        self._most = max(64, min(_MOST_RECORDS, _MOST_RECORDED_INPUTS // max(1, len(policy.specs))))

    def forget_plans(self) -> None:
        """A plan that is being made from older facts lands in the table that this drops."""
        self.plans = {}
        self.epoch += 1

    def plan(self, key: Hashable, shapes: tuple[Shape, ...], nbytes: int, pads: bool) -> Plan:
        if len(self.plans) >= self._most:
            self.forget_plans()
        epoch, plans = self.epoch, self.plans
        plan = (self._padded(shapes, nbytes) if pads else None) or self.exact(shapes, nbytes)
        plan.epoch, plans[key] = epoch, plan
        return plan

    def exact(self, shapes: tuple[Shape, ...], nbytes: int) -> Plan:
        return Plan(shapes, nbytes, self._bucket(shapes), epoch=self.epoch)

    def _padded(self, shapes: tuple[Shape, ...], nbytes: int) -> Plan | None:
        if (exact := self.buckets.get(shapes)) is not None and (exact.lanes or exact.building):
            return None
        padded = self._policy.pad(shapes)
        bucket = self._bucket(padded.shapes)
        if bucket.failures and not bucket.lanes and not padded.split:
            return None  # the padded size may be one that the model does not take
        if bucket.output_shapes and self._policy.misfit(padded.shapes, bucket.output_shapes):
            return None  # it was built before the evidence said how to slice it
        if padded.shapes != shapes and not self.pays(
            bucket, 1 - sum(map(prod, shapes)) / sum(map(prod, padded.shapes))
        ):
            return None
        return Plan(shapes, nbytes, bucket, padded.shapes != shapes, padded.cuts, padded.masks, padded.split)

    def pays(self, bucket: Bucket, wasted_share: float) -> bool:
        """Whether computing the padding costs less than launching the model eagerly. Known once the bucket is built."""
        wasted = bucket.device_seconds * wasted_share
        return self._pads_at_any_cost or wasted <= bucket.launch_seconds + _AFFORDABLE_SECONDS

    def _bucket(self, shapes: tuple[Shape, ...]) -> Bucket:
        if len(self.buckets) >= 2 * self._most and shapes not in self.buckets:
            self.age()
        return self.buckets.setdefault(shapes, Bucket(shapes))

    def age(self) -> None:
        """Halve every count, so that what was busy long ago can give way, and drop the records that reach zero."""
        dropped = False
        for shapes, bucket in list(self.buckets.items()):
            bucket.uses //= 2
            if not (bucket.uses or bucket.lanes or bucket.building):
                dropped |= self.buckets.pop(shapes, None) is not None
        if dropped:
            plans = self.plans
            for key, plan in list(plans.items()):
                if plan.bucket.shapes not in self.buckets:
                    plans.pop(key, None)
