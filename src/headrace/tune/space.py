"""The changes that are worth trying on a model, the most promising first."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from headrace.backends.protocol import Trials, Tuning
from headrace.device.staging import THREADS, cpu_allowance
from headrace.shapes.axes import Axis
from headrace.shapes.buckets import cheapest_ladder
from headrace.shapes.specs import Shape

Keywords = dict[str, Any]

PRECISIONS = ("fp16", "bf16")
_LARGEST_MAPPED, _LEAST_THREADED = 1 << 20, 128 << 10


@dataclass(frozen=True)
class Facts:
    """What the default session shows about the model."""

    tuning: Tuning
    is_host: bool
    axes: tuple[Axis, ...]
    is_staged: bool
    captures: bool
    is_comparable: bool
    request_bytes: int


class Change(NamedTuple):
    """One step of the search: keywords of `Session` to lay over the best so far."""

    name: str
    keywords: Keywords

    def is_moot(self, base: Keywords) -> bool:
        """Whether it sets an option of the default engine, which an earlier change has left."""
        return "engine" in base and "options" in self.keywords and "engine" not in self.keywords

    def onto(self, base: Keywords) -> Keywords:
        merged = base | self.keywords
        if "options" in self.keywords and "engine" not in self.keywords:  # one engine's options mean nothing to another
            merged["options"] = {**(base.get("options") or {}), **self.keywords["options"]}
            for other in PRECISIONS:  # they exclude each other
                if other not in self.keywords["options"] and self.keywords["options"].keys() & set(PRECISIONS):
                    merged["options"].pop(other, None)
        return merged


def _keyword(name: str, value: object) -> Change:
    return Change(f"{name}={value}", {name: value})


def _options(trials: Trials) -> list[Change]:
    return [Change(f"{name}={value}", {"options": {name: value}}) for name, value in trials]


def changes(
    facts: Facts, goal: str, allow: Collection[str], shapes: Sequence[Mapping[str, Shape]], given: Keywords
) -> list[Change]:
    """Whatever the caller has set is left as it is."""
    taken = set(given.get("options") or ())
    taken |= set(PRECISIONS) if taken.intersection(PRECISIONS) else set()
    captures = facts.captures and given.get("graphs") is not False
    return [
        change
        for change in _all(facts, captures, goal, allow, shapes)
        if taken.isdisjoint(change.keywords.get("options", ()))
        and not (change.keywords.keys() - {"engine"}) & (given.keys() - {"options"})
        and ("engine" not in change.keywords or not taken)
    ]


def _all(
    facts: Facts, captures: bool, goal: str, allow: Collection[str], shapes: Sequence[Mapping[str, Shape]]
) -> Iterator[Change]:
    engine, on_gpu = facts.tuning, not facts.is_host
    mapped = [_keyword("staging", "mapped")] if on_gpu and facts.request_bytes <= _LARGEST_MAPPED else []
    yield from _options([(name, True) for name in engine.precisions if name in allow])
    yield from _options(engine.first)
    if captures:
        if engine.other_engine is not None:
            yield Change(f"engine={engine.other_engine}", {"engine": engine.other_engine, "options": {}})
        if not engine.is_compute_bound:
            yield from mapped
        if facts.axes:
            yield from _options(engine.for_buckets)
        yield from _ladders(facts.axes, shapes)
    if goal == "throughput" and facts.is_staged and on_gpu:
        yield from (_keyword("lanes", count) for count in (8, 4, 2, 1))
    yield from _options(engine.likely)
    if facts.is_staged and on_gpu and facts.request_bytes >= _LEAST_THREADED:
        counts = {THREADS // 2, min(16, int(cpu_allowance())), 1} - {0, THREADS}
        yield from (_keyword("staging_threads", count) for count in sorted(counts, reverse=True))
    yield from _options(engine.unlikely)
    if captures:
        if engine.is_compute_bound:
            yield from mapped
        yield _keyword("graphs", facts.is_host)
    yield from _options(engine.last)
    if captures:
        yield from _options(engine.last_for_graphs)
        if engine.compiling_engine is not None:
            yield Change("compile=True", {"engine": engine.compiling_engine, "options": {"compile": True}})


def _ladders(axes: Sequence[Axis], shapes: Sequence[Mapping[str, Shape]]) -> Iterator[Change]:
    """For the axes whose size varies. A session pads a named axis only if its own experiment allows that."""
    seen = {"{}:{}".format(*axis.inputs[0]): _sizes(shapes, *axis.inputs[0]) for axis in axes}
    varying = {key: sizes for key, sizes in seen.items() if len(set(sizes) - {0}) > 1}
    # Naming any axis would otherwise end the padding of the batch.
    batch = {"{}:{}".format(*axis.inputs[0]): "auto" for axis in [a for a in axes if a.obstacle is None][:1]}
    tried = []
    for most in (8, 3) if varying else ():
        if (ladders := {key: cheapest_ladder(sizes, most) for key, sizes in varying.items()}) not in tried:
            tried.append(ladders)
            words = " ".join(f"{key}={','.join(map(str, sizes))}" for key, sizes in ladders.items())
            yield Change(f"buckets {words}", {"buckets": batch | ladders})


def _sizes(shapes: Sequence[Mapping[str, Shape]], name: str, axis: int) -> list[int]:
    return [size for sample in shapes for size in sample.get(name, ())[axis : axis + 1]]
