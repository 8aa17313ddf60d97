"""What a plan, from a file, a bundle or the cache, does to a session's keywords."""

import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from headrace.backends import engine_for
from headrace.device.device import Device
from headrace.errors import HeadraceError, InputError
from headrace.runtime.options import Options, check_options
from headrace.shapes.specs import Shape, Spec, format_names, format_shape
from headrace.stored.cache import Cache, plan_key
from headrace.stored.identity import machine, model_digest, model_size
from headrace.stored.keywords import PLANNED, check_harmless, chosen
from headrace.stored.plan import Plan

_PORTABLE = ("buckets", "pad", "lossy")
_NUMBERS_AS_TEXT = ("inf", "-inf", "nan")
log = logging.getLogger("headrace")


@dataclass
class Setup:
    """A session's keywords once any plan is applied, with the plan's shapes and the notes for `explain`."""

    keywords: dict[str, Any]
    label: str = ""
    """Of the plan."""
    shapes: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def options(self) -> Options:
        return check_options(**{k: v for k, v in self.keywords.items() if k not in ("engine", "options", "example")})

    def samples(self, inputs: tuple[Spec, ...]) -> list[tuple[Shape, ...]]:
        """The plan's shapes in the order of the inputs, but for those that take the engine's own call."""
        specs, required = {spec.name: spec for spec in inputs}, [spec.name for spec in inputs if spec.required]
        for sample in self.shapes:
            if not set(required) <= sample.keys() <= specs.keys():
                names, wanted = format_names(list(sample)) or "nothing", format_names(required)
                raise InputError(f"{self.label} has shapes for {names}, but the inputs are {wanted}")
            for name, shape in sample.items():
                if not specs[name].admits(shape):
                    raise InputError(f"{self.label} gives {name!r} {format_shape(shape)}, but it is {specs[name]}")
        return [tuple(sample[name] for name in required) for sample in self.shapes if len(sample) == len(required)]


def read_plan(plan: Any, digest: str) -> tuple[Plan, str]:
    """With what to call it."""
    if isinstance(plan, str | os.PathLike):
        plan, label = Plan.load(plan), f"the plan {os.fspath(plan)!r}"
    elif isinstance(plan, Plan):
        label = "the plan"
    else:
        raise InputError(f"plan= takes a Plan or the path of one, not a {type(plan).__name__}")
    if plan.model != digest:
        raise InputError(f"{label} is for another model ({plan.model!r:.80}, not {digest!r}); tune this one")
    return plan, label


def cached_plan(cache: Cache, model: Any, device: Device, given: Mapping[str, Any]) -> Plan | None:
    """A model is hashed only if there is a plan for one of its size with these keywords."""
    size = model_size(model)
    if names := [name for name in cache.names("plans") if name.startswith(f"{size}-")]:
        key = plan_key(device, given)
        if key is not None and any(name.endswith(key) for name in names):
            with suppress(HeadraceError):  # the engine will say what is wrong with the model
                return cache.get_plan(model_digest(model, cache), key)
    return None


def follow(plan: Plan, label: str, model: Any, device: Device, given: Mapping[str, Any]) -> Setup:
    own, planned = chosen(given), chosen(plan.keywords)
    options = {k: v for k, v in planned.pop("options", {}).items() if k not in own.get("options", {})}
    if isinstance(pad := planned.get("pad"), dict):
        planned["pad"] = {name: float(fill) if fill in _NUMBERS_AS_TEXT else fill for name, fill in pad.items()}
    try:
        check_harmless(options)
        Setup(PLANNED | planned).options()
        engine = engine_for(planned.get("engine", "auto"), model, device, options)
    except InputError as error:
        raise InputError(f"{label} is not valid: {error}") from error
    here, notes = machine(device), []
    there = here | plan.machine
    if there["kind"] != here["kind"]:
        planned, options = {key: planned[key] for key in _PORTABLE if key in planned}, {}
    elif engine == "torch" and "torch" not in here:
        planned, options = {key: value for key, value in planned.items() if key != "engine"}, {}
    elif own.get("engine", engine) != engine:
        options = {}
    if (there["kind"], there["device"]) != (here["kind"], here["device"]):
        notes.append(
            f"{_capital(label)} was made on other hardware ({there['device']}, not {here['device']}), "
            "so everything is rebuilt here; tune again for the best speed."
        )
        log.warning("%s", notes[0])
    elif changed := [f"{key} {there[key]}, not {here[key]}" for key in here if there[key] != here[key]]:
        notes.append(f"{_capital(label)} was made with {'; '.join(changed)}.")
    planned = {key: value for key, value in planned.items() if key not in own}
    settings = ", ".join(f"{key}={value!r}" for key, value in (planned | options).items()) or "nothing"
    notes.insert(0, f"It follows {label}, for {plan.goal}, which sets {settings}.")
    return Setup({**given, **planned, "options": {**options, **own.get("options", {})}}, label, plan.shapes, notes)


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]
