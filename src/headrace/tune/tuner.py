"""Finding the settings that suit one model, its requests and this machine."""

import inspect
import logging
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from numbers import Real
from os import PathLike
from typing import Any, Literal

import numpy as np

from headrace.backends.folder import PrivateFolder
from headrace.device.device import Device
from headrace.errors import InputError
from headrace.runtime.options import is_within
from headrace.runtime.request import on_host
from headrace.serving.runner import Feed
from headrace.session.session import Session
from headrace.shapes.specs import Shape, format_names
from headrace.stored.bundle import is_bundle
from headrace.stored.cache import open_cache
from headrace.stored.identity import machine, model_digest
from headrace.stored.keywords import check_harmless, chosen, describe, rereadable
from headrace.stored.plan import Plan
from headrace.tune.bench import Job
from headrace.tune.search import Progress, Search
from headrace.tune.space import PRECISIONS, Change, Keywords, changes

MOST_SECONDS = 86_400
_MOST_TIMED = 16
_RANDOM = "the model draws random numbers or keeps state, so no two results can be compared"
log = logging.getLogger("headrace")


def tune(
    model: Any,
    feeds: Feed | Iterable[Feed],
    *,
    seconds: float = 60,
    goal: str = "latency",
    allow: str | Iterable[str] = (),
    tolerance: float | None = None,
    progress: Progress | None = None,
    device: str | Device = "auto",
    cache_dir: str | PathLike[str] | Literal[False] | None = None,
    **keywords: Any,
) -> Plan:
    """Try settings on sample requests, and return the best as a plan for `Session`. The cache keeps it too.

    feeds: one request, or several in the proportions of real traffic.
    seconds: the budget. The default settings are measured even if that takes longer.
    goal: "latency" times one `run` after another, and "throughput" times `map`.
    allow: lower precisions that may be chosen: "fp16", "bf16". The cache gives such a plan only to a session whose
        `options` ask for that precision.
    tolerance: how far a result may be from the engine's, as a share of its values' size. By default that is what
        rounding explains, and 0.01 at a lower precision.
    progress: called before each candidate, with the seconds spent and its name.
    keywords: `Session`'s. What they set is not searched.
    """
    allow = [allow] if isinstance(allow, str) else list(allow or ())
    _check(seconds, goal, allow, tolerance)
    refuse_bundle(model)
    given, samples, device = _given(keywords), _samples(feeds), Device(device)
    shapes = [{name: _shape(value) for name, value in feed.items()} for feed in samples]
    digest, cache = model_digest(model), open_cache(cache_dir)
    job = Job(model, device.name, _spread(samples, shapes), goal, given, cache.path if cache else False)
    with (
        closing(PrivateFolder()) as folder,
        closing(Search(job, folder.path, seconds, tolerance, progress or (lambda *_: None))) as search,
    ):
        found: Keywords = {}
        if (facts := search.start()).is_comparable:
            found = search.run(changes(facts, goal, allow, shapes, given))
        else:
            search.keep_default(_RANDOM)
    distinct = {tuple(sorted(sample.items())): sample for sample in shapes}.values()
    plan = Plan(
        model=digest,
        machine=machine(device),
        goal=goal,
        keywords=Change("", found).onto(_storable(given)),
        shapes=[{name: list(shape) for name, shape in sample.items()} for sample in distinct],
        candidates=search.rows,
    )
    # A session that asks for no more than the engine's own answer must not find another in the cache.
    lowered = {name: True for name in PRECISIONS if found.get("options", {}).get(name)}
    if cache is not None and found and tolerance and not lowered:
        log.warning("The plan is not cached, since it rests on tolerance=%g; give it to Session as plan=.", tolerance)
    elif cache is not None:
        cache.put_plan(plan, device, Change("", {"options": lowered}).onto(given))
    return plan


def refuse_bundle(model: Any) -> None:
    """Every candidate would be measured on top of the bundle's plan, which the new plan would not hold."""
    if is_bundle(model):
        raise InputError(f"{str(model)!r} is a bundle, which has its plan; tune the model that it was made from")


def _check(seconds: object, goal: object, allow: list[str], tolerance: object) -> None:
    if not is_within(seconds, Real, 0, MOST_SECONDS) or not seconds:
        raise InputError(f"tune() got seconds={seconds!r}; use more than 0 and at most {MOST_SECONDS:,}")
    if goal not in ("latency", "throughput"):
        raise InputError(f"tune() got goal={goal!r}; use 'latency' or 'throughput'")
    if unknown := [name for name in allow if name not in PRECISIONS]:
        raise InputError(f"tune() cannot allow {unknown[0]!r}; use {format_names(list(PRECISIONS))}")
    if tolerance is not None and not is_within(tolerance, Real, 0, 1):
        raise InputError(f"tune() got tolerance={tolerance!r}; use a share from 0 to 1, such as 0.01")


def _given(keywords: Keywords) -> Keywords:
    """Those that are not at their defaults, which are the ones that a plan leaves alone."""
    known = dict(inspect.signature(Session).parameters)
    del known["model"], known["plan"]
    if unknown := [name for name in keywords if name not in known]:
        raise InputError(f"tune() has no keyword {unknown[0]!r}; of Session's it takes {format_names(list(known), 32)}")
    if not isinstance(options := keywords.get("options"), Mapping | None):
        raise InputError(f"tune() got options={options!r}; use a dict of the engine's options")
    return {
        name: value
        for name, value in rereadable(keywords).items()
        if type(value) is not type(known[name].default) or value != known[name].default
    }


def _storable(given: Keywords) -> Keywords:
    """The caller's keywords that a plan can hold. It gives the rest to `Session` again."""
    stored, options = chosen(given), {}
    for key, value in stored.pop("options", {}).items():
        with suppress(InputError):
            check_harmless({key: value})
            options[key] = value
    stored = {key: value for key, value in stored.items() if describe({key: value})[1]}
    return stored | ({"options": options} if options else {})


def _samples(feeds: Feed | Iterable[Feed]) -> list[Feed]:
    samples = list(feeds) if isinstance(feeds, Iterable) and not isinstance(feeds, Mapping) else [feeds]
    if not samples:
        raise InputError("tune() got no feeds; give at least one sample request")
    for sample in samples:
        if not isinstance(sample, Mapping):
            raise InputError(
                f"tune() takes feeds, which are dicts of arrays by input name, not {type(sample).__name__}"
            )
    return samples


def _shape(value: Any) -> Shape:
    try:
        return tuple(map(int, np.shape(value)))
    except ValueError:  # a sequence of tensors
        return (len(value),)


def _spread(samples: list[Feed], shapes: list[dict[str, Shape]]) -> list[Feed]:
    """A few that are timed, evenly from the smallest request to the largest."""
    order = sorted(range(len(samples)), key=lambda index: sum(np.prod(shape) for shape in shapes[index].values()))
    places = np.linspace(0, len(order) - 1, min(len(order), _MOST_TIMED)).round().astype(int)
    return [{name: on_host(value) for name, value in samples[order[place]].items()} for place in places]
