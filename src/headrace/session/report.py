"""A session's routes and their reasons, in words."""

from collections.abc import Iterator, Mapping, Sequence

from headrace.session.lanes import Bucket
from headrace.session.router import Router
from headrace.session.stopwatch import split
from headrace.shapes.specs import Shape, format_bytes, format_names, format_shape

_MOST_LINES = 80


def explain(router: Router) -> str:
    device, counts = router.device, router.counts
    lines = [f"{_count(counts.requests, 'request')} on {device.name} ({device.description})."]
    router.stopwatch.collect()
    lines += router.notes
    if built := router.prebuilder.built:
        lines.append(f"Built ahead of any request: {_count(built, 'shape')}, from the plan or the cache.")
    lines += _model_lines(router)
    buckets = sorted(router.catalog.buckets.values(), key=lambda bucket: (not bucket.lanes, -bucket.requests))
    buckets = [bucket for bucket in buckets if bucket.lanes or bucket.requests or bucket.reason]
    for bucket in buckets[:_MOST_LINES]:
        shapes = _shapes(router.intake.names, bucket.shapes or ())
        lines.append(f"  {shapes}: {_count(bucket.requests, 'request')}; {_route(router, bucket)}.")
        if bucket.timings:
            lines.append(f"    {_time(split(bucket.timings))}.")
    if len(buckets) > _MOST_LINES:
        lines.append(f"  and {len(buckets) - _MOST_LINES:,} rarer shapes.")
    return "\n".join(lines)


def _model_lines(router: Router) -> Iterator[str]:
    if router.traits.opaque:
        yield "The model's structure cannot be read, so only axes that `buckets` names are padded, after an experiment."
    if router.overridden is not None:
        yield f"Requests that give the optional input {router.overridden!r} take the engine's own call."
    if router.plain_reason is not None:
        yield f"Requests take the engine's own call: {router.plain_reason}."
        return
    if router.promoter.obstacle is not None:
        yield f"No graph is captured: {router.promoter.obstacle}."
    for candidate in router.policy.candidates:
        verdict = candidate.verdict
        if router.traits.opaque and (tied := [f"{name}:{at}" for name, at in candidate.axis.inputs[1:]]):
            yield f"{candidate.label} moves with {format_names(tied)}."
        if not router.promoter.by_shape:
            yield f"{candidate.label} is not padded: without graphs, padding would save nothing."
        elif verdict is None:
            awaited = "a request" if candidate.named else "a second size"
            state = "is running" if candidate.testing else f"awaits {awaited}"
            yield f"{candidate.label} is not padded yet: its experiment {state}."
        elif verdict.pads:
            sizes = ", ".join(map(str, candidate.sizes)) if candidate.sizes else "1, 2, 3, 4, 6, 8, 12 and so on"
            yield f"{candidate.label} is padded to {sizes}: {verdict.reason}."
        else:
            yield f"{candidate.label} is not padded: {verdict.reason}."
    if router.cpu.runs:
        seconds = router.cpu.new_shape_seconds
        cost = "may make the engine plan again" if seconds is None else f"took {seconds * 1e3:,.0f} ms"
        yield f"{_count(router.cpu.runs, 'cold request')} ran on the CPU: a new shape on the device {cost}."


def _route(router: Router, bucket: Bucket) -> str:
    promoter = router.promoter
    if router.plain_reason is not None:
        return "plain"
    if bucket.refusal is not None:
        return f"eager, because {bucket.refusal}"
    if promoter.by_shape and (lanes := bucket.lanes):
        size = f"{_count(len(lanes), 'lane')} in {format_bytes(sum(lane.nbytes for lane in lanes))}"
        if promoter.obstacle is not None:
            return f"eager, on {size}, so that the engine sees no change of shape"
        return f"replay, on {size}"
    if not promoter.by_shape:
        return "eager"
    if bucket.building:
        return "cold, and being built"
    if bucket.reason is not None:
        return f"cold, because {bucket.reason}"
    if router.options.graphs == "warmup":
        return 'cold, because graphs="warmup" and warmup() was not given it'
    return "cold, because it has not repeated" if bucket.uses < 2 else "cold, and next in line to be built"


def _time(parts: Mapping[str, float]) -> str:
    copies = parts["gather"] + parts["upload"] + parts["download"]
    limit = "copies limit it" if copies > parts["compute"] else "compute limits it"
    return ", ".join(f"{part} {seconds * 1e6:,.0f} µs" for part, seconds in parts.items()) + f": {limit}"


def _shapes(names: Sequence[str], shapes: Sequence[Shape]) -> str:
    """Inputs of one shape are named once."""
    by_shape: dict[Shape, list[str]] = {}
    for name, shape in zip(names, shapes, strict=True):
        by_shape.setdefault(shape, []).append(name)
    parts = [
        f"{first!r}{f' and {len(others)} more' if others else ''} {format_shape(shape)}"
        for shape, (first, *others) in by_shape.items()
    ]
    return ", ".join(parts[:4] + ["..."] * (len(parts) > 4)) or "no inputs"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
