"""Building given shapes now."""

from collections.abc import Iterable, Mapping
from typing import Any

from headrace.buckets.bucket import Bucket, Compiled
from headrace.buckets.builder import builder
from headrace.buckets.padding import Padding
from headrace.runtime.placement import Placement
from headrace.runtime.request import Want
from headrace.serving.router import Router

_TRIES = 3
_MOST_CHOICES = 4
"""A refusal of one bucket leads to the next: on two ladders, at the exact shape, and without a graph."""


def warm_up(router: Router, feeds: Iterable[Mapping[str, Any]], want: Want) -> None:
    if router.warm_up_pieces is not None:
        return router.warm_up_pieces(list(feeds), want)
    scheduler, opaque, samples = router.scheduler, router.traits.opaque, []
    if opaque:
        opaque.notice_changes()
        scheduler.notice_obstacle()
    for feed in feeds:
        converted = router.intake.on_host(feed)
        if router.needs_plain(converted):
            router.plain.run(converted, want)
            continue
        samples.append([converted[name] for name in router.intake.names])
        if opaque and opaque.obstacle is None:
            try:
                router.backend.rehearse(converted, want.names)
            finally:
                scheduler.notice_obstacle()
        router.plan_for(samples[-1])  # which starts any study that decides the buckets
    _wait_for_builder(router)
    while samples:
        values = samples.pop(0)
        router.plan_for(values)
        _wait_for_builder(router)
        if (split := router.plan_for(values).split) is not None:
            samples += [split.cut(values, start) for start in {0, (split.size - 1) // split.part * split.part}]
            continue
        _build(router, values)
        if (plan := router.plan_for(values)).compiled is not None and plan.placement is not None:
            _allocate(router, plan.placement, want)
        elif not router.traits.may_keep_state:
            router.plain.run(dict(zip(router.intake.names, values, strict=True)), want)
    router.prebuilder.start(in_warmup=True)
    _wait_for_builder(router)
    for bucket in router.table.built:
        if not bucket.demand.uses and (compiled := bucket.compiled or Compiled()).packing:  # it was built ahead
            _allocate(router, Placement(compiled.packing, (), compiled.outputs), want)


def studied(router: Router, feed: Mapping[str, Any]) -> Padding:
    """What the model's graph says about its axes, for requests like this one."""
    converted = router.intake.on_host(feed)
    plan = router.plan_for([converted[name] for name in router.intake.names])
    _wait_for_builder(router)
    return router.table.padding(plan.guards) or router.studies.study(plan.shapes, plan.guards)


def _wait_for_builder(router: Router) -> None:
    builder.wait_until(router.scheduler.is_settled)


def _build(router: Router, values: list[Any]) -> None:
    table, scheduler, traits = router.table, router.scheduler, router.traits
    tried: list[Bucket] = []
    while table.limits.direct is None and not traits.is_random and len(set(tried)) <= _MOST_CHOICES:
        plan = router.plan_for(values)
        bucket = table.own_bucket(plan.shapes, plan.guards) if table.by_shape else scheduler.any_shape
        is_hopeless = (bucket.refusal and not traits.replans) or (traits.opaque and not table.by_shape)
        if is_hopeless or len(bucket.programs) >= (router.options.lanes or 1) or tried.count(bucket) >= _TRIES:
            return
        tried.append(bucket)
        bucket.demand.uses += 1
        scheduler.promote(bucket, values)
        _wait_for_builder(router)


def _allocate(router: Router, placement: Placement, want: Want) -> None:
    """Leave in the pools the blocks that a request will take."""
    pools, parcels = router.pools, placement[want].parcels
    held = [pools.pinned.take(size) for size in (placement.packing.size, *(parcel.size for parcel in parcels))]
    held += [pools.device.take(parcel.size) for parcel in parcels if parcel.packing]
