"""A session's routes and their reasons, in words."""

from collections.abc import Iterator, Mapping

from headrace.buckets.bucket import Bucket, Compiled
from headrace.buckets.eviction import held_by
from headrace.buckets.guards import MOST_VALUES
from headrace.buckets.padding import Candidate
from headrace.runtime.route import Route, State, choose
from headrace.runtime.stopwatch import split
from headrace.serving.router import Router
from headrace.shapes.specs import format_bytes, format_names

_MOST_LINES = 80
_MOST_SEEN_ONCE = 4
"""A decoder leaves dozens of such shapes behind before its first bucket is built."""


def explain(router: Router) -> str:
    device = router.device
    lines = [f"{_count(router.requests, 'request')} on {device.name} ({device.description})."]
    router.stopwatch.collect()
    lines += router.notes
    if built := router.prebuilder.built:
        lines.append(f"Built ahead of any request: {_count(built, 'shape')}, from the plan or the cache.")
    lines += _model_lines(router)
    buckets = [
        b for b in list(router.table.buckets.values()) if b.programs or b.demand.requests or b.reason or b.refusal
    ]
    buckets.sort(key=lambda bucket: (not bucket.programs, -bucket.demand.requests))
    once = [b for b in buckets if b.demand.requests == 1 and not (b.programs or b.reason or b.refusal)]
    hidden = set(once[_MOST_SEEN_ONCE:])
    shown = [bucket for bucket in buckets if bucket not in hidden][:_MOST_LINES]
    for bucket in shown:
        requests = _count(bucket.demand.requests, "request")
        lines.append(f"  {router.table.describe(bucket.key)}: {requests}; {_route(router, bucket)}.")
        lines += [f"    {text[:1].upper()}{text[1:]}." for text in list(bucket.verdicts.values()) if text]
        if bucket.timings.kept:
            lines.append(f"    {_time(split(bucket.timings.kept))}.")
    if len(buckets) > len(shown):
        lines.append(f"  and {_count(len(buckets) - len(shown), 'rarer shape')}.")
    return "\n".join(lines)


def _model_lines(router: Router) -> Iterator[str]:
    table, names = router.table, router.intake.names
    if router.traits.keeps_cache:
        yield "The model keeps a cache in place, so its requests follow each other, and none is padded or merged."
    elif router.traits.opaque:
        yield "The model's structure cannot be read, so only axes that `buckets` names are padded, after an experiment."
    if (kernels := router.traits.explain()) is not None:
        yield kernels
    if router.overridden is not None:
        yield f"Requests that give the optional input {router.overridden!r} take the engine's own call."
    if (reason := table.limits.plain or table.limits.direct) is not None:
        yield f"Requests take the engine's own call: {reason}."
        return
    if table.limits.obstacle is not None:
        yield f"No graph is captured: {table.limits.obstacle}."
    if guards := [names[index] for index in table.guards.seen]:
        yield f"Each value of {format_names(guards)} has its own buckets, since it decides a branch or a size."
    if table.guards.dropped:
        yield f"{format_names(table.guards.dropped)} took over {MOST_VALUES} values, too many for buckets of their own."
    paddings = list(table.studied.values()) or [table.declared]
    yield from dict.fromkeys(_axis(router, candidate) for padding in paddings for candidate in padding.candidates)
    if not table.studied and router.options.auto and router.traits.axes and table.by_shape and not router.traits.opaque:
        yield "No axis is padded yet: that starts when one has had two sizes."
    if router.fallback is not None and (ways := router.fallback.explain()) is not None:
        yield ways


def _axis(router: Router, candidate: Candidate) -> str:
    label, verdict, tied = candidate.label, candidate.verdict, candidate.axis.inputs[1:]
    start = ""
    if router.traits.opaque and tied:
        start = f"{label} moves with {format_names([f'{name}:{at}' for name, at in tied])}.\n"
    if verdict is not None and not verdict.pads:
        return f"{start}{label} is not padded: {verdict.reason}."
    if not router.table.by_shape:
        return f"{start}{label} is not padded: without graphs, padding would save nothing."
    if verdict is None:
        state = "is running" if router.studies.are_running else "awaits a request"
        return f"{start}{label} is not padded yet: its {'experiment' if router.traits.opaque else 'study'} {state}."
    if not candidate.named and router.table.varied.isdisjoint(candidate.members):
        return f"{label} will be padded if it varies: {verdict.reason}."
    sizes = ", ".join(map(str, candidate.sizes)) if candidate.sizes else "1, 2, 3, 4, 6, 8, 12 and so on"
    return f"{start}{label} is padded to {sizes}: {verdict.reason}."


def _route(router: Router, bucket: Bucket) -> str:
    route, programs = choose(router.table.limits, bucket.state), bucket.programs
    size = f"{_count(len(programs), 'lane')} in {format_bytes(held_by(programs))}"
    if route is Route.PLAIN:
        return "plain"
    if route is Route.REPLAY:
        compiled = bucket.compiled or Compiled()
        masks = compiled.rewritten.masks if compiled.rewritten else 0
        kernels = f", using {compiled.kernels.name}" if compiled.kernels else ""
        return f"replay, on {size}" + f", with {_count(masks, 'mask')}" * bool(masks) + kernels
    if bucket.refusal and bucket.key.masked and not programs:
        return f"not used, because {bucket.refusal}"
    if route is Route.EAGER:
        where = f", on {size}, so that the engine sees no change of shape" if programs and router.table.by_shape else ""
        failure = f"; {bucket.reason}" if bucket.reason and not programs else ""
        return f"eager{where}" + (f", because {bucket.refusal}" if bucket.refusal else "") + failure
    if bucket.state is State.BUILDING:
        return "cold, and being built"
    if bucket.reason is not None:
        return f"cold, because {bucket.reason}"
    if router.options.graphs == "warmup":
        return 'cold, because graphs="warmup" and warmup() was not given it'
    if bucket.demand.uses < 2:
        return "cold, because it has not repeated"
    return "not built; a later request starts that, unless a larger bucket serves it well enough"


def _time(parts: Mapping[str, float]) -> str:
    limits = {
        "copies limit it": parts["gather"] + parts["upload"] + parts["download"],
        "compute limits it": parts["compute"],
        "waiting limits it, behind other requests or for the caller": parts["waiting"],
    }
    times = ", ".join(f"{part} {seconds * 1e6:,.0f} µs" for part, seconds in parts.items())
    return f"{times}: {max(limits, key=limits.__getitem__)}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
