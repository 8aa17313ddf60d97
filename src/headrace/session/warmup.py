"""Building given shapes now."""

from collections.abc import Iterable, Mapping
from typing import Any

from headrace.session.builder import builder
from headrace.session.intake import Want
from headrace.session.plan import Plan
from headrace.session.router import Router
from headrace.session.routes import host_feed

_TRIES = 3


def warm_up(router: Router, feeds: Iterable[Mapping[str, Any]], want: Want) -> None:
    promoter, opaque, samples = router.promoter, router.traits.opaque, []

    def wait_for_builder() -> None:
        builder.wait_until(lambda: not promoter.pending or promoter.closed)

    if opaque:
        opaque.notice_changes()
        promoter.heed()
    for feed in feeds:
        converted = host_feed(router.intake, feed)
        if router.needs_plain(converted):
            router.plain.run(converted, want)
        else:
            samples.append([converted[name] for name in router.intake.names])
            if opaque and opaque.obstacle is None:
                try:
                    opaque.rehearse(converted, want.names)
                finally:
                    promoter.heed()
            router.plan_for(samples[-1])  # which starts any experiment that decides the buckets
    wait_for_builder()
    while samples:
        values = samples.pop(0)
        plan = router.plan_for(values)
        if (split := plan.split) is not None:
            samples += [split.cut(values, start) for start in {0, (split.size - 1) // split.piece * split.piece}]
            continue
        bucket = plan.bucket if promoter.by_shape else promoter.any_shape
        builds = not router.is_direct and not router.traits.is_random and (promoter.by_shape or not opaque)
        for _ in range(_TRIES if builds else 0):
            if len(bucket.lanes) < (router.options.lanes or 1) and (bucket.shapes is None or promoter.by_shape):
                bucket.uses += 1
                promoter.promote(bucket, values)
                wait_for_builder()
        if plan.bucket.lanes:
            _allocate(router, router.plan_for(values), want)
        elif not router.traits.may_keep_state:
            router.plain.run(dict(zip(router.intake.names, values, strict=True)), want)
    router.prebuilder.start(in_warmup=True)
    wait_for_builder()
    for bucket in [bucket for bucket in list(promoter.built) if not bucket.uses]:  # those built ahead
        _allocate(router, Plan(bucket.shapes or (), 0, bucket), want)


def _allocate(router: Router, plan: Plan, want: Want) -> None:
    """Leave in the pools the blocks that a request will take."""
    if plan.bucket.packing is None or not plan.bucket.outputs:
        return
    pools, parcels = router.pools, plan.readout(want).parcels
    held = [pools.pinned.take(size) for size in (plan.bucket.packing.size, *(parcel.size for parcel in parcels))]
    held += [pools.device.take(parcel.size) for parcel in parcels if parcel.packing]
