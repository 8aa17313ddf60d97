"""A request that must wait for a compile waits for its padded bucket, whose program serves the other sizes too."""

from typing import TYPE_CHECKING, Any

from headrace.buckets.builder import builder
from headrace.buckets.plan import Plan

if TYPE_CHECKING:
    from headrace.serving.router import Router


def built_plan(router: "Router", plan: Plan, values: list[Any]) -> Plan | None:
    """None if the request must run at its exact shapes after all."""
    scheduler = router.scheduler
    if scheduler.only_in_warmup or plan.masks:
        return None
    builder.wait_until(lambda: scheduler.closed or not router.studies.are_running)
    if (wanted := (plan := router.plan_for(values)).wanted) is not None and plan.compiled is None:
        if not wanted.key.masked or wanted.reason is not None or wanted.refusal is not None:
            return None
        wanted.demand.uses += 1
        scheduler.promote(wanted, values)
        builder.wait_until(lambda: scheduler.closed or not wanted.is_building)
        plan = router.plan_for(values)
    return None if plan.compiled is None else plan
